"""A small job on any of torch's stacks, with or without the guard, whose faults the test chooses."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradward
from tests.distributed.jobs.jobs import batch

MESHES = {"hsdp": (2, 2), "one shard": (4, 1)}


class Network(nn.Module):
    """Sizes that three ranks cannot share evenly, weights in other orders of memory, and an unused one."""

    def __init__(self, unused=False, channels_last=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 25, 2)
        self.middle = nn.Sequential(
            nn.LayerNorm(25), nn.Linear(25, 70), nn.Tanh(), nn.Linear(70, 20), nn.Tanh()
        )
        self.last = nn.Linear(20, 3)
        self.spare = nn.Parameter(torch.ones(5)) if unused else None
        if channels_last:
            self.to(memory_format=torch.channels_last)
            self.last.weight = nn.Parameter(self.last.weight.detach().repeat(2, 1).T.contiguous().T[:3])

    def forward(self, x):
        return self.last(self.middle(self.first(x.view(-1, 3, 2, 2).to(self.last.weight.dtype)).flatten(1)))


class Job:
    """`wrapping` are DDP's keywords or `fully_shard`'s, and `keywords` are `protect`'s."""

    def __init__(
        self, stack, protect=True, device="cpu", dtype=None, unused=False, wrapping=None, **keywords
    ):
        self.rank, self.stack, self.device = dist.get_rank(), stack, torch.device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.rank % torch.cuda.device_count())
            torch.backends.cudnn.deterministic = True
        self.module = self.model = Network(unused, stack == "ddp").to(device, dtype)
        if stack == "ddp":
            self.model = DistributedDataParallel(self.module, **{"bucket_cap_mb": 0.004} | (wrapping or {}))
        elif stack == "composable":
            self.model = replicate(self.module, bucket_cap_mb=0.004)
        else:
            # A new group for CUDA would be NCCL's, which takes only one rank on each card.
            mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)
            if stack in MESHES:
                mesh = init_device_mesh(device, MESHES[stack], mesh_dim_names=("replicate", "shard"))
            for unit in self.module.middle[1], self.module.middle, self.module:
                wrap = replicate_with_fsdp.replicate if stack == "replicate" else fully_shard
                wrap(unit, **({} if stack == "replicate" else {"mesh": mesh}), **(wrapping or {}))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, eps=1e-4, foreach=False)
        self.events = []
        self.guard = protect and gradward.protect(
            self.model, self.optimizer, seed=0, on_event=self.events.append, **keywords
        )

    def loss(self, number):
        x, y = (each.to(self.device) for each in batch(number, self.rank))
        return nn.functional.cross_entropy(self.model(x).float(), y)

    def backward(self, number, factor=1, tensor=None):
        """With this rank's gradient multiplied by `factor`: that of the `tensor`, or else all of it."""
        self.optimizer.zero_grad()
        with self.altering(tensor, factor) if tensor else contextlib.nullcontext():
            (self.loss(number) * (1 if tensor else factor)).backward()

    def train(self, steps, factor=1, tensor=None):
        for number in steps:
            self.backward(number, factor, tensor)
            self.optimizer.step()
        return self

    @contextlib.contextmanager
    def altering(self, tensor, factor):
        """FSDP2 has the whole parameter in place only while its module runs."""
        path, _, name = tensor.rpartition(".")
        with contextlib.ExitStack() as hooks:

            def before(module, _):
                hooks.enter_context(getattr(module, name).register_hook(lambda gradient: gradient * factor))

            hooks.enter_context(self.module.get_submodule(path).register_forward_pre_hook(before))
            yield

    def without_sync(self):
        if self.stack == "ddp":
            return self.model.no_sync()
        self.model.set_requires_gradient_sync(False)
        stack = contextlib.ExitStack()
        stack.callback(self.model.set_requires_gradient_sync, True)
        return stack

    def weights(self):
        return whole(self.model.parameters())

    def gradient(self):
        return whole(parameter.grad for parameter in self.model.parameters() if parameter.grad is not None)

    def said(self, kind):
        """The steps and workers of those events."""
        self.guard.close()
        return [(event.step, event.workers) for event in self.events if event.kind == kind]

    def rows(self, number):
        """Every rank's true gradient of that batch."""
        twin, rows = Network(), []
        twin.load_state_dict({name: gathered(value) for name, value in self.module.state_dict().items()})
        for rank in range(dist.get_world_size()):
            x, y = batch(number, rank)
            rows.append(
                whole(torch.autograd.grad(nn.functional.cross_entropy(twin(x), y), list(twin.parameters())))
            )
        return torch.stack(rows)


def gathered(tensor):
    """Through the CPU, since Gloo lacks the CUDA collective that `full_tensor` uses."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach().to("cpu", copy=True)
    if tensor.device_mesh.device_type == "cpu" or dist.get_backend() == "nccl":
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().to("cpu", copy=True)
    dist.all_gather_object(shards := [None] * dist.get_world_size(), tensor.to_local().detach().cpu())
    return torch.cat(shards, tensor.placements[0].dim)


def whole(tensors):
    return torch.cat([gathered(each).flatten() for each in tensors])
