"""Runs all scenarios at once, since they mostly wait: `python -m tests.distributed.liveness.launcher FOLDER`.

Ranks are forked by hand. Unlike the children of multiprocessing, they then end as a script does: through
`sys.excepthook` and the interpreter's shutdown.
"""
# ruff: noqa: E402

import json
import os
import signal
import sys
import time
from pathlib import Path

from tests.warm import warm_up

warm_up()  # Before anything else imports torch.

from tests.distributed.liveness import rank as ranks
from tests.distributed.liveness.rank import Scenario, wait_for
from tests.ports import free_port
from tests.processes import LOOPBACK


def become(scenario, rank, folder, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=LOOPBACK)
    os.environ["GRADWARD_MACHINE"] = f"node-{rank}"
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / f"{rank}.{suffix}", os.O_WRONLY), descriptor)
    ranks.main(scenario, rank, folder)
    sys.exit()


def supervise(root, scenarios, running):
    def reap():
        for (name, rank), pid in list(running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del running[name, rank]
                record = {"code": os.waitstatus_to_exitcode(status), "time": time.monotonic()}
                (root / name / f"{rank}.end").write_text(json.dumps(record))

    def ready():
        reap()
        return all((root / name / f"{rank}.out").stat().st_size for name, rank in running)

    def over():
        reap()
        survivors = [(name, rank) for name, rank in running if rank not in scenarios[name].victims]
        for name in scenarios.keys() - {name for name, rank in survivors if rank != scenarios[name].busy}:
            (root / name / "ended").touch()
        for (name, _), pid in running.items():
            if (root / name / "ended").exists():
                os.kill(pid, signal.SIGCONT)
        return not running

    wait_for(ready, 120)
    (root / "go").touch()
    wait_for(over, 90)


def main(root):
    scenarios = {name: Scenario(**fields) for name, fields in json.loads((root / "plan").read_text()).items()}
    running = {}
    for name, scenario in scenarios.items():
        port = free_port()
        (root / name).mkdir()
        for rank in range(scenario.n):
            for suffix in ("out", "err"):
                (root / name / f"{rank}.{suffix}").touch()
            if (pid := os.fork()) == 0:
                become(scenario, rank, root / name, port)
            running[name, rank] = pid
    try:
        supervise(root, scenarios, running)
    finally:
        for pid in running.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
