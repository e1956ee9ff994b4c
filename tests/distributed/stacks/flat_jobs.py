"""What the jobs under DeepSpeed, Megatron and the first FSDP share. Over NCCL they run on a GPU."""

import contextlib
import importlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

import gradward
from tests.distributed.jobs.jobs import batch


def job_for(stack, **keywords):
    """Only ranks import the frameworks."""
    module = __name__ if stack == "fsdp1" else f"{__package__}.{stack}_jobs"
    return importlib.import_module(module).Job(**keywords)


class Network(nn.Sequential):
    """Sizes that ranks cannot share evenly."""

    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Linear(12, 25), nn.LayerNorm(25), nn.Linear(25, 70), nn.Tanh(), nn.Linear(70, 3)
        super().__init__(*layers)


class Recomputed(Network):
    def forward(self, x):
        return checkpoint(
            lambda hidden: self[4](self[3](self[2](hidden))), self[1](self[0](x)), use_reentrant=True
        )


class FlatJob:
    """A subclass has `backward(step, factor)` for a whole optimizer step, `step`, `save` and `load`."""

    def __init__(self):
        self.rank = self.worker = dist.get_rank()
        self.device, self.events = torch.device("cpu"), []
        if dist.get_backend() == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())

    def protect(self, *parts, **keywords):
        self.guard = gradward.protect(*parts, seed=0, on_event=self.events.append, **{"iid": True} | keywords)

    def loss(self, model, number, dtype=torch.float32):
        x, y = batch(number, self.rank)
        return nn.functional.cross_entropy(model(x.to(self.device, dtype)).float(), y.to(self.device))

    def train(self, steps, factor=1):
        for step in steps:
            self.backward(step, factor)
            self.step()
        return self

    def weights(self):
        """Those that this rank holds."""
        parts = (getattr(each, "ds_tensor", each).detach().flatten() for each in self.model.parameters())
        return torch.cat([each.float().cpu() for each in parts])

    def whole_weights(self):
        with self.gathered():
            return torch.cat([each.detach().flatten().cpu() for each in self.in_order()])

    def gathered(self):
        return contextlib.nullcontext()

    def in_order(self):
        """That of the guard's columns."""
        return self.model.parameters()

    def said(self, kind):
        self.guard.close()
        return [(event.step, event.workers) for event in self.events if event.kind == kind]


class Job(FlatJob):
    """Under the first FSDP."""

    def __init__(
        self,
        protect=True,
        strategy="FULL_SHARD",
        dtype=None,
        original=True,
        passes=1,
        lr=1e-3,
        betas=(0.9, 0.999),
        **keywords,
    ):
        super().__init__()
        groups = None
        if strategy == "HYBRID_SHARD":
            groups = tuple(
                dist.new_subgroups_by_enumeration(each)[0] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
            )
        self.model = FullyShardedDataParallel(
            Recomputed(),
            groups,
            ShardingStrategy[strategy],
            auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
            mixed_precision=dtype and MixedPrecision(dtype, dtype),
            device_id=self.device,
            use_orig_params=original,
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, betas, weight_decay=0)
        self.scaler = ShardedGradScaler(self.device.type, 2.0**19, enabled=dtype == torch.float16)
        self.passes = passes
        if protect:
            self.protect(self.model, self.optimizer, **keywords)

    def backward(self, step, factor=1):
        self.optimizer.zero_grad()
        for part in range(self.passes):
            with self.model.no_sync() if step % 2 and part + 1 < self.passes else torch.enable_grad():
                self.scaler.scale(self.loss(self.model, step * self.passes + part) * factor).backward()

    def backward_around_the_guard(self):
        with self.model.no_sync():
            self.loss(self.model, 0).backward()

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def gathered(self):
        return FullyShardedDataParallel.summon_full_params(self.model)

    def in_order(self):
        return map(dict(self.model.named_parameters()).get, self.guard.mode.job.model.sizes)

    def scale(self):
        return self.scaler.get_scale()

    def save(self, folder):
        dcp.save({"guard": self.guard}, checkpoint_id=folder)

    def load(self, folder):
        dcp.load({"guard": self.guard}, checkpoint_id=folder)
