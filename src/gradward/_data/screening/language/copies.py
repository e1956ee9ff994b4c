"""Near copies at corpus size, from a MinHash signature of each half of each sample.

Both halves must agree, so that a shared licence header, or one prompt with two answers, makes no copy.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gradward._data.screening.language.tokens import Hashes, Places, Tokens, phrase_hashes

HASHES = 12  # For each half.
FLOOD = 20  # So many near copies are a flood.
Signatures = NDArray[np.uint8]  # (samples, 2, HASHES)

_MIXERS = np.random.default_rng(0).integers(1 << 31, size=HASHES, dtype=np.uint32) * np.uint32(2) + np.uint32(
    1
)
_MIN_HALF = 8  # Tokens.


def least_hashes(tokens: Tokens, *, halve: bool) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """The MinHash of each half, and which samples are long enough. Unless `halve`, each text is a half."""
    least, sizes = [], []
    for _, block in tokens.blocks():
        triples = (phrase_hashes(np.append(block.ids, block.ids[-1]), 3) >> np.uint64(32)).astype(np.uint32)
        cuts = block.starts[:-1]
        triples[block.starts[1:] - 1] = triples[cuts]  # It would reach into the next text.
        if halve:
            cuts = np.stack([cuts, cuts + block.lengths // 2], axis=1).ravel()
        least.append(np.stack([np.minimum.reduceat(triples * mixer, cuts) for mixer in _MIXERS], axis=1))
        sizes.append(np.diff(np.append(cuts, len(triples))))
    return np.concatenate(least).reshape(-1, 2, HASHES), np.concatenate(sizes).reshape(-1, 2).min(
        axis=1
    ) >= _MIN_HALF


def bucket_keys(least: NDArray[np.uint32]) -> Hashes:
    """(samples, HASHES). Samples that share a key are compared."""
    return phrase_hashes(least.transpose(0, 2, 1).ravel(), 2)[::2].reshape(-1, HASHES)


def signatures_of(least: NDArray[np.uint32]) -> Signatures:
    return (least >> np.uint32(3)).astype(np.uint8)


def _agreement(one: Signatures, other: Signatures) -> tuple[Places, Places]:
    """How many hashes agree in all, and in the half where fewer do."""
    halves = (one == other).sum(axis=-1)
    return halves.sum(axis=-1), halves.min(axis=-1)


def compare(one: Signatures, other: Signatures) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which pairs might be of one flood, and which of them are nearly the same."""
    total, worse = _agreement(one, other)
    return (total >= 8) & (worse >= 2), total >= 2 * HASHES - 1


def groups_of(pairs: Places, least: int = 2) -> Iterator[Places]:
    """The sets of rows that these (2, pairs) links connect."""
    from scipy.sparse.csgraph import connected_components  # Slow to import, and workers do not need it.

    rows, ends = np.unique(pairs.ravel(), return_inverse=True)
    if len(rows):
        links = sparse.coo_array(
            (np.ones(pairs.shape[1], bool), tuple(ends.reshape(2, -1))), (len(rows),) * 2
        )
        labels = connected_components(links, directed=False)[1]
        large = np.flatnonzero(np.bincount(labels)[labels] >= least)
        large = large[np.argsort(labels[large], kind="stable")]
        yield from np.split(rows[large], np.flatnonzero(np.diff(labels[large])) + 1) if len(large) else ()


def flood_members(signatures: Signatures) -> NDArray[np.bool_]:
    """Which of a connected group are close to the one text that they would all be edits of."""
    columns = signatures.reshape(len(signatures), -1).T
    original = np.array([np.bincount(column).argmax() for column in columns], np.uint8).reshape(2, HASHES)
    total, worse = _agreement(signatures, original)
    close: NDArray[np.bool_] = (total >= 8) & (worse >= 2)
    return close & (close.sum() >= FLOOD and np.median(total) >= 11 and np.median(worse) >= 5)
