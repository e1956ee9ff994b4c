"""Cases of the robustness benchmark through real DDP and FSDP2 jobs, beside the arena's `Guard`.

    python benchmarks/real_jobs.py
    python benchmarks/real_jobs.py --only 'backdoor' --stacks fsdp --seed 0
    python benchmarks/real_jobs.py --all

The arena computes the gradients, attacks included. Each goes into the backward pass of a rank of its own, a
process over Gloo, and the arena applies the update that the job comes to. Attackers that search do so against
a `Guard` with the job's own key and sketches, which has seen the same gradients.
"""

import argparse
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from measuring import heading, line
from robustness import summary, task
from robustness_cases import CASES, Case
from step_jobs import LOOPBACK
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradward
from gradward._core import CELLS, Rows, Spans, kernels_for
from gradward._core.aggregation.kernels.bucket import BucketMap
from gradward._sim.arena import RunSettings, make_defence, simulate
from gradward._sim.arena.defences import GuardDefence

# The worst of each kind in `robustness.py`.
USUAL = (
    r"^(ipm_search bad=\d equal|backdoor\(start=300\) bad=6|scaling\(factor=-3.*bad=3"
    r"|sign_flip bad=3 dirichlet=0.1|(none|stale|adam_backdoor) bad=\d language)"
)
DEADLINE = 300


class Given(nn.Module):
    """Some tensors, whose gradient is their input."""

    def __init__(self, sizes: Iterable[int]) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, values: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return sum(tensor @ each for tensor, each in zip(self.tensors, values, strict=True))


