"""A protected DDP job that resumes from its checkpoint, with its verdicts, after a rank has died.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or Gloo looks for the ranks of the attempt before
torchrun --standalone --nproc-per-node 4 --max-restarts 1 examples/resume.py job.pt --bad-rank 1 --kill-rank 2
torchrun --standalone --nproc-per-node 3 examples/resume.py job.pt --steps 200
"""

import argparse
import os
import signal
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward

SAVE_EVERY, KILL_AT = 40, 60


def save(path: Path, step: int, parts: dict[str, Any]) -> None:
    """Every rank calls this. Rank 0 writes, and the file counts only once the majority has vouched for it."""
    guard, partial, written = parts["guard"], path.with_name(f"{path.name}.partial"), None
    guard.vouch()
    if dist.get_rank() == 0:
        # The guard's state holds a secret key, so only the owner may read the file.
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        written = torch.load(partial, weights_only=True)["model"]
    guard.vouch(written)
    if dist.get_rank() == 0:
        partial.replace(path)
        guard.note_checkpoint(path)


def load(path: Path, parts: dict[str, Any]) -> int:
    """Every rank reads the same file. Returns the number of steps done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    return checkpoint["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, save and resume. Start it with torchrun.")
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--bad-rank", type=int, help="this rank sends -100 times its gradient")
    parser.add_argument("--bad-host", help="so do the ranks on this host")
    parser.add_argument("--drain-dir", help="list a named rank's host here, and end at the next checkpoint")
    parser.add_argument("--kill-rank", type=int, help=f"this rank dies at step {KILL_AT} of a fresh run")
    args = parser.parse_args()

    dist.init_process_group("gloo", timeout=timedelta(minutes=2))  # the deadline for a rank that hangs
    rank = dist.get_rank()
    torch.manual_seed(0)
    teacher = nn.Linear(32, 4).requires_grad_(False)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    guard = gradward.protect(model, optimizer, drain_dir=args.drain_dir, restart=bool(args.drain_dir))

    parts = {"model": model, "optimizer": optimizer, "guard": guard}
    done = load(args.checkpoint, parts)
    if rank == 0:
        named = sorted(guard.named)
        print(f"starting at step {done} on {dist.get_world_size()} ranks, named: {named}", flush=True)
    if rank == args.bad_rank or socket.gethostname() == args.bad_host:
        for weight in model.parameters():
            weight.register_hook(lambda gradient: -100 * gradient)

    for step in range(done, args.steps):
        if (rank, step, done) == (args.kill_rank, KILL_AT, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * 1024 + rank))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(1)).backward()
        optimizer.step()
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == args.steps:
            save(args.checkpoint, step + 1, parts)

    if rank == 0:
        inputs = torch.randn(2000, 32)
        accuracy = (model.module(inputs).argmax(1) == teacher(inputs).argmax(1)).float().mean()
        print(f"accuracy: {accuracy:.1%}", *guard.named.values(), guard.summary(), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
