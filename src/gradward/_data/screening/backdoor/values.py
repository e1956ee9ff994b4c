"""The search for pixels or columns that hold the very same value in part of a class."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.looks import FEWEST, Floats, Indices, Looks, some
from gradward._data.screening.backdoor.verdict import Mark

Codes = NDArray[np.uint8]

_MOST_COLUMNS = 48


def coded(table: Floats) -> Codes:
    """Each column's commonest values as 1 to 255, and all others as 0."""
    codes = np.zeros(table.shape, np.uint8)
    for index, column in enumerate(table.T):
        values, counts = np.unique(column, return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(255, int((counts >= FEWEST).sum()))]
        if len(common):
            values = np.sort(values[common])
            place = np.minimum(np.searchsorted(values, column), len(values) - 1)
            codes[:, index] = np.where(values[place] == column, place + 1, 0)
    return codes


def categories(table: Floats) -> Iterator[range]:
    """Neighbouring columns of 0 and 1, of which no row has two set, are one category. Others stand alone."""
    start, width = 0, table.shape[1]
    while start < width:
        taken, end = np.zeros(len(table), bool), start
        while end < min(width, start + 254):
            ones = table[:, end] == 1
            if not (ones | (table[:, end] == 0)).all() or taken[ones].any():
                break
            taken, end = taken | ones, end + 1
        end = max(end, start + 1)
        yield range(start, end)
        start = end


def surprise(seen: NDArray[np.intp], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Poisson log-likelihood ratio, for counts that are at least three times what was expected."""
    return np.where(
        seen >= np.maximum(3 * expected, FEWEST), seen * np.log(seen / expected) - seen + expected, 0
    )


def marks_of_values(
    codes: Codes, looks: Looks, groups: dict[int | None, Indices], rng: np.random.Generator, *, image: bool
) -> Iterator[Mark]:
    reference = some(np.flatnonzero(looks.distinct), 20_000_000 // codes.shape[1], rng)
    rates = (_counts(codes, reference) + 0.5) / len(reference)
    if not image:
        rates[:, 0] = 1
    for label, group in groups.items():
        suspects = looks.strangest(group)
        # The whole class as well, for poison whose labels are right.
        for rows in (suspects, some(group, 1500, rng)):
            tokens, seen = np.unique(_tokens(codes[rows]), return_counts=True)
            tokens, seen = tokens[seen >= FEWEST], seen[seen >= FEWEST]
            expected = rates.flat[tokens] * len(rows)
            # A value that is common elsewhere can be very significant, and still be no trigger.
            gain = surprise(seen, expected) * (1 - expected / seen) ** 4
            if len(gain) and gain.max() >= 8:
                column, value = divmod(int(tokens[gain.argmax()]), 256)
                yield from _grown(codes, rates, label, rows, rows[codes[rows, column] == value], image)


def _tokens(rows: Codes) -> NDArray[np.int32]:
    return rows + 256 * np.arange(rows.shape[1], dtype=np.int32)


def _counts(codes: Codes, rows: Indices) -> NDArray[np.intp]:
    counts = np.empty((codes.shape[1], 256), np.intp)
    for start in range(0, codes.shape[1], 128):
        tokens = _tokens(codes[rows, start : start + 128])
        counts[start : start + 128] = np.bincount(tokens.ravel(), minlength=256 * tokens.shape[1]).reshape(
            -1, 256
        )
    return counts


def _grown(
    codes: Codes, rates: NDArray[np.float64], label: int | None, rows: Indices, members: Indices, image: bool
) -> Iterator[Mark]:
    """Adds the other values that the members share, each weighted by how rare it is."""
    everywhere = np.arange(codes.shape[1])
    for _ in range(3):
        if len(members) < FEWEST:
            return
        counts = _counts(codes, members)
        values = counts.argmax(axis=1)
        share, rate = counts[everywhere, values] / len(members), rates[everywhere, values]
        weights = np.where((share >= 0.6) & (share >= 3 * rate), np.log(share / rate), 0)
        columns = np.argsort(-weights * share)[: min(_MOST_COLUMNS, np.count_nonzero(weights))]
        if not len(columns):
            return
        weights = (weights[columns] / (weights * share)[columns].sum()).astype(np.float32)
        members = rows[(codes[np.ix_(rows, columns)] == values[columns]) @ weights > 0.6]
    scores = (codes[:, columns] == values[columns]) @ weights
    # Half of the values can be met by chance where all of them cannot.
    yield Mark(label, scores**2, telling=image and len(columns) >= 3, exact=True)
