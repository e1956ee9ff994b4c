"""An ordinary DDP script with two lines added: one makes it differentially private, and one defends it.

torchrun --standalone --nproc-per-node 4 examples/train_private.py --ledgers privacy --bad-rank 3

Run it again with the same folder and it trains nothing, since the budget is spent.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradward

parser = argparse.ArgumentParser(description="Train privately on the digits. Start it with torchrun.")
parser.add_argument("--ledgers", type=Path, required=True, help="a folder for what each rank has spent")
parser.add_argument("--epsilon", type=float, default=8)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--bad-rank", type=int, help="this rank sends -100 times its gradient")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)  # For the weights. The batches and the noise follow no seed.

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 8 - 0.6, torch.tensor(labels)
held_out = torch.arange(len(y)) % 4 == 0
train = TensorDataset(x[~held_out], y[~held_out])
loader = DataLoader(train, batch_size=48, sampler=DistributedSampler(train))

model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.7)
loader = gradward.make_private(  # one
    model,
    optimizer,
    loader,
    epsilon=args.epsilon,
    delta=1e-5,
    steps=args.epochs * len(loader),
    ledger=args.ledgers / f"rank-{rank}.json",
)
guard = gradward.protect(model, optimizer)  # two

if rank == args.bad_rank:
    for weight in model.parameters():
        weight.register_hook(lambda gradient: -100 * gradient)

for _ in range(args.epochs):
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

with torch.no_grad():
    accuracy = (model(x[held_out]).argmax(1) == y[held_out]).float().mean()
if rank == 0:
    print(f"accuracy: {accuracy:.1%}\nepsilon: {loader.epsilon:.2f}\nnamed: {sorted(guard.named)}")
dist.destroy_process_group()
