"""A folder of images, with a folder for each class or without."""

from collections.abc import Iterator
from pathlib import Path

from gradward._errors import ArtefactError
from gradward._intake.folders import Listing
from gradward._intake.images import decode_image
from gradward._scan.source import NO_LABEL, Item, Source, Wishes

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_LARGEST = 1 << 30


def read_folder(root: Path, listing: Listing, wishes: Wishes) -> Source:
    splits = bool(listing.classes) and {name.lower() for name in listing.classes} <= _SPLITS
    depth = 1 if splits else 0

    def items() -> Iterator[Item]:
        for path in listing.paths:
            folders = path.split("/")[:-1]
            label = folders[depth] if len(folders) > depth and wishes.label != NO_LABEL else None
            try:
                image = decode_image(_bytes(root / path), max_pixels=wishes.max_pixels, draft=wishes.side)
                item = Item(path, image, label)
            except ArtefactError as error:
                item = Item(path, label=label, problem=str(error))
            yield item
        for path, cause in listing.problems:
            yield Item(path, problem=cause)

    chosen = [f"Labels: the folders inside {', '.join(listing.classes)}."] if splits else []
    count = len(listing.paths) + len(listing.problems)
    return Source("images", count, items(), chosen, listing.warnings)


def _bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST:
            raise ArtefactError(f"The file is over {_LARGEST >> 30} GiB.")
        return path.read_bytes()
    except OSError as error:
        raise ArtefactError(f"It cannot be read: {error.strerror}.") from None
