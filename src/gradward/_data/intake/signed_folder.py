"""SignedFolder, a dataset whose every read is checked against a signed manifest."""

import functools
import hashlib
import logging
import operator
import os
import stat
import struct
import unicodedata
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.files import NO_WAIT
from gradward._base.signing import load_public
from gradward._base.text import printable
from gradward._data.image_folder import EXTENSIONS, assign_labels
from gradward._data.images import MAX_PIXELS, decode_image
from gradward._data.intake.shared_file import create_shared_file
from gradward._data.paths import canonical, from_bytes, to_bytes
from gradward._data.provenance.manifest import read_manifest

_Path = str | os.PathLike[str]

_RECORD = struct.Struct("<32sQIi")
_FIELDS = np.dtype([("digest", "V32"), ("at", "<u8"), ("length", "<u4"), ("label", "<i4")])
_SPAN = struct.Struct("<II")
_BLOCK = 4096

# A larger file is hashed once before it is read, so that a planted one cannot fill the memory.
_TRUSTED_SIZE = 256 << 20
_FLAGS = os.O_RDONLY | NO_WAIT
_CHANGED = "The file is not the one that was signed: its SHA-256 differs from the manifest's."


class SignedFolder(Dataset[Any]):
    """Stands in for torchvision's ImageFolder: `(image, label)`, or the image alone in a flat folder.

    Samples and labels come from the manifest, never from the disk. Each file is read once, and the bytes
    that were hashed are those decoded. A bad one raises ArtefactError; see `CheckedDataset` to go on.

    `key` is the public key's file, or several. Whoever can replace it can replace the data.
    `decode` turns bytes into a sample, in place of an upright RGB image. With it, every file that is not
    hidden is a sample, unless `extensions` says which.
    """

    def __init__(
        self,
        root: _Path,
        manifest: _Path,
        key: _Path | Sequence[_Path],
        *,
        transform: Callable[[Any], Any] | None = None,
        decode: Callable[[bytes], Any] | None = None,
        extensions: str | Sequence[str] | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self.root = Path(root).expanduser().absolute()
        if not self.root.is_dir():
            raise ConfigError(f"There is no folder {printable(root)}.")
        if not (keys := [key] if isinstance(key, str | os.PathLike) else key):
            raise ConfigError("`key` must name the public key's file, KEY.pub.")
        signed = read_manifest(Path(manifest).expanduser(), [load_public(each) for each in keys])
        if signed.origin.kind != "folder":
            raise ConfigError(f"{printable(manifest)} is the manifest of one file. Sign the folder.")
        if extensions is None:
            extensions = "" if decode else EXTENSIONS
        endings = (extensions,) if isinstance(extensions, str) else tuple(extensions)
        tops = {name.partition("/")[0] for name in signed.files if "/" in name}
        tops |= {name.partition("/")[0] for name in signed.origin.empty_folders}
        listing = assign_labels(signed.files, tops, endings=tuple(each.lower() for each in endings))
        samples = set(listing.paths)
        others = [name for name in signed.files if name not in samples]
        self._index = _FileIndex(listing.paths + others, signed.files, listing.labels or ())
        self._count, self._prefix = len(samples), os.path.join(os.fsencode(self.root), b"")
        self._decode, self._max_pixels = decode, max_pixels
        self.transform, self.classes = transform, listing.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        for warning in listing.warnings:
            logging.getLogger("gradward").warning("gradward: %s", warning)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        name, digest, label = self._index[normalise_index(index, self._count)]
        try:
            data = _read_signed(self._prefix, name, digest)
            sample = self._decode(data) if self._decode else self._image(data)
        except ArtefactError as error:
            raise ArtefactError(f"{printable(name)}: {error}") from error.__cause__
        if self.transform:
            sample = self.transform(sample)
        return (sample, label) if self.classes else sample

    def read(self, path: _Path) -> bytes:
        """The checked bytes of any signed file, for a dataset of your own. `path` is relative to the root."""
        given = PurePath(path)
        relative = given.relative_to(self.root) if given.is_relative_to(self.root) else given
        name = canonical(relative.as_posix())
        try:
            if (row := self._index.find(name)) is None:
                raise ArtefactError("The file is not in the manifest.")
            return _read_signed(self._prefix, name, self._index[row][1])
        except ArtefactError as error:
            raise ArtefactError(f"{printable(name)}: {error}") from error.__cause__

    def origin(self, index: int) -> str:
        """The sample's path, relative to the root."""
        return self._index[normalise_index(index, self._count)][0]

    @property
    def targets(self) -> list[int]:
        """Every sample's label, in a new list."""
        return self._index.labels(self._count) if self.classes else []

    def _image(self, data: bytes) -> Any:
        image = decode_image(data, max_pixels=self._max_pixels)
        return image if image.mode == "RGB" else image.convert("RGB")


def normalise_index(index: int, count: int) -> int:
    """The index from 0, for one that may be negative. Raises IndexError, as a list does."""
    if not -count <= (index := operator.index(index)) < count:
        raise IndexError(f"There is no sample {index} among {count:,}.")
    return index % count


class _FileIndex:
    """A manifest's files, kept in a shared file outside Python's heap.

    A forked worker copies each page whose objects it touches, and a spawned one gets a pickle of them all.
    For a million files, either is some hundreds of megabytes in every worker. The file holds records of one
    size, then the names, then a hash index: where each bucket starts, and its rows.
    """

    def __init__(self, names: Sequence[str], digests: Mapping[str, str], labels: Sequence[int]) -> None:
        """`labels` are those of the first names."""
        self._count = count = len(names)
        records = np.zeros(count, _FIELDS)
        records["digest"] = np.frombuffer(bytes.fromhex("".join([digests[name] for name in names])), "V32")
        encoded = list(map(to_bytes, names))
        records["length"] = lengths = np.fromiter(map(len, encoded), np.int64, count)
        records["at"] = records.nbytes + np.cumsum(lengths) - lengths
        records["label"][: len(labels)] = labels
        buckets = np.fromiter(map(zlib.crc32, encoded), np.int64, count) % count
        starts = np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=count))]).astype("<u4")
        self._starts_at = records.nbytes + int(lengths.sum())
        self._rows_at = self._starts_at + starts.nbytes
        rows = np.argsort(buckets).astype("<u4")
        joined = (b"".join(encoded[at : at + _BLOCK]) for at in range(0, count, _BLOCK))
        self._file = create_shared_file([records.tobytes(), *joined, starts.tobytes(), rows.tobytes()])

    def __getitem__(self, row: int) -> tuple[str, bytes, int]:
        """The name, the digest and the label."""
        digest, at, length, label = _RECORD.unpack(self._file.read(row * _RECORD.size, _RECORD.size))
        return from_bytes(self._file.read(at, length)), digest, label

    def find(self, name: str) -> int | None:
        bucket = zlib.crc32(to_bytes(name)) % self._count
        start, end = _SPAN.unpack(self._file.read(self._starts_at + 4 * bucket, _SPAN.size))
        rows = self._file.read(self._rows_at + 4 * start, 4 * (end - start))
        return next((row for (row,) in struct.iter_unpack("<I", rows) if self[row][0] == name), None)

    def labels(self, count: int) -> list[int]:
        records = np.frombuffer(self._file.read(0, count * _RECORD.size), _FIELDS)
        return list(records["label"].tolist())


