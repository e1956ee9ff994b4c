"""Rules that treat each column by itself, in one pass."""

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Window
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.turn import Turn


def middle(n: int, nearest: int | None = None) -> Window:
    return Window((n - 1) // 2, n // 2 + 1, nearest)


def mean(rows: Rows, turn: Turn) -> torch.Tensor:
    """The plain mean. No defence: one row moves it anywhere."""
    return rows.average(np.ones(rows.n) if turn.weights is None else turn.weights)


def median(rows: Rows, turn: Turn) -> torch.Tensor:
    """The middle value of each column, or the mean of the middle two. Needs n > 2f.

    Rows that all lean one way within the honest spread (`alie`) bias it.
    """
    return rows.window(middle(rows.n))


def trimmed_mean(rows: Rows, turn: Turn) -> torch.Tensor:
    """The mean of each column without its f highest and f lowest values. Needs n > 2f.

    Rows at or past the honest extreme (`fang`) push honest values out at the other end.
    """
    return rows.window(Window(turn.f, rows.n - turn.f)) if turn.f else mean(rows, turn)


def meamed(rows: Rows, turn: Turn) -> torch.Tensor:
    """The mean of the n - f values nearest each column's median. Needs n > 2f; `alie` biases it."""
    return rows.window(middle(rows.n, nearest=rows.n - turn.f))


def phocas(rows: Rows, turn: Turn) -> torch.Tensor:
    """The mean of the n - f values nearest each column's trimmed mean. Needs n > 2f; `alie` biases it."""
    return rows.window(Window(turn.f, rows.n - turn.f, nearest=rows.n - turn.f))
