"""A folder of images, with a folder for each class or without."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradward._base.errors import ArtefactError
from gradward._data.intake.folders import Listing
from gradward._data.intake.images import decode_image
from gradward._data.scanner.source import NO_LABEL, Item, Source, Wishes

_SPLIT = re.compile(
    r"(?:.*[-_ ])?(train|test|val|dev|eval)(?:ing|id|idation|uation)?"
    r"(?:[-_ ]?(?:set|data|images|split|\d+))?",
    re.IGNORECASE,
)
_LARGEST = 1 << 30


def read_folder(root: Path, listing: Listing, wishes: Wishes) -> Source:
    nests = [folder.split("/") for folder in {path.rpartition("/")[0] for path in listing.paths} - {""}]
    depth = 0
    while _above_the_classes([nest[depth:] for nest in nests if len(nest) > depth]):
        depth += 1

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

    above = sorted({"/".join(nest[:depth]) for nest in nests})
    chosen = [f"Labels: the folders inside {', '.join(above[:6])}."] if depth else []
    count = len(listing.paths) + len(listing.problems)
    return Source("images", count, items(), chosen, listing.warnings)


def _above_the_classes(nests: Sequence[Sequence[str]]) -> bool:
    """Whether the outermost of these folders are splits, or the one folder that an archive unpacks to."""
    names, deeper = {nest[0] for nest in nests}, any(len(nest) > 1 for nest in nests)
    splits = [found[1].lower() for name in names if (found := _SPLIT.fullmatch(name))]
    if len(names) == 1:
        return deeper or bool(splits)
    # "freight_train" and "night_train" are classes, and "extra" may stand beside "train" and "test".
    return len(set(splits)) > 1 and (len(splits) == len(names) or (deeper and 2 * len(splits) >= len(names)))


def _bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST:
            raise ArtefactError(f"The file is over {_LARGEST >> 30} GiB.")
        return path.read_bytes()
    except OSError as error:
        raise ArtefactError(f"It cannot be read: {error.strerror}.") from None
