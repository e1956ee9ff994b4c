"""What `gradward.protect` adds to a step of the transformer, under each stack that shards it.

    python benchmarks/stacks.py
    python benchmarks/stacks.py --stacks zero2 megatron

Run it from the repository's root, since Megatron needs the tests' stand-ins for CUDA. The protected job and
the plain one live in the same processes, and take turns.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from measuring import against, heading, line, machine
from step_jobs import CONTEXT, DDP, Transformer, Workload, launch, seconds_per_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradward

TARGET, RATE = 1.03, 1e-4
loss_of = nn.functional.cross_entropy
# What `protect` takes, a function that trains on a batch, and the number of this rank's replica.
Built = tuple[tuple[Any, ...], Callable[[torch.Tensor, torch.Tensor], None], int]


def with_adam(model: nn.Module, replica: int) -> Built:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, foreach=False)

    def train(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_of(model(inputs), labels).backward()
        optimizer.step()

    return (model, optimizer), train, replica


def hsdp(model: Transformer) -> Built:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for unit in *model.layers, model.head, model:
        fully_shard(unit, mesh=mesh)
    return with_adam(model, dist.get_rank())


def tensor(model: Transformer) -> Built:
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    for layer in model.layers:
        parallelize_module(layer, mesh["tp"], {"linear1": ColwiseParallel(), "linear2": RowwiseParallel()})
    for unit in *model.layers, model.head, model:
        fully_shard(unit, mesh=mesh["dp"])
    return with_adam(model, mesh["dp"].get_local_rank())


class Half(nn.Module):
    def __init__(self, model: Transformer, is_first: bool) -> None:
        super().__init__()
        self.layers = model.layers[:3] if is_first else model.layers[3:]
        self.before = model.tokens if is_first else nn.Identity()
        self.after = nn.Identity() if is_first else nn.Sequential(model.norm, model.head)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        values, mask = self.before(values), nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            values = layer(values, mask, is_causal=True)
        return self.after(values)


def pipeline(model: Transformer) -> Built:
    mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("pp", "dp"))
    number, replica = mesh.get_coordinate()
    for unit in *(half := Half(model, number == 0)).layers, half:
        fully_shard(unit, mesh=mesh["dp"])
    stage = PipelineStage(half, number, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, 2, lambda logits, labels: loss_of(logits.flatten(0, 1), labels))
    optimizer = torch.optim.AdamW(half.parameters(), RATE, foreach=False)

    def train(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        schedule.step(target=labels) if number else schedule.step(inputs)
        optimizer.step()

    return (schedule, optimizer), train, replica


def first_fsdp(model: Transformer) -> Built:
    units = ModuleWrapPolicy([nn.TransformerEncoderLayer])
    options = {"auto_wrap_policy": units, "device_id": torch.device("cpu"), "use_orig_params": True}
    return with_adam(FullyShardedDataParallel(model, **options), dist.get_rank())


def zero(stage: int, model: Transformer) -> Built:
    from tests.distributed.stacks.deepspeed_jobs import configuration, deepspeed

    if stage == 3:  # The model reads these weights without calling their modules.
        deepspeed.utils.set_z3_leaf_modules(model, [nn.MultiheadAttention])
        deepspeed.zero.register_external_parameter(model, model.places.weight)
    config = configuration(stage, zero={"reduce_bucket_size": 5_000_000})
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), RATE), config=config
    )

    def train(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        engine.backward(loss_of(engine(inputs), labels))
        engine.step()

    return (engine,), train, dist.get_rank()


def megatron(model: Transformer) -> Built:
    from tests.distributed.stacks import megatron_jobs as jobs

    if not jobs.parallel_state.model_parallel_is_initialized():
        jobs.parallel_state.initialize_model_parallel()
        jobs.stand_in_for_cuda()
    model.config = jobs.TransformerConfig(num_layers=6, hidden_size=512, num_attention_heads=8)
    wrapping = jobs.DistributedDataParallelConfig(
        overlap_grad_reduce=True, use_distributed_optimizer=True, bucket_size=5_000_000
    )
    chunk = jobs.DistributedDataParallel(model.config, wrapping, model)
    optimizer = jobs.get_megatron_optimizer(
        jobs.OptimizerConfig(lr=RATE, use_distributed_optimizer=True), [chunk]
    )

    def train(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        chunk.zero_grad_buffer()
        optimizer.zero_grad()
        loss_of(chunk(inputs), labels).backward()
        jobs.finalize_model_grads([chunk])
        optimizer.step()

    return ([chunk], optimizer), train, dist.get_rank()


STACKS: dict[str, tuple[int, Callable[[Transformer], Built]]] = {
    "hsdp": (4, hsdp),
    "tensor": (6, tensor),
    "pipeline": (6, pipeline),
    "fsdp1": (4, first_fsdp),
    **{f"zero{stage}": (4, functools.partial(zero, stage)) for stage in range(4)},
    "megatron": (4, megatron),
}


def make_step(stack: str, workload: Workload, protect: bool) -> Callable[[], None]:
    parts, train, replica = STACKS[stack][1](workload.module()[0])
    if protect:
        gradward.protect(*parts)
    generator = torch.Generator().manual_seed(1 + replica)
    return lambda: train(*workload.samples(generator))


def time_rounds(stack: str, workload: Workload, rounds: int) -> list[list[float]]:
    sys.path.append(os.getcwd())
    os.environ |= {"LOCAL_RANK": str(dist.get_rank()), "DS_ACCELERATOR": "cpu"}
    steps, found = [make_step(stack, workload, protect) for protect in (False, True)], []
    for number in range(rounds + 1):
        order = -1 if number % 2 else 1
        found.append([seconds_per_step(step, 1) for step in steps[::order]][::order])
    return found[1:]  # The first round loads and compiles the code.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--tokens", type=int, default=2048, help="for each replica")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    workload = Workload("transformer", DDP, options.tokens, options.width)
    note = f"{machine()}. {options.tokens:,} tokens a replica. The median of {options.rounds} rounds."
    heading("A transformer under each stack", note, ["Stack", "Ranks", "ms", "Quartiles", "Time", "Target"])
    for stack in options.stacks:
        ranks = STACKS[stack][0]
        found = launch(ranks, "cpu", time_rounds, stack, workload, options.rounds)
        low, middle, high = statistics.quantiles([ours / plain for plain, ours in found])
        plain = statistics.median(plain for plain, _ in found)
        line(
            [
                stack,
                str(ranks),
                f"{1000 * plain:.0f}",
                f"{low:.2f} to {high:.2f}",
                *against(middle, TARGET, 3),
            ]
        )


if __name__ == "__main__":
    main()
