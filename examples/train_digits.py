"""An ordinary DDP script, with one line added to defend it.

torchrun --standalone --nproc-per-node 4 examples/train_digits.py --bad-rank 3
torchrun --standalone --nproc-per-node 4 examples/train_digits.py --bad-rank 3 --unprotected
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradward


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's digits. Start it with torchrun.")
    parser.add_argument("--bad-rank", type=int, help="this rank sends -100 times its gradient")
    parser.add_argument("--unprotected", action="store_true", help="leave gradward out")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    if args.bad_rank is not None and not 0 <= args.bad_rank < dist.get_world_size():
        parser.error(f"--bad-rank must be from 0 to {dist.get_world_size() - 1}")
    torch.manual_seed(0)

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    held_out = torch.arange(len(y)) % 4 == 0
    train = TensorDataset(x[~held_out], y[~held_out])
    sampler = DistributedSampler(train, drop_last=True)
    batches = DataLoader(train, batch_size=32, sampler=sampler)

    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if not args.unprotected:
        guard = gradward.protect(model, optimizer)  # the one line

    if dist.get_rank() == args.bad_rank:
        for weight in model.parameters():
            weight.register_hook(lambda gradient: -100 * gradient)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    with torch.no_grad():
        accuracy = (model(x[held_out]).argmax(1) == y[held_out]).float().mean()
    if dist.get_rank() == 0:
        print(f"accuracy: {accuracy:.1%}")
        if not args.unprotected:
            print(f"named: {sorted(guard.named)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
