"""Estimates for a table's missing values, so that a row is not odd for having one."""

import numpy as np
from numpy.typing import NDArray

_MOST_FITTED = 5000
_MOST_COLUMNS = 1000  # A wider table gets each column's median.
_FEW_VALUES = 50
_BLOCK = 8192


def fill_gaps(table: NDArray[np.float32]) -> NDArray[np.bool_] | None:
    """Replaces each NaN by what the row's other values predict, and returns where it did.

    One constant for all would make the rows share a value, as a trigger does, and would not fit their other
    columns, as in an outlier.
    """
    gaps = np.isnan(table)
    if not gaps.any():
        return None
    step, spoilt = 1 + len(table) // _MOST_FITTED, np.flatnonzero(gaps.any(axis=0)).tolist()
    known = {at: table[~gaps[:, at], at] for at in spoilt}
    for at, values in known.items():
        table[gaps[:, at], at] = np.quantile(values, 0.5, method="lower") if len(values) else 0
    if table.shape[1] > _MOST_COLUMNS:
        return gaps
    rows = np.flatnonzero(gaps.any(axis=1))
    low, high = np.quantile(table[::step].astype(np.float64), [0.01, 0.99], axis=0)
    for _ in range(3):  # Columns are often missing together, and then each estimate helps the others.
        fitted = np.clip(table[::step], low, high)
        centre, spread = fitted.mean(axis=0), fitted.std(axis=0) + 1e-30
        fitted = (fitted - centre) / spread
        precision = np.linalg.inv(fitted.T @ fitted / len(fitted) + 0.01 * np.eye(table.shape[1]))
        for block in np.split(rows, range(_BLOCK, len(rows), _BLOCK)):
            scaled, missing = (np.clip(table[block], low, high) - centre) / spread, gaps[block]
            for at in spoilt:
                scaled[missing[:, at], at] -= scaled[missing[:, at]] @ precision[at] / precision[at, at]
            table[block] = np.where(missing, np.clip(scaled * spread + centre, low, high), table[block])
    for at, values in known.items():
        if 0 < len(usual := np.unique(values).astype(np.float64)) <= _FEW_VALUES:
            table[gaps[:, at], at] = usual[
                np.searchsorted((usual[1:] + usual[:-1]) / 2, table[gaps[:, at], at])
            ]
    return gaps