class TwoUnits(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.sizes, self.cut = sizes, len(sizes) // 2
        self.first, self.second = Given(sizes[: self.cut]), Given(sizes[self.cut :])

    def forward(self, row: torch.Tensor) -> torch.Tensor:
        values = row.split(self.sizes)
        return self.first(values[: self.cut]) + self.second(values[self.cut :])


def run_rank(rank: int, job: dict[str, Any], rows: torch.Tensor, update: torch.Tensor, pipe: Any) -> None:
    n, settings = len(rows), job["settings"]
    logging.getLogger("gradward").setLevel(logging.ERROR)
    store = dist.FileStore(job["store"], n)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=n, timeout=timedelta(seconds=DEADLINE))
    model = module = TwoUnits(job["sizes"])
    if job["stack"] == "ddp":
        model = nn.parallel.DistributedDataParallel(module)
    else:
        mesh = init_device_mesh("cpu", (n,))
        for unit in module.first, module.second, module:
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    kind, options = job["optimizer"]
    optimizer = kind(model.parameters(), **options)
    guard = gradward.protect(model, optimizer, iid=settings.iid, seed=settings.seed)
    answer: Any = bytes.fromhex(guard.state_dict()["key"])
    while pipe.send(answer) or (pipe.poll(DEADLINE) and pipe.recv()):
        optimizer.zero_grad()
        model(rows[rank]).backward()
        for parameter, part in zip(module.parameters(), update.split(job["sizes"]), strict=True):
            if job["stack"] == "fsdp":
                mine = parameter.grad.to_local()
                part[rank * -(-len(part) // n) :][: len(mine)] = mine
            elif rank == 0:
                part.copy_(parameter.grad)
        optimizer.step()
        left_out = guard.mode.engine.tally.window[:, 0].nonzero()[0].tolist()
        answer = left_out, {worker: verdict.step for worker, verdict in guard.named.items()}
    dist.barrier()


class JobDefence(GuardDefence):
    """A real job as the arena's defence. The `Guard` that it inherits only answers the attackers' probes."""

    def __init__(self, stack: str, settings: RunSettings, folder: str) -> None:
        super().__init__("auto", settings, settings.attackers)
        self._job = {"stack": stack, "settings": settings, "store": str(Path(folder) / "store")}
        self._ranks: list[tuple[Any, Any]] = []
        self._named: Mapping[int, int] = {}

    def read(self, optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> None:
        super().read(optimizer, parameters := list(parameters))
        n, sizes = self.guard.engine.n, [parameter.numel() for parameter in parameters]
        options = {
            name: optimizer.defaults[name] for name in ("lr", "betas", "eps") if name in optimizer.defaults
        }
        job = self._job | {"sizes": sizes, "optimizer": (type(optimizer), options)}
        self._rows, self._update = (torch.zeros(*shape, sum(sizes)).share_memory_() for shape in ([n], []))
        context = mp.get_context("forkserver")
        for rank in range(n):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=run_rank, args=(rank, job, self._rows, self._update, theirs), daemon=True
            )
            process.start()
            self._ranks.append((process, ours))
        self.guard.engine.summariser.sketcher = JobSketcher(
            self._answer(), sizes, n if job["stack"] == "fsdp" else 1
        )

    def step(
        self, gradients: torch.Tensor, reference: torch.Tensor | None
    ) -> tuple[torch.Tensor, Collection[int]]:
        self._rows.copy_(gradients)
        for _, pipe in self._ranks:
            pipe.send(True)
        super().step(gradients, reference)
        left_out, self._named = self._answer()
        return self._update.clone(), left_out

    def named(self) -> Mapping[int, int]:
        return self._named

    def close(self) -> None:
        for process, _ in self._ranks:
            process.kill()
            process.join(DEADLINE)

    def _answer(self) -> Any:
        for process, pipe in self._ranks:
            if not pipe.poll(DEADLINE):
                raise TimeoutError(f"No answer from a rank, whose exit code is {process.exitcode}.")
            answer = pipe.recv()
        return answer


class JobSketcher:
    """Sketches whole gradients just as the job's ranks do, with each tensor cut into that many `shards`."""

    def __init__(self, key: bytes, sizes: list[int], shards: int) -> None:
        self.key, self._sizes, self._map = key, sizes, BucketMap.drawn(key, torch.device("cpu"))
        self._spans = Spans(tuple(range(len(sizes))), tuple(-(-size // shards) for size in sizes), shards)

    def __call__(self, rows: Rows) -> torch.Tensor:
        spans, parts = self._spans, rows.blocks[0][rows.index].split(self._sizes, 1)
        padded = [nn.functional.pad(part, (0, -part.shape[1] % spans.rows)) for part in parts]
        buffers = torch.cat([part.unflatten(1, (spans.rows, -1)) for part in padded], 2).flatten(1)
        summarise: Callable[..., torch.Tensor] = kernels_for(rows.device).summarise
        return torch.stack([summarise(buffer, spans, self._map)[:CELLS] for buffer in buffers])


def play(case: Case, stack: str, settings: RunSettings) -> str:
    if stack == "guard":
        return summary(simulate(task(case.task), case.attack, make_defence("auto", settings), settings))
    with tempfile.TemporaryDirectory() as folder:
        defence = JobDefence(stack, settings, folder)
        try:
            return summary(simulate(task(case.task), case.attack, defence, settings))
        finally:
            defence.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", type=re.compile, default=USUAL, help="a pattern for cases like 'alie bad=3 equal'"
    )
    parser.add_argument(
        "--all", dest="only", action="store_const", const=re.compile(""), help="it takes hours"
    )
    parser.add_argument(
        "--stacks", nargs="+", choices=["guard", "ddp", "fsdp"], default=["guard", "ddp", "fsdp"]
    )
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--steps", type=int, help="fewer than the cases' own, for a trial")
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    mp.set_forkserver_preload(
        ["torch", "torch._dynamo", "torch.distributed.fsdp", "gradward._distributed.entry", "robustness"]
    )
    heading("Attacks through real jobs", f"Seed {options.seed}.", ["Case", *options.stacks])
    for case in (case for case in CASES if options.only.search(str(case))):
        settings = case.settings(options.seed)
        settings = replace(settings, steps=options.steps or settings.steps)
        line([f"`{case}`", *(play(case, stack, settings) for stack in options.stacks)])


if __name__ == "__main__":
    main()
