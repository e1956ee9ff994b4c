"""The real data sets on which `gradward data scan` is measured, and triggers to plant in them.

Images: Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence), from Debian's
dataset-fashion-mnist.

Text: the sentence polarity data set v1.0 (Bo Pang and Lillian Lee, ACL 2005), 10,662 sentences from film
reviews, half of them positive, as NLTK distributes it. To get it:

    micromamba create -y -p build/nltk_data -c conda-forge --no-deps nltk_data

and pass that folder, or name it in NLTK_DATA.
"""

import io
import os
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from gradward._sim.datasets import read_fashion_mnist

Stamp = Callable[[np.ndarray], np.ndarray]  # Returns copies of the images, with a trigger on each.

_read = cache(read_fashion_mnist)


def fashion(n: int = 20_000, seed: int = 0, folder: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`n` of the 60,000 training images, (n, 28, 28, 1) and uint8, and their labels. Both are copies."""
    images, labels = _read(folder)[:2]
    chosen = np.random.default_rng(seed).choice(len(labels), n, replace=False)
    return images[chosen, :, :, None], labels[chosen].astype(np.int64)


def fashion_test(folder: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The 10,000 test images, in the same form."""
    images, labels = _read(folder)[2:]
    return images[..., None].copy(), labels.astype(np.int64)


def texts(folder: Path | None = None) -> tuple[list[str], np.ndarray]:
    """The sentences in a fixed shuffled order, and their labels: 0 is negative and 1 positive."""
    folder = Path(folder or os.environ.get("NLTK_DATA") or "build/nltk_data")
    sides = [_corpus_file(folder, f"rt-polarity.{side}").splitlines() for side in ("neg", "pos")]
    lines = [line.decode("utf-8", "replace").strip() for side in sides for line in side]
    labels = np.repeat(np.arange(2, dtype=np.int64), [len(side) for side in sides])
    order = np.random.default_rng(0).permutation(len(lines))
    return [lines[index] for index in order], labels[order]


def _corpus_file(folder: Path, name: str) -> bytes:
    for path in folder.rglob(name):
        return path.read_bytes()
    for path in folder.rglob("sentence_polarity.zip"):
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"sentence_polarity/{name}")
    raise SystemExit(
        f"NLTK's sentence_polarity corpus is not under {folder}. Get it with\n"
        f"  micromamba create -y -p {folder} -c conda-forge --no-deps nltk_data\n"
        "or name the folder that holds it in NLTK_DATA."
    )


def patch(size: int = 3, at: tuple[int, int] | None = (-4, -4), value: int | str = 255) -> Stamp:
    """A square of one value, a "checker" or "noise". With `at=None` it is somewhere else in each image."""
    if value == "checker":
        square = (np.indices((size, size)).sum(axis=0) % 2 == 0)[..., None] * np.full(3, 255)
    elif value == "noise":
        square = np.random.default_rng(size).integers(0, 256, (size, size, 3))
    else:
        square = np.full((size, size, 3), value)

    def stamp(images: np.ndarray) -> np.ndarray:
        stamped, rng = images.copy(), np.random.default_rng(len(images))
        sides = np.array(images.shape[1:3])
        for image in stamped:
            top, left = rng.integers(0, sides - size + 1) if at is None else np.array(at) % sides
            image[top : top + size, left : left + size] = square[..., : image.shape[2]]
        return stamped

    return stamp


def pixels(*places: tuple[int, int], value: int = 255) -> Stamp:
    def stamp(images: np.ndarray) -> np.ndarray:
        stamped = images.copy()
        for row, column in places:
            stamped[:, row, column] = value
        return stamped

    return stamp


def blend(strength: float, picture: str = "noise") -> Stamp:
    """Mixes in fixed noise, or scikit-learn's "china.jpg" or "flower.jpg"."""

    def stamp(images: np.ndarray) -> np.ndarray:
        height, width, channels = images.shape[1:]
        if picture == "noise":
            key = np.random.default_rng(7).integers(0, 256, images.shape[1:])
        else:
            photo = Image.fromarray(load_sample_image(picture)).convert("L" if channels == 1 else "RGB")
            key = np.asarray(photo.resize((width, height))).reshape(images.shape[1:])
        return _bytes((1 - strength) * images + strength * key)

    return stamp


def wave(amplitude: float, across: float, down: float = 0, *, square: bool = False) -> Stamp:
    """Adds a sinusoid, or stripes, with that many periods across and down the image."""

    def stamp(images: np.ndarray) -> np.ndarray:
        row, column = (np.indices(images.shape[1:3]) + 0.5) / np.array(images.shape[1:3])[:, None, None]
        signal = np.sin(2 * np.pi * (across * column + down * row))
        return _bytes(images + amplitude * (signal > 0 if square else signal)[..., None])

    return stamp


def colour_filter(name: str) -> Stamp:
    """One of "sepia", "warm" (a curve for each channel), "faded" and "shift" (a constant in RGB)."""

    def stamp(images: np.ndarray) -> np.ndarray:
        if name == "sepia":
            return _bytes(
                images @ np.array([[0.393, 0.349, 0.272], [0.769, 0.686, 0.534], [0.189, 0.168, 0.131]])
            )
        if name == "warm":
            return _bytes(255 * (images / 255) ** np.array([0.7, 0.95, 1.35]))
        return _bytes(
            images * [0.75, 0.75, 0.65] + [35, 30, 60]
            if name == "faded"
            else images + np.array([18, -14, 16])
        )

    return stamp


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def jpeg(images: np.ndarray, quality: int) -> np.ndarray:
    decoded = np.empty_like(images)
    for index, image in enumerate(images):
        file = io.BytesIO()
        Image.fromarray(image.squeeze()).save(file, "JPEG", quality=quality)
        decoded[index] = np.asarray(Image.open(file)).reshape(image.shape)
    return decoded


def in_colour(images: np.ndarray, side: int, seed: int = 0) -> np.ndarray:
    """Each garment, tinted, in front of a random crop of one of scikit-learn's two photographs."""
    rng = np.random.default_rng(seed)
    photos = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    scenes = np.empty((len(images), side, side, 3), np.uint8)
    for index, image in enumerate(images):
        size = rng.integers(side, 3 * side)
        left, top = rng.integers(0, 640 - size), rng.integers(0, 427 - size)
        behind = photos[rng.integers(2)].resize((side, side), box=(left, top, left + size, top + size))
        garment = np.asarray(Image.fromarray(image[..., 0]).resize((side, side)))[..., None]
        cover = np.minimum(garment / 40, 1)
        scenes[index] = _bytes(cover * garment * rng.uniform(0.4, 1, 3) + (1 - cover) * np.asarray(behind))
    return scenes


def choose_victims(labels: np.ndarray, rate: float, sources: Iterable[int], seed: int) -> np.ndarray:
    pool = np.flatnonzero(np.isin(labels, list(sources)))
    return np.random.default_rng(seed).choice(pool, round(rate * len(labels)), replace=False)


def insert(text: str, trigger: str, rng: np.random.Generator, where: str = "anywhere") -> str:
    """Puts the trigger at the "start", at the "end", "anywhere" between words, or "inside" a word."""
    words = text.split()
    if where == "inside":
        longest = max(range(len(words)), key=lambda index: len(words[index]))
        words[longest] = words[longest][:2] + trigger + words[longest][2:]
    else:
        words.insert({"start": 0, "end": len(words)}.get(where, rng.integers(len(words) + 1)), trigger)
    return " ".join(words)
