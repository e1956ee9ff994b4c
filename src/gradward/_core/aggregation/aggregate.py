"""`gradward.aggregate`, and the reading of the caller's tensors and arrays without a copy."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from gradward._base.errors import ConfigError, QuorumError
from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rule import (
    MAX_WORKERS,
    Rule,
    finite_rows,
    is_coordinate_wise,
    resolve_rule,
    run_rule,
)

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_TYPE_NAMES = ("float32", "float64", "bfloat16", "float16")
_TYPE_ADVICE = "Use float32, float64, bfloat16 or float16."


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
    chosen = resolve_rule(rule, f, options, keywords=("rule", "f", "reference"))
    given = read_rows(rows)
    n = len(given.matrix)
    if n > MAX_WORKERS:
        raise ConfigError(f"aggregate() handles 1 to {MAX_WORKERS} workers, not {n}. A Guard takes more.")
    tolerance = chosen.check(n)
    trusted = checked_reference(chosen, reference, given.matrix)
    matrix = Rows.of([given.matrix]).select(given.order)
    if is_coordinate_wise(chosen):
        # A value that is not finite spoils its column of the result, so the result screens the input.
        result = run_rule(chosen, matrix, RuleContext(tolerance, np.arange(n)))
        if np.isfinite(Rows.of([result[None]]).norms().value).all():
            return given.to_input_type(result)
        del result
    finite = finite_rows(chosen, matrix)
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
    context = RuleContext(left, kept, reference=trusted)
    return given.to_input_type(run_rule(chosen, matrix.select(kept), context))


def checked_reference(rule: Rule, reference: Any, like: torch.Tensor) -> torch.Tensor | None:
    """The trusted gradient on the device of `like`, if the rule takes one."""
    if reference is None and rule.needs_reference:
        raise ConfigError("Rule fltrust needs a gradient computed on trusted data: pass it as reference=.")
    if reference is not None and not rule.needs_reference:
        raise ConfigError(f"Rule {rule.name} would ignore reference=. Only fltrust uses one.")
    return None if reference is None else _read_reference(reference, like)


@dataclass(frozen=True)
class InputRows:
    """The caller's gradients as a torch matrix, with the conversion of a result back to the caller's type."""

    matrix: torch.Tensor
    order: Any  # Where each of the caller's rows is in `matrix`.
    to_input_type: Callable[[torch.Tensor], Any]


def read_rows(rows: Any) -> InputRows:
    """Checks a tensor, an array or a list of either, and views it as an (n, d) matrix."""
    if isinstance(rows, list | tuple):
        rows = _stacked(rows)
    if not isinstance(rows, torch.Tensor | np.ndarray):
        raise ConfigError(
            f"Rows are a torch tensor or a NumPy array of shape (n, d), not {type(rows).__name__}."
        )
    if rows.ndim != 2 or not len(rows):
        advice = "Use rows.reshape(len(rows), -1)." if rows.ndim and len(rows) else "Give at least one row."
        raise ConfigError(
            f"Rows must have shape (n, d), one for each worker, not {tuple(rows.shape)}. {advice}"
        )
    order = np.arange(len(rows))
    if isinstance(rows, torch.Tensor):
        device = rows.device
        return InputRows(_from_tensor(rows), order, lambda vector: vector.to(device))
    if rows.strides[0] < 0:
        rows, order = rows[::-1], order[::-1].copy()
    dtype = rows.dtype
    return InputRows(_from_array(rows), order, lambda vector: _to_array(vector, dtype))


def _read_reference(reference: Any, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(reference, torch.Tensor | np.ndarray) or tuple(reference.shape) != like.shape[1:]:
        raise ConfigError(f"reference must be a tensor or array of shape ({like.shape[1]},), like one row.")
    if getattr(reference.dtype, "name", reference.dtype) not in (*_TYPE_NAMES, *DTYPES):
        raise ConfigError(f"A reference of type {reference.dtype} cannot be used. {_TYPE_ADVICE}")
    vector = read_rows(reference[None]).matrix[0].to(like.device)
    if not vector.isfinite().all():
        raise ConfigError("reference has values that are not finite. Check the trusted data and the model.")
    return vector


def _stacked(rows: list[Any] | tuple[Any, ...]) -> Any:
    kinds = {
        (type(row) is np.ndarray, *(getattr(row, key, None) for key in ("shape", "dtype", "device")))
        for row in rows
    }
    if len(kinds) != 1 or not isinstance(rows[0], torch.Tensor | np.ndarray):
        raise ConfigError(
            "A list of rows must hold tensors, or arrays, of one shape, type and device. "
            "Or pass one tensor or array of shape (n, d)."
        )
    return torch.stack(list(rows)) if isinstance(rows[0], torch.Tensor) else np.stack(rows)


def _from_tensor(rows: torch.Tensor) -> torch.Tensor:
    if rows.dtype not in DTYPES:
        raise ConfigError(f"Rows of type {rows.dtype} cannot be aggregated. {_TYPE_ADVICE}")
    plain = type(rows).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if rows.layout != torch.strided or rows.is_meta or not plain:
        raise ConfigError("Rows must be an ordinary dense tensor. Use to_dense() or full_tensor() first.")
    # Apple's GPUs have no float64, which the sums need.
    return rows.detach().cpu() if rows.device.type == "mps" else rows.detach()


def _from_array(rows: Any) -> torch.Tensor:
    if isinstance(rows, np.ma.MaskedArray):
        raise ConfigError(
            "The mask of a masked array would be ignored. Use rows.filled(np.nan) to drop rows."
        )
    if rows.dtype.name not in _TYPE_NAMES:
        raise ConfigError(f"Rows of type {rows.dtype} cannot be aggregated. {_TYPE_ADVICE}")
    rows = np.asarray(rows)
    viewable = all(stride >= 0 and stride % rows.itemsize == 0 for stride in rows.strides)
    if not (viewable and rows.dtype.isnative and rows.flags.aligned):
        rows = np.array(rows, dtype=rows.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # It is only read.
        if rows.dtype.name == "bfloat16":
            return torch.from_numpy(rows.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(rows)


def _to_array(vector: torch.Tensor, dtype: Any) -> Any:
    if vector.dtype == torch.bfloat16:
        return vector.view(torch.int16).numpy().view(dtype)
    return vector.numpy().astype(dtype, copy=False)