def _read_signed(root: bytes, name: str, digest: bytes) -> bytes:
    """Reads a file once, and returns its bytes only if they have this digest.

    `root` ends in a slash. Links may lead anywhere, since only the signed bytes pass.
    """
    try:
        descriptor = _open_any_spelling(root, name)
        try:
            data = _read_all(descriptor, digest)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise ArtefactError("The file is in the manifest, but not in the folder.") from None
    except OSError as error:
        raise ArtefactError(f"The file cannot be read: {error.strerror}.") from error
    if hashlib.sha256(data).digest() != digest:
        raise ArtefactError(_CHANGED)
    return data


def _read_all(descriptor: int, digest: bytes) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise ArtefactError("The file has been replaced by a folder, a pipe or a device.")
    if status.st_size > _TRUSTED_SIZE:
        with open(descriptor, "rb", closefd=False) as file:
            if hashlib.file_digest(file, "sha256").digest() != digest:
                raise ArtefactError(_CHANGED)
        os.lseek(descriptor, 0, os.SEEK_SET)
    data = os.read(descriptor, status.st_size)
    while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
        data += more
    return data


def _open_any_spelling(root: bytes, name: str) -> int:
    """Opens the file in whichever Unicode form the file system has its name."""
    try:
        return os.open(root + to_bytes(name), _FLAGS)
    except FileNotFoundError:
        if name.isascii():
            raise
    try:  # As a copy from macOS spells it.
        return os.open(root + to_bytes(unicodedata.normalize("NFD", name)), _FLAGS)
    except FileNotFoundError:
        path = root[:-1]
    for part in name.split("/"):
        spelling = to_bytes(part)
        if not os.path.lexists(path + b"/" + spelling):
            spelling = _other_spellings(path, os.stat(path).st_mtime_ns).get(part, spelling)
        path += b"/" + spelling
    return os.open(path, _FLAGS)


@functools.lru_cache(maxsize=1024)
def _other_spellings(folder: bytes, _modified: int) -> dict[str, bytes]:
    found = ((canonical(os.fsdecode(entry)), entry) for entry in os.listdir(folder))
    return {name: entry for name, entry in found if to_bytes(name) != entry}
