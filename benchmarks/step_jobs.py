"""The jobs that `step_time.py` measures, and the processes that they run in."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradward

LOOPBACK = "lo" if "lo" in psutil.net_if_addrs() else "lo0"
PLAIN, GATHER = "unprotected", "all-gather + torch.median"
LOGGED, VERIFIED = "auto, with run_dir and observe", "auto, verify=True"
DDP, VIEWS, FSDP = "DDP", "DDP, bucket views", "FSDP2"
VOCABULARY, CONTEXT = 6000, 256


class Transformer(nn.Module):
    """With a width of 512 it has 25M parameters."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, **options) for _ in range(6)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        values = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            values = layer(values, mask, is_causal=True)
        return self.head(self.norm(values).flatten(0, 1))


@dataclass(frozen=True)
class Workload:
    model: str  # "mlp", under SGD, or "transformer", under AdamW.
    stack: str
    batch: int  # Samples or tokens, for each rank.
    width: int
    device: str = "cpu"

    def module(self) -> tuple[nn.Module, list[nn.Module]]:
        """The model, and its parts that are FSDP2's units."""
        torch.manual_seed(0)
        if self.model == "transformer":
            return (module := Transformer(self.width)), [*module.layers, module.head]
        layers = [
            nn.Linear(a, b) for a, b in zip([784, *[self.width] * 3], [*[self.width] * 3, 10], strict=True)
        ]
        return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1]), [*layers]

    def samples(self, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        drawn = {"generator": generator, "device": self.device}
        if self.model == "mlp":
            return torch.rand(self.batch, 784, **drawn), torch.randint(10, (self.batch,), **drawn)
        tokens = torch.randint(
            VOCABULARY, (max(self.batch // CONTEXT, 1), min(self.batch, CONTEXT) + 1), **drawn
        )
        return tokens[:, :-1], tokens[:, 1:].flatten()


def gather_median(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The obvious way to defend DDP: every rank gets every gradient."""
    mine = bucket.buffer()
    rows = mine.new_empty(dist.get_world_size(), len(mine))
    gathered = dist.all_gather(list(rows), mine, async_op=True).get_future()
    return gathered.then(lambda _: rows.median(0).values)


def make_step(variant: str, workload: Workload) -> Callable[[], None]:
    """`variant` is a rule, or one of the names above."""
    (model, units), guard = workload.module(), None
    model.to(workload.device)
    if workload.stack == FSDP:
        mesh = init_device_mesh(workload.device, (dist.get_world_size(),))
        for unit in *units, model:
            fully_shard(unit, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=workload.stack == VIEWS)
    kind, rate = (torch.optim.SGD, 0.01) if workload.model == "mlp" else (torch.optim.AdamW, 1e-4)
    optimizer = kind(model.parameters(), lr=rate)
    if variant == LOGGED:
        guard = gradward.protect(model, optimizer, run_dir=os.environ["RUN_DIR"])
    elif variant == VERIFIED:
        gradward.protect(model, optimizer, verify=True)
    elif variant == GATHER:
        model.register_comm_hook(None, gather_median)
    elif variant != PLAIN:
        f = int(gradward.Rule(variant).needs(1) <= dist.get_world_size())
        gradward.protect(model, optimizer, rule=variant, f=f)
    generator = torch.Generator(workload.device).manual_seed(1 + dist.get_rank())

    def step() -> None:
        inputs, labels = workload.samples(generator)
        optimizer.zero_grad()
        with torch.autocast(workload.device, torch.bfloat16, enabled=workload.device == "cuda"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        if guard is not None:
            guard.observe(loss=loss)
        loss.backward()
        optimizer.step()

    return step


def seconds_per_step(step: Callable[[], None], count: int) -> float:
    def settle() -> float:
        dist.barrier()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = settle()
    for _ in range(count):
        step()
    return (settle() - began) / count


def _run_rank(rank: int, ranks: int, device: str, folder: Path, results: Any, job: Any, *given: Any) -> None:
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.ERROR)  # Warnings would land in the middle of a table.
    os.environ["RUN_DIR"] = str(folder / "run")
    if device == "cuda":
        torch.cuda.set_device(rank)
    store, backend = dist.FileStore(str(folder / "store"), ranks), "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=3))
    result = job(*given)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def launch(ranks: int, device: str, job: Callable[..., Any], *given: Any) -> Any:
    """What `job(*given)` returns on rank 0."""
    os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    # Ranks fork from one process that has these loaded, which saves each of them seconds.
    mp.set_forkserver_preload(["torch", "torch._dynamo", "gradward._distributed.entry"])
    results = mp.get_context("forkserver").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, device, Path(folder), results, job, *given)
        mp.start_processes(_run_rank, arguments, nprocs=ranks, start_method="forkserver")
    return results.get()
