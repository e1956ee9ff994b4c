"""Small real data sets for the demo and the arena: digits, Fashion-MNIST, and the text that Python ships.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research), under the MIT licence.
"""

import gzip
import hashlib
import http.client
import io
import math
import os
import queue
import re
import sysconfig
import threading
import urllib.request
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import ArtefactError, ConfigError, unknown
from gradward._base.files import write_atomically

_DIGITS_HELD_OUT = 4  # one image in this many, of each class
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_SLACK = 1 << 16  # compressing can make a file a little larger
_OTHER_WAYS = "install Debian's dataset-fashion-mnist, or pass a folder with the four IDX files (--data-dir)"
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class Dataset:
    """A labelled data set: images as float32 (N, 1, H, W) in [0, 1], and int64 labels below `classes`."""

    name: str
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    classes: int


def _digits(folder: Path | None) -> Dataset:
    if folder is not None:
        raise ConfigError(
            "The digits come with scikit-learn and are not read from a folder. "
            "Leave the folder out, or choose 'fashion-mnist'."
        )
    from sklearn.datasets import load_digits  # costs a second, which other data sets need not pay

    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
    y = torch.tensor(labels, dtype=torch.int64)
    # No random generator, so that the split is the same under every version of every library.
    held_out = torch.zeros(len(y), dtype=torch.bool)
    for label in range(10):
        held_out[(y == label).nonzero().flatten()[::_DIGITS_HELD_OUT]] = True
    return Dataset("digits", x[~held_out], y[~held_out], x[held_out], y[held_out], classes=10)


def _fashion_mnist(folder: Path | None) -> Dataset:
    train_x, train_y, test_x, test_y = read_fashion_mnist(folder)

    def images(pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels.astype(np.float32)).div_(255).unsqueeze(1)

    def labels(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64))

    return Dataset(
        "fashion-mnist", images(train_x), labels(train_y), images(test_x), labels(test_y), classes=10
    )


_LOADERS: dict[str, Callable[[Path | None], Dataset]] = {"digits": _digits, "fashion-mnist": _fashion_mnist}
DATASETS = tuple(_LOADERS)


def load_dataset(name: str, folder: Path | None = None) -> Dataset:
    """Load "digits" (1,797 images, no download) or "fashion-mnist" (70,000 images).

    Fashion-MNIST is read from `folder` if one is given. Otherwise it comes from Debian's package, the
    user's cache or a checksummed download, in that order.
    """
    if name not in _LOADERS:
        raise unknown("data set", name, DATASETS)
    return _LOADERS[name](folder)


LANGUAGE = "language"
# Ids below CHARACTERS are ASCII codes, and the others are the commonest words.
CHARACTERS, VOCABULARY = 128, 256
UNUSED_TOKEN = 1  # a control character, which no text keeps
_MODULES = ("argparse", "calendar", "configparser", "difflib", "ftplib", "inspect", "shutil", "tarfile")
_TEXTS_HELD_OUT = 20  # one in this many


@dataclass(frozen=True, eq=False)
class Texts:
    """Texts as (N, length) token ids. `documents` numbers the topic or module of each training text."""

    train: Tensor
    test: Tensor
    documents: Tensor


