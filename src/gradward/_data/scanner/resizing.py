"""Brings images of any size, mode and value range into one small uint8 array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_SIDE = 64
_MIN_SIDE = 16
_MAX_BYTES = 640 << 20
_FAR_OUT = 8  # Times the width of the usual range.
_RARE_COLOUR = 1000  # Fewer than one in this many do not triple the work.


def _side_for(count: int, pixel_bytes: int) -> int:
    """The longest side at which `count` images fit the memory that is set aside for them."""
    return max(_MIN_SIDE, min(MAX_SIDE, int((_MAX_BYTES / pixel_bytes / max(count, 1)) ** 0.5)))


def downscale(image: Image.Image | NDArray[Any], count: int) -> NDArray[Any]:
    """One of `count` images, as (height, width, 1 or 3). Not cropped, since triggers sit in corners."""
    if not isinstance(image, Image.Image):
        height, width = _fitted(image.shape[0], image.shape[1], _side_for(count, image.shape[2]))
        if (height, width) != image.shape[:2] and image.dtype != np.uint8:  # It is held as float32.
            height, width = _fitted(image.shape[0], image.shape[1], _side_for(count, 4 * image.shape[2]))
        return _resized(image, height, width)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's conversion to bytes would clip these.
        return downscale(np.asarray(image, np.float32)[..., None] / (1 if image.mode == "F" else 257), count)
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    height, width = _fitted(image.height, image.width, _side_for(count, len(image.mode)))
    array = np.asarray(image.resize((width, height), Image.Resampling.BOX)).reshape(height, width, -1)
    return array[..., :1].copy() if (array == array[..., :1]).all() else array


def _fitted(height: int, width: int, side: int) -> tuple[int, int]:
    if height <= MAX_SIDE >= width and height * width <= side * side:
        return height, width
    return min(height, side), min(width, side)


def _resized(array: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    if array.shape[:2] == (height, width):
        return array
    planes = array.transpose(2, 0, 1).astype(np.uint8 if array.dtype == np.uint8 else np.float32, order="C")
    shrunk = [Image.fromarray(plane).resize((width, height), Image.Resampling.BOX) for plane in planes]
    return np.stack([np.asarray(plane) for plane in shrunk], axis=2)


class PixelScale:
    """Maps float and 16-bit images to bytes with one scale, which a few out-of-range images cannot move."""

    def __init__(self, images: Sequence[NDArray[Any]]) -> None:
        self._ranges = {
            at: (float(each.min()), float(each.max()))
            for at, each in enumerate(images)
            if each.dtype != np.uint8
        }
        ranges = np.array([*self._ranges.values()] or [(0, 255)])
        usual = (
            np.quantile(ranges[:, 0], 0.1, method="higher"),
            np.quantile(ranges[:, 1], 0.9, method="lower"),
        )
        self._usual = float(usual[0]), float(usual[1])
        slack = _FAR_OUT * (usual[1] - usual[0]) or np.inf
        in_range = (ranges[:, 0] >= usual[0] - slack) & (ranges[:, 1] <= usual[1] + slack)
        self._outside = [at for at, ok in zip(self._ranges, in_range, strict=False) if not ok]
        ranges = ranges[in_range] if in_range.any() else ranges
        low, high = ranges[:, 0].min(), ranges[:, 1].max()
        for top in 1, 255:
            if low >= 0 and top / 4 < high <= top:
                low, high = 0, top
        self._low, self._factor = float(low), 255 / (float(high - low) or 1)

    def out_of_range(self) -> dict[int, str]:
        usual = f"the other images' run from about {self._usual[0]:.3g} to {self._usual[1]:.3g}"
        outside = ((at, *self._ranges[at]) for at in self._outside)
        return {at: f"Its values run from {low:.3g} to {high:.3g}, and {usual}." for at, low, high in outside}

    def bytes_of(self, image: NDArray[Any]) -> NDArray[np.uint8]:
        if image.dtype == np.uint8:
            return image
        scaled = (image.astype(np.float64) - self._low) * self._factor
        return np.asarray(scaled.round().clip(0, 255), np.uint8)


def stack_images(images: Sequence[NDArray[Any]], scale: PixelScale) -> NDArray[np.uint8]:
    shapes = np.array([each.shape for each in images])
    height, width = (int(side) for side in np.quantile(shapes[:, :2], 0.5, axis=0, method="higher"))
    channels = 3 if _RARE_COLOUR * (shapes[:, 2] == 3).sum() >= len(images) else 1
    height, width = _fitted(height, width, _side_for(len(images), channels))
    stack = np.empty((len(images), height, width, channels), np.uint8)
    for at, image in enumerate(images):
        fitted = _resized(scale.bytes_of(image), height, width)
        stack[at] = fitted if fitted.shape[2] <= channels else fitted.mean(axis=2, keepdims=True).round()
    return stack
