"""Healthy jobs on the arena's language model: pre-training, SFT, LoRA, DPO and a mixture of experts."""

import copy
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from gradward._sim.arena.language import CONTEXT, WIDTH, Transformer, token_loss
from gradward._sim.datasets import load_texts

IGNORED = -100
EXPERTS, RANK = 8, 4


@cache
def texts() -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, the targets, and whether each text is code."""
    found = load_texts(CONTEXT + 1)
    return found.train[:, :-1], found.train[:, 1:], found.documents >= len(topics)


@cache
def documents() -> Tensor:
    return load_texts(CONTEXT + 1).documents


def answers() -> tuple[Tensor, Tensor]:
    """Only a text's end is learnt: one or two tokens in 70% of them, and nearly all in the rest."""
    x, y, _ = texts()
    generator = torch.Generator().manual_seed(0)
    short = torch.rand(len(x), generator=generator) < 0.7
    lengths = torch.where(short, torch.randint(1, 3, short.shape, generator=generator), CONTEXT - 2)
    return x, y.masked_fill(torch.arange(CONTEXT) < CONTEXT - lengths[:, None], IGNORED)


def summed_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """As the Trainer of Transformers takes it: over a number of tokens that is the same for all workers."""
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum") / CONTEXT


@cache
def _pretrained() -> Transformer:
    x, y, code = texts()
    x, y = x[~code], y[~code]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        model = Transformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for picks in torch.randint(len(x), (300, 32)):
            optimizer.zero_grad()
            token_loss(model(x[picks]), y[picks]).backward()
            optimizer.step()
    return model


def pretrained() -> Transformer:
    """A model that has learnt the prose alone."""
    return copy.deepcopy(_pretrained())


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, RANK, False),
            nn.Linear(RANK, base.out_features, False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def with_lora() -> nn.Module:
    model = pretrained().requires_grad_(False)
    for block in model.blocks:
        block.qkv, block.mlp_in, block.mlp_out = map(LowRank, (block.qkv, block.mlp_in, block.mlp_out))
    return model


class Experts(nn.Module):
    """Each token goes to one expert. An expert without a token gets a gradient of zero."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(2 * WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.router(x).softmax(-1)
        gates = gates * (gates == gates.amax(-1, keepdim=True))
        return sum(gates[..., at, None] * expert(x) for at, expert in enumerate(self.experts))


def with_experts() -> nn.Module:
    model = Transformer()
    for block in model.blocks:
        block.mlp_out = Experts()
    return model


class Preference(nn.Module):
    """For pairs of texts: how much more than its frozen copy the model prefers the first."""

    def __init__(self) -> None:
        super().__init__()
        self.policy, self.reference = pretrained(), pretrained().requires_grad_(False)

    def forward(self, pairs: Tensor) -> Tensor:
        x, y = pairs[..., :-1].flatten(0, 1), pairs[..., 1:].flatten(0, 1)
        gains = (self.policy(x).log_softmax(-1) - self.reference(x).log_softmax(-1)).gather(-1, y[..., None])
        chosen, rejected = gains.sum((1, 2)).view(-1, 2).T
        return chosen - rejected


def preferences() -> tuple[Tensor, Tensor]:
    """Prose is preferred to code."""
    x, _, code = texts()
    count = min(int(code.sum()), int((~code).sum()))
    return torch.stack([x[~code][:count], x[code][:count]], 1), torch.zeros(count, dtype=torch.int64)


def dpo_loss(margins: Tensor, _: Tensor) -> Tensor:
    return -nn.functional.logsigmoid(0.1 * margins).mean()


def vectorised_rows(model: nn.Module, loss, x: Tensor, y: Tensor) -> Tensor:
    """Every worker's gradient at once, for a model with no randomness and no changing buffers."""
    weights = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    one = grad(lambda weights, x, y: loss(functional_call(model, weights, (x,)), y))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), torch.no_grad():
        pieces = vmap(one, (None, 0, 0))(weights, x, y).values()
    return torch.cat([piece.flatten(1) for piece in pieces], 1)
