"""Descriptions of a block of images as rows of numbers. None needs a trained model."""

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.quality.spaces import Floats

Images = NDArray[np.uint8]

_DIRECTIONS = 8


def _averaging(size: int, cells: int) -> Floats:
    """The (cells, size) matrix that shrinks one side, with overlapping triangular windows."""
    cells = min(cells, size)
    centres = (np.arange(cells) + 0.5) * size / cells - 0.5
    weights = np.maximum(1 - np.abs(np.arange(size) - centres[:, None]) * cells / size, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def shrunk(planes: Floats, side: int) -> Floats:
    """The last two axes, averaged down to at most `side` each."""
    height, width = planes.shape[-2:]
    if max(height, width) <= side:
        return planes
    across = planes.reshape(-1, width) @ _averaging(width, side).T
    return _averaging(height, side) @ across.reshape(*planes.shape[:-1], -1)


def planes_of(images: Images) -> Floats:
    """(n, channels, height, width), from 0 to 1."""
    return np.moveaxis(images, 3, 1).astype(np.float32, order="C") / np.float32(255)


def thumbnail(images: Images) -> Floats:
    return shrunk(planes_of(images), 14).reshape(len(images), -1)


def outline(images: Images) -> Floats:
    """A thumbnail of unit length, which noise, brightness and contrast hardly move.

    Each channel is centred apart, or all plain pictures of one hue, such as tiles of sea, would coincide.
    """
    planes = shrunk(planes_of(images), 12)
    small = (planes - planes.mean(axis=(2, 3), keepdims=True)).reshape(len(images), -1)
    return np.asarray(small / np.maximum(np.linalg.norm(small, axis=1, keepdims=True), 1e-3))


def appearance(images: Images) -> Floats:
    """A thumbnail, and how strong the edges of each direction are in each part of the image."""
    planes = shrunk(planes_of(images), 32)
    if min(planes.shape[2:]) < 12:
        return planes.reshape(len(images), -1)
    planes = np.sqrt(planes)
    down, across = np.gradient(planes.mean(axis=1), axis=(1, 2))
    strength = np.sqrt(down**2 + across**2)
    parts = [0.6 * shrunk(planes, 14) / planes.shape[1] ** 0.5]
    for angle in np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS:
        along = float(np.cos(angle)) * across + float(np.sin(angle)) * down
        parts.append(2 * np.sqrt(shrunk(np.maximum(along - 0.7 * strength, 0), 7) / 0.3))
    return np.concatenate([part.reshape(len(images), -1) for part in parts], axis=1)


# Each measure, and a difference in it that is too small to matter.
MEASURES = {
    "brightness": 0.02,
    "contrast": 0.2,
    "grain": 0.015,
    "sharpness": 0.05,
    "the border's brightness": 0.045,
    "colourfulness": 0.01,
    "likeness to noise": 0.15,
}


def measures(images: Images) -> Floats:
    """The `MEASURES` of each image. Those that vary by factors are logarithms."""
    planes = planes_of(images)
    grey = planes.mean(axis=1)
    contrast = grey.std(axis=(1, 2)) + 0.002
    steps = [np.diff(grey, axis=axis) for axis in (1, 2) if grey.shape[axis] > 1] or [0 * grey]
    energies = np.array([(each**2).mean(axis=(1, 2)) for each in steps])
    # Of each pixel with the next, along the smoother axis: stripes are not noise.
    correlation = 1 - energies.min(axis=0) / (2 * contrast**2)
    border = np.concatenate([grey[:, 0], grey[:, -1], grey[:, :, 0], grey[:, :, -1]], axis=1)
    columns = [
        grey.mean(axis=(1, 2)),
        np.log(contrast),
        np.mean([np.abs(each).mean(axis=(1, 2)) for each in steps], axis=0),
        np.log((np.sqrt(energies.mean(axis=0)) + 0.001) / contrast),
        border.mean(axis=1),
        np.abs(planes - grey[:, None]).mean(axis=(1, 2, 3)),
        -np.log(np.maximum(correlation, 0.05)),
    ]
    return np.stack(columns, axis=1)
