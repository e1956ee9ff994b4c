"""Ranks as real processes, with a default Gloo group on loopback."""

import gc
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))

# Ranks fork from one process that has done their imports, which saves each of them seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.warm_server"])


def run_processes(n, function, deadline=120, backend="gloo"):
    """Call `function(rank)` in `n` new processes, and return the results in rank order.

    The first error on any rank is an `AssertionError` here, with its traceback.
    """
    with tempfile.TemporaryDirectory() as folder:
        task = cloudpickle.dumps(function)
        ranks = [
            CONTEXT.Process(target=_work, args=(rank, n, task, Path(folder), deadline, backend))
            for rank in range(n)
        ]
        try:
            for process in ranks:
                process.start()
            _wait(ranks, time.monotonic() + deadline)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join(10)
        if errors := sorted(Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns):
            raise AssertionError(f"{errors[0].name}\n{errors[0].read_text()}")
        codes = [process.exitcode for process in ranks]
        assert codes == [0] * n, f"Exit codes {codes}, after at most {deadline} s."
        return [cloudpickle.loads((Path(folder) / f"result-{rank}").read_bytes()) for rank in range(n)]


def run_processes_after(prepare, n, function, deadline=120):
    """As `run_processes`, but the ranks fork from a new process that has called `prepare()`."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        task = cloudpickle.dumps((prepare, n, function, deadline))
        return cloudpickle.loads(pool.submit(_prepare_and_run, task).result(2 * deadline))


def _prepare_and_run(task):
    global CONTEXT
    CONTEXT = multiprocessing.get_context("fork")
    gc.disable()
    prepare, *job = cloudpickle.loads(task)
    prepare()
    gc.freeze()
    gc.enable()
    return cloudpickle.dumps(run_processes(*job))


def _wait(ranks, deadline):
    while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
        if not (running := [process.sentinel for process in ranks if process.exitcode is None]):
            return
        wait(running, deadline - time.monotonic())


def _work(rank, n, task, folder, deadline, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            if n > torch.cuda.device_count():  # NCCL lets ranks share a card if it takes them for hosts.
                os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
        store = dist.FileStore(str(folder / "store"), n)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=n, timeout=timedelta(seconds=deadline)
        )
        result = cloudpickle.loads(task)(rank)
        (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(result))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