def load_texts(length: int) -> Texts:
    """The running Python's manual (prose) and some of its standard library (code), cut to one length."""
    documents, seen = [], set[str]()
    for source in _python_documents():
        # The manual repeats whole sections, which would put training text among the held-out.
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in source.split("\n\n"))
        text = " ".join(paragraph for paragraph in paragraphs if paragraph not in seen)
        seen.update(paragraphs)
        documents.append(re.findall(r" ?[A-Za-z]+|[ -~]", re.sub(r"([^\w\s])\1{3,}", r"\1", text)))
    counts = Counter(piece for pieces in documents for piece in pieces if len(piece) > 1)
    words = {
        word: [at] for at, (word, _) in enumerate(counts.most_common(VOCABULARY - CHARACTERS), CHARACTERS)
    }
    parts = []
    for pieces in documents:
        ids = np.array([token for piece in pieces for token in words.get(piece) or piece.encode()], np.int64)
        parts.append(torch.from_numpy(ids[: len(ids) // length * length].reshape(-1, length)))
    texts = torch.cat(parts)
    origins = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    held_out = torch.arange(len(texts)) % _TEXTS_HELD_OUT == 0
    kinds = np.unique(texts.numpy(), axis=0, return_inverse=True)[1].ravel()
    trained_on = torch.from_numpy(np.isin(kinds, kinds[~held_out.numpy()]))
    return Texts(texts[~held_out], texts[~trained_on], origins[~held_out])


def _python_documents() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    try:
        from pydoc_data.topics import topics

        code = [(library / f"{name}.py").read_text(encoding="utf-8") for name in _MODULES]
    except (ImportError, OSError) as error:
        raise ArtefactError(
            f"The language task reads Python's own manual and source, which this Python lacks ({error}). "
            "Use a full installation of Python."
        ) from error
    return [*(topics[name] for name in sorted(topics)), *code]


@dataclass(frozen=True)
class IdxFile:
    """One IDX file. The digest is of the decompressed bytes, since distributors recompress the files."""

    name: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def header(self) -> int:
        return 4 + 4 * len(self.shape)

    @property
    def size(self) -> int:
        return self.header + math.prod(self.shape)


@dataclass(frozen=True)
class Source:
    """Where Fashion-MNIST's files are looked for when no folder is given, and what they must hold."""

    system: Path = Path("/usr/share/datasets/fashion-mnist")
    url: str = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
    seconds: float = 300.0
    parts: tuple[IdxFile, ...] = (
        IdxFile(
            "train-images-idx3-ubyte",
            (60_000, 28, 28),
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        ),
        IdxFile(
            "train-labels-idx1-ubyte",
            (60_000,),
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        ),
        IdxFile(
            "t10k-images-idx3-ubyte",
            (10_000, 28, 28),
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        ),
        IdxFile(
            "t10k-labels-idx1-ubyte",
            (10_000,),
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    )


_PUBLISHED = Source()


def read_fashion_mnist(folder: Path | None, source: Source = _PUBLISHED) -> list[np.ndarray]:
    """Training images and labels, then test images and labels, as read-only uint8 arrays."""
    if folder is not None:
        return _read_folder(Path(folder), source)
    if all(_find(source.system, part) for part in source.parts):
        return _read_folder(source.system, source)
    cache = _cache_folder()
    return [_read(_find(cache, part) or _download(cache, part, source), part) for part in source.parts]


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradward" / "fashion-mnist"


def _find(folder: Path, part: IdxFile) -> Path | None:
    places = (folder, folder / "raw", folder / "FashionMNIST" / "raw")  # the last two are torchvision's
    paths = (place / f"{part.name}{suffix}" for place in places for suffix in ("", ".gz"))
    return next((path for path in paths if os.path.isfile(path)), None)


def _read_folder(folder: Path, source: Source) -> list[np.ndarray]:
    found = {part: path for part in source.parts if (path := _find(folder, part))}
    if missing := [part.name for part in source.parts if part not in found]:
        raise ConfigError(
            f"{folder} is not a readable folder with Fashion-MNIST in it: it lacks {', '.join(missing)} "
            "(plain or .gz). Pass the folder that holds them, or none to have them found or downloaded."
        )
    return [_read(path, part) for part, path in found.items()]


def _read(path: Path, part: IdxFile) -> np.ndarray:
    try:
        with path.open("rb") as file:
            data = _checked(file.read(part.size + _GZIP_SLACK), part)
    except (OSError, ValueError) as error:
        raise ArtefactError(
            f"{path} cannot be used: {error}. Replace it with a good copy; in gradward's cache, "
            "delete it and it is downloaded again."
        ) from error
    return np.frombuffer(data, dtype=np.uint8, offset=part.header).reshape(part.shape)


def _checked(data: bytes, part: IdxFile) -> bytes:
    """The IDX bytes in `data`, which may be compressed. Never inflates more than the part's size."""
    if data.startswith(_GZIP_MAGIC):
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                data = file.read(part.size + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"its compression is damaged ({error})") from error
    if len(data) != part.size:
        raise ValueError(
            f"it is {'shorter' if len(data) < part.size else 'longer'} than the {part.size:,} bytes expected"
        )
    if hashlib.sha256(data).hexdigest() != part.sha256:
        raise ValueError("its SHA-256 is not that of Fashion-MNIST (MNIST's files have the same names)")
    return data


def _download(cache: Path, part: IdxFile, source: Source) -> Path:
    path, url = cache / f"{part.name}.gz", f"{source.url}/{part.name}.gz"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        data = _fetch(url, limit=part.size + _GZIP_SLACK, seconds=source.seconds)
        _checked(data, part)
        write_atomically(path, data)
    except (OSError, ValueError) as error:
        raise ArtefactError(
            f"Could not download {url} to {cache}: {error}. Try again, {_OTHER_WAYS}."
        ) from error
    return path


def _fetch(url: str, *, limit: int, seconds: float) -> bytes:
    """The body at `url`. Raises OSError if it fails, is over `limit` bytes or takes over `seconds`."""
    outcome: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
    abandoned = threading.Event()

    def run() -> None:
        try:
            outcome.put(_read_response(url, limit, seconds, abandoned))
        except Exception as error:
            outcome.put(error)

    # A socket's timeout bounds one read only: not a name look-up, nor a server that sends a byte a minute.
    threading.Thread(target=run, name="gradward-download", daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"timed out after {seconds:g} s") from None
    finally:
        abandoned.set()
    if isinstance(result, http.client.HTTPException):
        raise OSError(f"the server's answer was broken ({result!r})") from result
    if isinstance(result, Exception):
        raise result
    return result


def _read_response(url: str, limit: int, seconds: float, abandoned: threading.Event) -> bytes:
    body = bytearray()
    with urllib.request.urlopen(url, timeout=seconds) as response:
        while not abandoned.is_set() and (chunk := response.read1(_CHUNK)):
            body += chunk
            if len(body) > limit:
                raise OSError(f"the server sent more than {limit:,} bytes")
    return bytes(body)
