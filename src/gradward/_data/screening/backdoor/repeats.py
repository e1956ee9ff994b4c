"""Searches part of a class for exact repeats: the same pixel or column values, or a small patch."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gradward._data.screening.backdoor.embedding import MIN_GROUP, Embedding, Groups
from gradward._data.screening.backdoor.evidence import Candidate
from gradward._data.screening.linalg import Floats, Images, Indices, subsample

Codes = NDArray[np.uint8]

_MAX_COLUMNS = 48


_WINDOW = 3  # Any larger patch has windows of this size in it.
_HASH_BITS = 20
_COARSENESS = (0, 6)  # Bits dropped from each pixel: none, and enough to hide what JPEG adds.


def encode_values(table: Floats) -> Codes:
    """Each column's commonest values as 1 to 255, and all others as 0."""
    codes = np.zeros(table.shape, np.uint8)
    for index, column in enumerate(table.T):
        values, counts = np.unique(column, return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(255, int((counts >= MIN_GROUP).sum()))]
        if len(common):
            values = np.sort(values[common])
            place = np.minimum(np.searchsorted(values, column), len(values) - 1)
            codes[:, index] = np.where(values[place] == column, place + 1, 0)
    return codes


def one_hot_groups(table: Floats) -> Iterator[range]:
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


