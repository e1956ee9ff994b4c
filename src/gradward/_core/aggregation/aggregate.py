"""One rule, applied once, to rows that are all in this process."""

import warnings
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from gradward._base.errors import ConfigError, QuorumError
from gradward._base.text import listed
from gradward._core.aggregation.intake import take_reference, take_rows
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import Rule, resolve
from gradward._core.aggregation.turn import Turn


@overload
def aggregate(
    rows: torch.Tensor | Sequence[torch.Tensor], rule: Rule | str = ..., f: int | None = ..., **options: Any
) -> torch.Tensor: ...
@overload
def aggregate(
    rows: NDArray[Any] | Sequence[NDArray[Any]], rule: Rule | str = ..., f: int | None = ..., **options: Any
) -> NDArray[Any]: ...
def aggregate(
    rows: Any, rule: Rule | str = "auto", f: int | None = None, *, reference: Any = None, **options: Any
) -> Any:
    """Turn an (n, d) tensor or array into a (d,) one of the same type, dtype and device.

    Rows with a value that is not finite are dropped. That lowers `f` only if too few rows are left for it,
    with a warning. More than `f` such rows raise `QuorumError`. The input is never changed, and the result
    carries no autograd history.
    `reference` is the trusted gradient for `fltrust`; other keywords are options of the rule.
    """
    chosen = resolve(rule, f, options, keywords=("rule", "f", "reference"))
    intake = take_rows(rows)
    n = len(intake.matrix)
    tolerance = chosen.check(n)
    trusted = checked_reference(chosen, reference, intake.matrix)
    matrix = Rows.of([intake.matrix]).select(intake.order)
    if chosen._single_pass:
        # A value that is not finite spoils its column of the result, so the result screens the input.
        result = chosen._apply(matrix, Turn(tolerance, np.arange(n)))
        if np.isfinite(Rows.of([result[None]]).norms().value).all():
            return intake.give_back(result)
        del result
    finite = chosen._finite(matrix)
    kept, dropped = np.flatnonzero(finite), np.flatnonzero(~finite)
    if len(dropped) > tolerance:
        raise QuorumError(
            f"{len(dropped)} of {n} rows are not finite (rows {listed(dropped)}), and rule {chosen.name} "
            f"withstands {tolerance} here. Remove those rows, or raise f if it was set lower than need be."
        )
    # A healthy worker may have sent such a row, so all the bad ones may be among the rest.
    left = next((f for f in range(tolerance, 0, -1) if chosen.needs(f) <= len(kept)), 0)
    if left < tolerance and chosen.f is not None:
        warnings.warn(
            f"Rows {listed(dropped)} are not finite. Among the other {len(kept)}, rule {chosen.name} "
            f"withstands {left} bad ones, not f={tolerance}. That takes {chosen.needs(tolerance)} rows.",
            RuntimeWarning,
            stacklevel=2,
        )
    turn = Turn(left, kept, reference=trusted)
    return intake.give_back(chosen._apply(matrix.select(kept), turn))


def checked_reference(rule: Rule, reference: Any, like: torch.Tensor) -> torch.Tensor | None:
    if reference is None and rule.needs_reference:
        raise ConfigError("Rule fltrust needs a gradient computed on trusted data: pass it as reference=.")
    if reference is not None and not rule.needs_reference:
        raise ConfigError(f"Rule {rule.name} would ignore reference=. Only fltrust uses one.")
    return None if reference is None else take_reference(reference, like)
