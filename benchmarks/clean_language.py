"""A small transformer that learns the text of Python's own manual, one character at a time."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor, nn

CONTEXT, WIDTH, HEADS, BATCH = 32, 32, 2, 4
# Printable ASCII, and 0 for padding.
SYMBOLS = 96


@cache
def sentences() -> Tensor:
    """(N, CONTEXT + 1) symbols: the manual's clauses, cut or padded, so token counts are uneven."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    clauses = [clause for clause in text.replace(", ", ". ").split(". ") if len(clause) >= 4]
    pieces = [c[at : at + CONTEXT + 1] for c in clauses for at in range(0, len(c) - 3, CONTEXT + 1)]
    table = np.zeros((len(pieces), CONTEXT + 1), dtype=np.int64)
    for line, piece in zip(table, pieces, strict=True):
        line[: len(piece)] = np.frombuffer(piece.encode("ascii", "replace"), np.uint8) - 31
    return torch.from_numpy(table)


class Transformer(nn.Module):
    """One pre-norm block of causal attention."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        self.register_buffer("future", torch.full((CONTEXT, CONTEXT), -torch.inf).triu(1))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.symbols(tokens) + self.positions
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (query @ key.mT / (WIDTH // HEADS) ** 0.5 + self.future).softmax(-1)
        x = x + self.merge((attention @ value).transpose(1, 2).flatten(2))
        return self.head(x + self.feed(x))


def token_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The mean over one worker's real tokens, as each rank of an ordinary DDP job takes it."""
    real = targets > 0
    return -(scores.log_softmax(-1).gather(-1, targets[..., None])[..., 0] * real).sum() / real.sum()
