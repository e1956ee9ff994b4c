"""A small DDP job whose every gradient the test chooses, or computes from data."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward


class Puppet(nn.Module):
    """Its gradient is its input. The parts are used out of order, so that DDP regroups its buckets."""

    def __init__(self, sizes, dtypes=None):
        super().__init__()
        dtypes = dtypes or [torch.float32] * len(sizes)
        self.parts = nn.ParameterList(
            torch.zeros(size, dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)
        )

    def forward(self, row):
        pairs = list(zip(self.parts, row.split([len(part) for part in self.parts]), strict=True))
        return sum((part * values).sum() for part, values in pairs[1::2] + pairs[::2])


class Job:
    def __init__(
        self, group, sizes=(301, 7, 250, 42), cap=0.001, protect=True, dtypes=None, view=False, **keywords
    ):
        self.rank = group.rank()
        self.model = DistributedDataParallel(
            Puppet(sizes, dtypes), process_group=group, bucket_cap_mb=cap, gradient_as_bucket_view=view
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.guard = gradward.protect(self.model, self.optimizer, **keywords) if protect else None

    def step(self, rows):
        self.optimizer.zero_grad()
        self.model(rows[self.rank]).backward()
        update = torch.cat([part.grad for part in self.model.parameters()])
        self.optimizer.step()
        return update

    def run(self, steps):
        return torch.stack([self.step(rows) for rows in steps])

    def weights(self):
        return torch.cat([part.detach() for part in self.model.parameters()])
