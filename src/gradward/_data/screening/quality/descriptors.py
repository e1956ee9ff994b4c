"""Describes images and texts as rows of numbers, without a trained model."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from gradward._data.screening.linalg import Floats, Images, Indices, blocks

_EDGE_DIRECTIONS = 8

_MAX_CHARACTERS = 4000  # Characters. The label and outlier tests read no further.

# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_HASH_BITS = 20


def _averaging_matrix(size: int, cells: int) -> Floats:
    """The (cells, size) matrix that shrinks one side, with overlapping triangular windows."""
    cells = min(cells, size)
    centres = (np.arange(cells) + 0.5) * size / cells - 0.5
    weights = np.maximum(1 - np.abs(np.arange(size) - centres[:, None]) * cells / size, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _shrink(planes: Floats, side: int) -> Floats:
    """The last two axes, averaged down to at most `side` each."""
    height, width = planes.shape[-2:]
    if max(height, width) <= side:
        return planes
    across = planes.reshape(-1, width) @ _averaging_matrix(width, side).T
    return _averaging_matrix(height, side) @ across.reshape(*planes.shape[:-1], -1)


def _planes(images: Images) -> Floats:
    """(n, channels, height, width), from 0 to 1."""
    return np.moveaxis(images, 3, 1).astype(np.float32, order="C") / np.float32(255)


def thumbnail(images: Images) -> Floats:
    return _shrink(_planes(images), 14).reshape(len(images), -1)


def normalised_thumbnail(images: Images) -> Floats:
    """A thumbnail of unit length, which noise, brightness and contrast hardly move.

    Each channel is centred apart, or all plain pictures of one hue, such as tiles of sea, would coincide.
    """
    planes = _shrink(_planes(images), 12)
    small = (planes - planes.mean(axis=(2, 3), keepdims=True)).reshape(len(images), -1)
    return np.asarray(small / np.maximum(np.linalg.norm(small, axis=1, keepdims=True), 1e-3))


def edge_features(images: Images) -> Floats:
    """A thumbnail, and how strong the edges of each direction are in each part of the image."""
    planes = _shrink(_planes(images), 32)
    if min(planes.shape[2:]) < 12:
        return planes.reshape(len(images), -1)
    planes = np.sqrt(planes)
    down, across = np.gradient(planes.mean(axis=1), axis=(1, 2))
    strength = np.sqrt(down**2 + across**2)
    parts = [0.6 * _shrink(planes, 14) / planes.shape[1] ** 0.5]
    for angle in np.arange(_EDGE_DIRECTIONS) * 2 * np.pi / _EDGE_DIRECTIONS:
        along = float(np.cos(angle)) * across + float(np.sin(angle)) * down
        parts.append(2 * np.sqrt(_shrink(np.maximum(along - 0.7 * strength, 0), 7) / 0.3))
    return np.concatenate([part.reshape(len(images), -1) for part in parts], axis=1)


# Each measure, and a difference in it that is too small to matter.
IMAGE_STATISTICS = {
    "brightness": 0.02,
    "contrast": 0.2,
    "grain": 0.015,
    "sharpness": 0.05,
    "the border's brightness": 0.045,
    "colourfulness": 0.01,
    "likeness to noise": 0.15,
}


def image_statistics(images: Images) -> Floats:
    """The `IMAGE_STATISTICS` of each image. Those that vary by factors are logarithms."""
    planes = _planes(images)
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


def normalise_text(text: str) -> str:
    """Without the differences of case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold().split())


def split_words(text: str) -> list[str]:
    return _WORD.findall(normalise_text(text))


def bigrams(words: Sequence[str]) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(["", *words, ""])]


def hash_terms(lists: Iterable[Sequence[str]]) -> sparse.csr_array:
    """A row for each list of terms, with a one in the column that each term hashes to."""
    hasher = FeatureHasher(2**_HASH_BITS, input_type="string", alternate_sign=False, dtype=np.float32)
    return _compact(sparse.csr_array(hasher.transform(lists)).sign())