def _poisson_surprise(seen: NDArray[np.intp], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Poisson log-likelihood ratio, for counts that are at least three times what was expected."""
    excessive = seen >= np.maximum(3 * expected, MIN_GROUP)
    return np.where(excessive, seen * np.log(seen / expected) - seen + expected, 0)


def _trigger_score(seen: NDArray[np.intp], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """Discounts a value that is common elsewhere, which can be very significant and still be no trigger."""
    return _poisson_surprise(seen, expected) * (1 - expected / seen) ** 4


def search_values(
    codes: Codes, embedding: Embedding, groups: Groups, rng: Generator, *, image: bool
) -> Iterator[Candidate]:
    """Proposes pixel or column values that recur in one group far more than elsewhere."""
    reference = subsample(embedding.pool, 20_000_000 // codes.shape[1], rng)
    rates = (_counts(codes, reference) + 0.5) / len(reference)
    if not image:
        rates[:, 0] = 1
    for label, group in groups.items():
        suspects = embedding.most_suspicious(group)
        # The whole class as well, for poison whose labels are right.
        for rows in (suspects, subsample(group, 1500, rng)):
            tokens, seen = np.unique(_tokens(codes[rows]), return_counts=True)
            tokens, seen = tokens[seen >= MIN_GROUP], seen[seen >= MIN_GROUP]
            gain = _trigger_score(seen, rates.flat[tokens] * len(rows))
            if len(gain) and gain.max() >= 8:
                column, value = divmod(int(tokens[gain.argmax()]), 256)
                members = rows[codes[rows, column] == value]
                yield from _grow_candidate(codes, rates, label, rows, members, image)


def _tokens(rows: Codes) -> NDArray[np.int32]:
    return rows + 256 * np.arange(rows.shape[1], dtype=np.int32)


def _counts(codes: Codes, rows: Indices) -> NDArray[np.intp]:
    counts = np.empty((codes.shape[1], 256), np.intp)
    for start in range(0, codes.shape[1], 128):
        tokens = _tokens(codes[rows, start : start + 128])
        block = np.bincount(tokens.ravel(), minlength=256 * tokens.shape[1])
        counts[start : start + 128] = block.reshape(-1, 256)
    return counts


def _grow_candidate(
    codes: Codes, rates: NDArray[np.float64], label: int | None, rows: Indices, members: Indices, image: bool
) -> Iterator[Candidate]:
    """Adds the other values that the members share, each weighted by how rare it is."""
    everywhere = np.arange(codes.shape[1])
    for _ in range(3):
        if len(members) < MIN_GROUP:
            return
        counts = _counts(codes, members)
        values = counts.argmax(axis=1)
        share, rate = counts[everywhere, values] / len(members), rates[everywhere, values]
        weights = np.where((share >= 0.6) & (share >= 3 * rate), np.log(share / rate), 0)
        columns = np.argsort(-weights * share)[: min(_MAX_COLUMNS, np.count_nonzero(weights))]
        if not len(columns):
            return
        weights = (weights[columns] / (weights * share)[columns].sum()).astype(np.float32)
        members = rows[(codes[np.ix_(rows, columns)] == values[columns]) @ weights > 0.6]
    scores = (codes[:, columns] == values[columns]) @ weights
    # Half of the values can be met by chance where all of them cannot.
    yield Candidate(label, scores**2, conclusive=image and len(columns) >= 3, exact=True)


def search_patches(
    images: Images, embedding: Embedding, groups: Groups, rng: Generator
) -> Iterator[Candidate]:
    """Proposes a small window of pixels that recurs in one group, wherever it lies in the image."""
    if min(images.shape[1:3]) < 4 * _WINDOW:
        return
    reference = subsample(embedding.pool, 3000, rng)
    usual = _grey(images[reference])
    for dropped in _COARSENESS:
        counts = np.bincount(_once_each(_hashes(usual, dropped)), minlength=1 << _HASH_BITS)
        rates = (counts + 1) / len(reference)
        for label, group in groups.items():
            grey = _grey(images[embedding.most_suspicious(group)])
            hashes = _hashes(grey, dropped)
            tokens, seen = np.unique(_once_each(hashes), return_counts=True)
            gain = _trigger_score(seen, rates[tokens] * len(grey))
            if gain.max() < 10:
                continue
            template = np.median(_windows(grey)[hashes == tokens[gain.argmax()]], axis=0).astype(np.uint8)
            if (radius := _match_radius(_distances(grey, template), _distances(usual, template))) is None:
                continue
            blocks = np.array_split(images, 1 + len(images) // 500)
            apart = np.concatenate([_distances(_grey(block), template) for block in blocks])
            scores = np.clip(1 - (apart / (radius + 0.5)) ** 2 / 2, 0, 1).astype(np.float32)
            pattern = np.zeros(images.shape[1:], np.float32)
            top, left = (np.array(images.shape[1:3]) - _WINDOW) // 2
            pattern[top : top + _WINDOW, left : left + _WINDOW] = template[..., None]
            yield Candidate(label, scores, conclusive=False, exact=True, pattern=pattern)


def _grey(images: Images) -> Images:
    if images.shape[3] == 1:
        return images[..., 0]
    # JPEG keeps luma and blurs colour.
    red, green, blue = (images[..., channel].astype(np.uint16) for channel in range(3))
    return ((77 * red + 150 * green + 29 * blue) >> 8).astype(np.uint8)


def _windows(grey: Images) -> Images:
    return np.lib.stride_tricks.sliding_window_view(grey, (_WINDOW, _WINDOW), axis=(1, 2))


def _hashes(grey: Images, dropped: int) -> NDArray[np.uint32]:
    windows = _windows(np.asarray(grey >> dropped, np.uint8))
    hashes = np.zeros(windows.shape[:3], np.uint32)
    for row, column in np.ndindex(_WINDOW, _WINDOW):
        hashes += windows[..., row, column]
        hashes *= np.uint32(0x9E3779B1)
    return np.asarray(hashes >> (32 - _HASH_BITS), np.uint32)


def _once_each(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The hashes of all images, without the repeats within an image."""
    ordered = np.sort(hashes.reshape(len(hashes), -1), axis=1)
    return np.concatenate([ordered[:, 0], ordered[:, 1:][ordered[:, 1:] != ordered[:, :-1]]])


def _distances(grey: Images, template: Images) -> NDArray[np.intp]:
    """For each image, the largest difference from the template in its best window."""
    # With the images along the last axis, each step below is one long run in memory.
    turned = np.ascontiguousarray(grey.transpose(1, 2, 0))
    height, width = np.array(grey.shape[1:]) - _WINDOW + 1
    worst = np.zeros((height, width, len(grey)), np.uint8)
    for (row, column), value in np.ndenumerate(template):
        part, level = turned[row : row + height, column : column + width], np.full(len(grey), value)
        np.maximum(worst, np.maximum(part, level) - np.minimum(part, level), out=worst)
    return np.asarray(worst.min(axis=(0, 1)), np.intp)


def _match_radius(suspects: NDArray[np.intp], reference: NDArray[np.intp]) -> float | None:
    """The distance within which the suspects most outnumber ordinary images."""
    seen, usual = (np.bincount(each, minlength=256).cumsum() for each in (suspects, reference))
    gain = _poisson_surprise(np.maximum(seen, 1), (usual + 1) * len(suspects) / len(reference))
    if gain.max() < MIN_GROUP:
        return None
    return float(np.median(np.flatnonzero(gain >= 0.99 * gain.max())))
