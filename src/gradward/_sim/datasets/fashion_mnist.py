"""Finds, checks and reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence)."""

import gzip
import hashlib
import io
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.files import write_atomically
from gradward._sim.datasets.download import fetch

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_SLACK = 1 << 16  # compressing can make a file a little larger
_OTHER_WAYS = "install Debian's dataset-fashion-mnist, or pass a folder with the four IDX files (--data-dir)"


@dataclass(frozen=True)
class Part:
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
    """Where the files are looked for when no folder is given, and what they must hold."""

    system: Path = Path("/usr/share/datasets/fashion-mnist")
    url: str = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
    seconds: float = 300.0
    parts: tuple[Part, ...] = (
        Part(
            "train-images-idx3-ubyte",
            (60_000, 28, 28),
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        ),
        Part(
            "train-labels-idx1-ubyte",
            (60_000,),
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        ),
        Part(
            "t10k-images-idx3-ubyte",
            (10_000, 28, 28),
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        ),
        Part(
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


def _find(folder: Path, part: Part) -> Path | None:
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


def _read(path: Path, part: Part) -> np.ndarray:
    try:
        with path.open("rb") as file:
            data = _checked(file.read(part.size + _GZIP_SLACK), part)
    except (OSError, ValueError) as error:
        raise ArtefactError(
            f"{path} cannot be used: {error}. Replace it with a good copy; in gradward's cache, "
            "delete it and it is downloaded again."
        ) from error
    return np.frombuffer(data, dtype=np.uint8, offset=part.header).reshape(part.shape)


def _checked(data: bytes, part: Part) -> bytes:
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


def _download(cache: Path, part: Part, source: Source) -> Path:
    path, url = cache / f"{part.name}.gz", f"{source.url}/{part.name}.gz"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        data = fetch(url, limit=part.size + _GZIP_SLACK, seconds=source.seconds)
        _checked(data, part)
        write_atomically(path, data)
    except (OSError, ValueError) as error:
        raise ArtefactError(
            f"Could not download {url} to {cache}: {error}. Try again, {_OTHER_WAYS}."
        ) from error
    return path
