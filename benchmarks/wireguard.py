"""What the WireGuard tunnel costs, beside the bare link between the same hosts.

    python benchmarks/wireguard.py

Three hosts are network namespaces on this machine, with one rank each, so the bare link is as fast as memory,
and both ends' encryption shares these cores with the training. The two links take turns. It needs root or
user namespaces, wireguard-tools and nftables, and wireguard-go if the kernel has no WireGuard.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from measuring import heading, line, machine
from step_jobs import DDP, Workload
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._deploy import read_hosts, write_mesh

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.deploy.tunnels import tunnel
from tests.distributed.liveness.hosts import move_to, wired

MLP = Workload("mlp", DDP, 256, 1024)
HOSTS, LINKS = ("alder", "birch", "cedar"), ("wire", "gradward")
MEGABYTES, TRIPS = 32, 100
SENDING = f"Sending {MEGABYTES} MB from one rank to another"


def tasks(group: dist.ProcessGroup, batches: list[int]) -> dict[str, tuple[Callable[[], object], int]]:
    """Each piece of work, and how often a round does it."""
    rank, large, small = group.rank(), torch.zeros(MEGABYTES * 250_000), torch.zeros(1)
    model = DistributedDataParallel(MLP.module()[0], process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    gradward.protect(model, optimizer)

    def pass_on(tensor: torch.Tensor, source: int) -> None:
        if rank < 2:
            (dist.send if rank == source else dist.recv)(tensor, 1 - rank, group)

    def step(batch: int) -> None:
        optimizer.zero_grad()
        model(torch.randn(batch, 784)).square().mean().backward()
        optimizer.step()

    return {
        "A round trip of one number": (lambda: [pass_on(small, 0), pass_on(small, 1)], TRIPS),
        SENDING: (lambda: pass_on(large, 0), 1),
        **{f"A protected step, batch {each}": (lambda batch=each: step(batch), 2) for each in batches},
    }


def work(rank: int, keeper: Path, folder: Path, options: argparse.Namespace) -> None:
    move_to(keeper, HOSTS[rank])
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.ERROR)
    os.environ["GLOO_SOCKET_IFNAME"] = LINKS[0]
    store, patience = dist.FileStore(str(folder / "store"), len(HOSTS)), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(HOSTS), timeout=patience)
    by_link = {}
    for link in LINKS:
        os.environ["GLOO_SOCKET_IFNAME"] = link
        by_link[link] = tasks(dist.new_group(timeout=patience), options.batches)
    torch.manual_seed(rank)
    for name in by_link[LINKS[0]]:
        seconds: dict[str, list[float]] = {link: [] for link in LINKS}
        for _ in range(1 + options.rounds):
            for link in LINKS:
                task, times = by_link[link][name]
                dist.barrier()
                start, before = (
                    time.perf_counter(),
                    psutil.net_io_counters(pernic=True)["gradward"].bytes_sent,
                )
                for _ in range(times):
                    task()
                dist.barrier()
                seconds[link].append((time.perf_counter() - start) / times)
                sent = psutil.net_io_counters(pernic=True)["gradward"].bytes_sent - before
                if rank == 0 and name == SENDING and (sent > MEGABYTES * 1e6) != (link == "gradward"):
                    raise RuntimeError(f"The traffic for {link} took the other link.")
        bare, tunnelled = (statistics.median(seconds[link][1:]) for link in LINKS)
        if rank == 0:
            rate = name == SENDING
            cells = (
                f"{MEGABYTES / t:,.0f} MB/s" if rate else f"{t * 1e3:,.2f} ms" for t in (bare, tunnelled)
            )
            line([name, *cells, f"{tunnelled / bare:.1f}"])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, nargs="*", default=[256, 4096])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, wired(HOSTS) as keeper, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "hosts").write_text("".join(f"{host} 192.0.2.{at}\n" for at, host in enumerate(HOSTS, 1)))
        write_mesh(read_hosts(folder / "hosts"), folder)
        for host in HOSTS:
            (folder / host / "gradward-bare.nft").write_text("accept\n")  # Or there would be no bare link.
            stack.enter_context(tunnel(keeper, host, folder / host))
        kind = "The kernel's WireGuard" if Path("/sys/module/wireguard").exists() else "wireguard-go"
        size = sum(each.numel() for each in MLP.module()[0].parameters())
        note = f"{machine()}. {kind}; {size:,} parameters; medians of {options.rounds} rounds."
        heading("WireGuard", note, ["", "Bare link", "Tunnel", "Times as long"])
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=work, args=(rank, keeper, folder, options)) for rank in range(len(HOSTS))]
        for process in ranks:
            process.start()
            stack.callback(process.kill)
        for process in ranks:
            process.join(900)
    sys.exit(any(process.exitcode != 0 for process in ranks))


if __name__ == "__main__":
    main()
