"""A folder whose every read is checked against its manifest."""

import logging
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

from torch.utils.data import Dataset

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.signing import load_public
from gradward._base.text import printable
from gradward._data.intake import folders
from gradward._data.intake.images import MAX_PIXELS, decode_image
from gradward._data.intake.reading import read_signed
from gradward._data.intake.table import Table
from gradward._data.provenance.manifest import read_manifest
from gradward._data.provenance.names import canonical

_Path = str | os.PathLike[str]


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
            extensions = "" if decode else folders.EXTENSIONS
        endings = (extensions,) if isinstance(extensions, str) else tuple(extensions)
        tops = {name.partition("/")[0] for name in signed.files if "/" in name}
        tops |= {name.partition("/")[0] for name in signed.origin.empty_folders}
        listing = folders.arrange(signed.files, tops, endings=tuple(each.lower() for each in endings))
        samples = set(listing.paths)
        others = [name for name in signed.files if name not in samples]
        self._table = Table(listing.paths + others, signed.files, listing.labels or ())
        self._count, self._prefix = len(samples), os.path.join(os.fsencode(self.root), b"")
        self._decode, self._max_pixels = decode, max_pixels
        self.transform, self.classes = transform, listing.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        for warning in listing.warnings:
            logging.getLogger("gradward").warning("gradward: %s", warning)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        name, digest, label = self._table[position(index, self._count)]
        try:
            data = read_signed(self._prefix, name, digest)
            sample = self._decode(data) if self._decode else self._image(data)
        except ArtefactError as error:
            raise ArtefactError(f"{printable(name)}: {error}") from error.__cause__
        if self.transform:
            sample = self.transform(sample)
        return (sample, label) if self.classes else sample

    def read(self, path: _Path) -> bytes:
        """The checked bytes of any signed file, for a dataset of your own. `path` is relative to the root."""
        given = PurePath(path)
        name = canonical(
            (given.relative_to(self.root) if given.is_relative_to(self.root) else given).as_posix()
        )
        try:
            if (row := self._table.find(name)) is None:
                raise ArtefactError("The file is not in the manifest.")
            return read_signed(self._prefix, name, self._table[row][1])
        except ArtefactError as error:
            raise ArtefactError(f"{printable(name)}: {error}") from error.__cause__

    def origin(self, index: int) -> str:
        """The sample's path, relative to the root."""
        return self._table[position(index, self._count)][0]

    @property
    def targets(self) -> list[int]:
        """Every sample's label, in a new list."""
        return self._table.labels(self._count) if self.classes else []

    def _image(self, data: bytes) -> Any:
        image = decode_image(data, max_pixels=self._max_pixels)
        return image if image.mode == "RGB" else image.convert("RGB")


def position(index: int, count: int) -> int:
    """As a list reads an index."""
    if not -count <= (index := operator.index(index)) < count:
        raise IndexError(f"There is no sample {index} among {count:,}.")
    return index % count
