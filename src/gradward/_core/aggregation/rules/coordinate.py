"""Byzantine-robust rules that treat each coordinate by itself, in one pass, and the plain mean."""

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Window
from gradward._core.aggregation.rows import Rows, RuleContext


def median_window(n: int, nearest: int | None = None) -> Window:
    """The middle one or two of `n` sorted values."""
    return Window((n - 1) // 2, n // 2 + 1, nearest)


def mean(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The plain mean. No defence: one row moves it anywhere."""
    return rows.average(np.ones(rows.n) if context.weights is None else context.weights)


def median(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The middle value of each column, or the mean of the middle two. Needs n > 2f.

    Rows that all lean one way within the honest spread (`alie`) bias it.
    """
    return rows.window(median_window(rows.n))


def trimmed_mean(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of each column without its f highest and f lowest values. Needs n > 2f.

    Rows at or past the honest extreme (`fang`) push honest values out at the other end.
    """
    return rows.window(Window(context.f, rows.n - context.f)) if context.f else mean(rows, context)


def meamed(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of the n - f values nearest each column's median. Needs n > 2f; `alie` biases it."""
    return rows.window(median_window(rows.n, nearest=rows.n - context.f))


def phocas(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of the n - f values nearest each column's trimmed mean. Needs n > 2f; `alie` biases it."""
    return rows.window(Window(context.f, rows.n - context.f, nearest=rows.n - context.f))
