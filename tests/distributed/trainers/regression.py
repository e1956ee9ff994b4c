"""What the trainers' tests learn, and how a rank goes bad."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

STEPS = 40


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 4))


def samples(count=4096):
    generator = torch.Generator().manual_seed(1)
    truth, x = torch.randn(16, 4, generator=generator) / 4, torch.randn(count, 16, generator=generator)
    return TensorDataset(x, x @ truth)


def spoiled(loss, bad):
    """The same value, with -100 times the gradient if `bad`."""
    return 101 * loss.detach() - 100 * loss if bad else loss


@torch.no_grad()
def has_learnt(net):
    x, y = samples().tensors
    return bool(nn.functional.mse_loss(net(x), y) < 0.5 * nn.functional.mse_loss(network()(x), y))


def weights(net):
    return torch.cat([parameter.detach().flatten() for parameter in net.parameters()]).tolist()


def counts(guard):
    summary = guard.summary()
    return summary["protected_steps"], summary["optimizer_steps"]
