"""Adversarial training under `protect`, with PGD from the Adversarial Robustness Toolbox.

pip install adversarial-robustness-toolbox
torchrun --standalone --nproc-per-node 4 examples/train_adversarial.py --bad-rank 3
torchrun --standalone --nproc-per-node 4 examples/train_adversarial.py --bad-rank 3 --plain

PGD hardens the model against altered inputs. The guard keeps bad gradients out. Neither does the other's job.
"""

import argparse
import copy

import torch
import torch.distributed as dist
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradward

parser = argparse.ArgumentParser(description="Train on PGD's digits. Start it with torchrun.")
parser.add_argument("--radius", type=float, default=0.1, help="how far PGD may move a pixel, of 1")
parser.add_argument("--plain", action="store_true", help="train on the images as they are")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--bad-rank", type=int, help="this rank sends -100 times its gradient")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
held_out = torch.arange(len(y)) % 4 == 0
train = TensorDataset(x[~held_out], y[~held_out])
sampler = DistributedSampler(train, drop_last=True)
loader = DataLoader(train, batch_size=32, sampler=sampler)

network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
# ART gets a frozen copy. It calls backward() and zero_grad() and changes the mode, and on the real model each
# of its iterations would be a step's exchange between the ranks.
twin = copy.deepcopy(network).requires_grad_(False)
victim = PyTorchClassifier(twin, nn.CrossEntropyLoss(), (64,), 10, clip_values=(0, 1), device_type="cpu")


def perturbed(inputs: torch.Tensor, targets: torch.Tensor, iterations: int) -> torch.Tensor:
    twin.load_state_dict(network.state_dict())
    step = 2.5 * args.radius / iterations
    pgd = ProjectedGradientDescentPyTorch(
        victim, eps=args.radius, eps_step=step, max_iter=iterations, batch_size=len(inputs), verbose=False
    )
    return torch.from_numpy(pgd.generate(inputs.numpy(), targets.numpy()))


model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
guard = gradward.protect(model, optimizer)

if dist.get_rank() == args.bad_rank:
    for weight in model.parameters():
        weight.register_hook(lambda gradient: -100 * gradient)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        inputs = inputs if args.plain else perturbed(inputs, targets, 5)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

if dist.get_rank() == 0:
    x, y = x[held_out], y[held_out]
    for name, images in ("accuracy", x), ("under PGD", perturbed(x, y, 20)):
        print(f"{name}: {(network(images).argmax(1) == y).float().mean():.1%}")
    print(f"named: {sorted(guard.named)}")
dist.barrier()
dist.destroy_process_group()
