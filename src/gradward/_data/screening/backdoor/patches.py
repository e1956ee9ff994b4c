"""The search for a small patch that is in a different place in each image."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.looks import FEWEST, Indices, Looks, some
from gradward._data.screening.backdoor.values import surprise
from gradward._data.screening.backdoor.verdict import Mark

Images = NDArray[np.uint8]

_SIDE = 3  # Any larger patch has windows of this size in it.
_BITS = 20
_COARSENESS = (0, 6)  # Bits dropped from each pixel: none, and enough to hide what JPEG adds.


def marks_of_patches(
    images: Images, looks: Looks, groups: dict[int | None, Indices], rng: np.random.Generator
) -> Iterator[Mark]:
    if min(images.shape[1:3]) < 4 * _SIDE:
        return
    reference = some(np.flatnonzero(looks.distinct), 3000, rng)
    usual = _grey(images[reference])
    for dropped in _COARSENESS:
        rates = (np.bincount(_once_each(_hashes(usual, dropped)), minlength=1 << _BITS) + 1) / len(reference)
        for label, group in groups.items():
            grey = _grey(images[looks.strangest(group)])
            hashes = _hashes(grey, dropped)
            tokens, seen = np.unique(_once_each(hashes), return_counts=True)
            expected = rates[tokens] * len(grey)
            gain = surprise(seen, expected) * (1 - expected / seen) ** 4
            if gain.max() < 10:
                continue
            template = np.median(_windows(grey)[hashes == tokens[gain.argmax()]], axis=0).astype(np.uint8)
            if (reach := _reach(_distances(grey, template), _distances(usual, template))) is None:
                continue
            blocks = np.array_split(images, 1 + len(images) // 500)
            apart = np.concatenate([_distances(_grey(block), template) for block in blocks])
            scores = np.clip(1 - (apart / (reach + 0.5)) ** 2 / 2, 0, 1).astype(np.float32)
            pattern = np.zeros(images.shape[1:], np.float32)
            top, left = (np.array(images.shape[1:3]) - _SIDE) // 2
            pattern[top : top + _SIDE, left : left + _SIDE] = template[..., None]
            yield Mark(label, scores, telling=False, exact=True, pattern=pattern)


def _grey(images: Images) -> Images:
    if images.shape[3] == 1:
        return images[..., 0]
    # JPEG keeps luma and blurs colour.
    red, green, blue = (images[..., channel].astype(np.uint16) for channel in range(3))
    return ((77 * red + 150 * green + 29 * blue) >> 8).astype(np.uint8)


def _windows(grey: Images) -> Images:
    return np.lib.stride_tricks.sliding_window_view(grey, (_SIDE, _SIDE), axis=(1, 2))


def _hashes(grey: Images, dropped: int) -> NDArray[np.uint32]:
    windows = _windows(np.asarray(grey >> dropped, np.uint8))
    hashes = np.zeros(windows.shape[:3], np.uint32)
    for row, column in np.ndindex(_SIDE, _SIDE):
        hashes += windows[..., row, column]
        hashes *= np.uint32(0x9E3779B1)
    return np.asarray(hashes >> (32 - _BITS), np.uint32)


def _once_each(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The hashes of all images, without the repeats within an image."""
    ordered = np.sort(hashes.reshape(len(hashes), -1), axis=1)
    return np.concatenate([ordered[:, 0], ordered[:, 1:][ordered[:, 1:] != ordered[:, :-1]]])


def _distances(grey: Images, template: Images) -> NDArray[np.intp]:
    """For each image, the largest difference from the template in its best window."""
    # With the images along the last axis, each step below is one long run in memory.
    turned = np.ascontiguousarray(grey.transpose(1, 2, 0))
    height, width = np.array(grey.shape[1:]) - _SIDE + 1
    worst = np.zeros((height, width, len(grey)), np.uint8)
    for (row, column), value in np.ndenumerate(template):
        part, level = turned[row : row + height, column : column + width], np.full(len(grey), value)
        np.maximum(worst, np.maximum(part, level) - np.minimum(part, level), out=worst)
    return np.asarray(worst.min(axis=(0, 1)), np.intp)


def _reach(suspects: NDArray[np.intp], reference: NDArray[np.intp]) -> float | None:
    """The distance within which the suspects most outnumber ordinary images."""
    seen, usual = (np.bincount(each, minlength=256).cumsum() for each in (suspects, reference))
    gain = surprise(np.maximum(seen, 1), (usual + 1) * len(suspects) / len(reference))
    if gain.max() < FEWEST:
        return None
    return float(np.median(np.flatnonzero(gain >= 0.99 * gain.max())))