def _character_ngrams(texts: Sequence[str], length: int) -> tuple[Indices, Indices]:
    """Every run of `length` characters, hashed to a column, and the text that each came from."""
    padded = [f" {text} ".ljust(length) for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in padded])
    count = len(codes) - length + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = (hashes + codes[offset : offset + count]) * np.uint64(0x9E3779B97F4A7C15)
    whole = owners[:count] == owners[length - 1 :]
    columns = hashes[whole] >> np.uint64(64 - _HASH_BITS)
    return columns.astype(np.int32), owners[:count][whole].astype(np.int32)


def _hash_ngrams(texts: Sequence[str], length: int) -> sparse.csr_array:
    parts = []
    for block in blocks(len(texts), 512):
        columns, rows = _character_ngrams(texts[block], length)
        shape = (block.stop - block.start, 2**_HASH_BITS)
        parts.append(sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape).sign())
    return _compact(sparse.vstack(parts, format="csr"))


def _compact(rows: sparse.csr_array) -> sparse.csr_array:
    """Without the columns that nothing hashed to, but with at least one."""
    used = np.zeros(rows.shape[1], bool)
    used[0] = used[rows.indices] = True
    columns = np.cumsum(used, dtype=np.int32) - 1
    return sparse.csr_array((rows.data, columns[rows.indices], rows.indptr), (rows.shape[0], columns[-1] + 1))


def document_counts(rows: sparse.csr_array) -> Indices:
    """In how many rows each term occurs."""
    return np.bincount(rows.indices, minlength=rows.shape[1])


def _tfidf(rows: sparse.csr_array) -> sparse.csr_array:
    """Rare terms weigh more, those of a single text are dropped, and each row has unit length."""
    counts = document_counts(rows)
    shared = np.flatnonzero(counts > 1)
    rows = rows[:, shared]
    rows.data *= (1 + np.log(rows.shape[0] / counts[shared]))[rows.indices]
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    rows.data /= np.repeat(lengths, np.diff(rows.indptr))
    return rows


def tfidf_terms(texts: Sequence[str]) -> sparse.csr_array:
    """Words, pairs of words, and the runs of four characters in each text's opening, weighted."""
    words = (split_words(text[:_MAX_CHARACTERS]) for text in texts)
    whole = hash_terms([*each, *bigrams(each)] for each in words)
    parts = _hash_ngrams([normalise_text(text[:600]) for text in texts], 4)
    return sparse.hstack([_tfidf(whole), _tfidf(parts)], format="csr") * np.float32(0.5**0.5)


def latent_topics(rows: sparse.csr_array, rng: Generator) -> Floats:
    """Latent semantic analysis: the texts along the main axes of their terms, at unit length."""
    points: Floats = rng.standard_normal((rows.shape[0], min(64, rows.shape[0] // 4)), np.float32)
    for _ in range(3):
        points = np.linalg.qr(rows @ (rows.T @ points))[0]
    # Through the terms once more, so that equal texts are equal points even where the axes run out.
    points = rows @ (rows.T @ points)
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-9))


# Each measure, and a difference in it that is too small to matter.
TEXT_STATISTICS = {
    "length": 0.3,
    "rare runs of characters": 0.3,
    "words in no other text": 0.1,
    "repetition": 0.15,
}


def text_statistics(texts: Sequence[str]) -> Floats:
    """The `TEXT_STATISTICS` of each text. A short text is odd by chance, so its oddness counts for less."""
    lengths = np.array([len(text) for text in texts])
    texts = [normalise_text(text[:_MAX_CHARACTERS])[:1000] for text in texts]
    triples, single = _hash_ngrams(texts, 3), hash_terms(map(split_words, texts))
    surprise = np.log(len(texts) / (document_counts(triples) - 0.7).clip(0.3))
    distinct, vocabulary = np.diff(triples.indptr), np.maximum(np.diff(single.indptr), 1)
    columns = [np.log(lengths + 10)]
    for values, weight in (
        (triples @ surprise / distinct, distinct / 30),
        (single @ (document_counts(single) == 1) / vocabulary, vocabulary / 12),
        (np.log(np.array([len(text) + 1 for text in texts]) / distinct), 1),
    ):
        columns.append((values - np.median(values)) * np.sqrt(np.minimum(weight, 1)))
    return np.stack(columns, axis=1).astype(np.float32)
