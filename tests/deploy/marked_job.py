"""A protected job in which rank 2 is bad, and whose gradients and store hold bytes that are easy to spot."""

import json

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradward

MARK = b"PLAINTXT" * 4

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, mark = dist.get_rank(), torch.frombuffer(bytearray(MARK * 16), dtype=torch.float32)
    dist.group.WORLD.get_group_store().set(f"mark-{rank}", b"stored" + MARK[:8])
    model = DistributedDataParallel(torch.nn.Linear(len(mark), 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    gradward.protect(model, optimizer, rule="median")
    for _ in range(3):
        optimizer.zero_grad()
        model(mark * (-100 if rank == 2 else 1)).sum().backward()
        optimizer.step()
    print(json.dumps({"rank": rank, "defended": torch.equal(model.module.weight.grad[0], mark)}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
