"""Pre-trains a small Llama-style model with FSDP2 and tensor parallel, while one device flips bits.

torchrun --standalone --nproc-per-node 6 examples/pretrain_llama.py --faulty-rank 3
torchrun --standalone --nproc-per-node 6 examples/pretrain_llama.py --faulty-rank 3 --unprotected
"""

import argparse
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import gradward

BYTES, WIDTH, HEAD, LENGTH, SLICES = 256, 64, 16, 64, 2


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding."""
    angles = torch.outer(torch.arange(LENGTH), 10_000 ** -torch.linspace(0, 1, HEAD // 2)).to(x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed, layers = self.first_norm(x), (self.query, self.key, self.value)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in layers)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def flip_a_bit(gradient: Tensor) -> Tensor:
    """What a faulty multiplier does: one value gets a wrong bit in its exponent, and stays finite."""
    gradient.to_local().view(torch.int32)[0, 0] ^= 1 << 30
    return gradient


def main() -> None:
    parser = argparse.ArgumentParser(description="Pre-train a small model. Start it with torchrun.")
    parser.add_argument("--text", type=Path, help="any file; by default, Python's language reference")
    parser.add_argument("--faulty-rank", type=int, help="from step 20 on, it flips a bit in every fifth step")
    parser.add_argument("--unprotected", action="store_true", help="leave gradward out")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--run-dir", default="runs/llama", help="for the audit log and the report")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if dist.get_world_size() % SLICES:
        parser.error(f"start a multiple of {SLICES} processes")
    mesh = init_device_mesh(device, (dist.get_world_size() // SLICES, SLICES), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(BYTES, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, BYTES))
    for block in blocks:
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
        parallelize_module(block, mesh["tp"], columns | {"out": RowwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    if not args.unprotected:
        guard = gradward.protect(model, optimizer, run_dir=args.run_dir)  # the one line

    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    sequences = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH)
    sampler = DistributedSampler(sequences, mesh["dp"].size(), mesh["dp"].get_local_rank())
    step = 0

    def before_layer(layer: nn.Module, _: object) -> None:
        if dist.get_rank() == args.faulty_rank and step >= 20 and step % 5 == 0:
            hook = layer.weight.register_hook(lambda gradient: hook.remove() or flip_a_bit(gradient))

    blocks[1].up.register_forward_pre_hook(before_layer)

    for step, tokens in zip(range(args.steps), DataLoader(sequences, 16, sampler=sampler), strict=False):
        tokens = tokens.to(device, torch.long)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        if not args.unprotected:
            guard.observe(loss)
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    if not args.unprotected:
        guard.close()
        dist.barrier()
        if dist.get_rank() == 0:
            print(guard.summary(), flush=True)
            subprocess.run([sys.executable, "-m", "gradward", "report", args.run_dir], check=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
