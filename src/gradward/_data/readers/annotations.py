"""Labels for a folder of images, from `metadata.csv`, `metadata.jsonl` or COCO files."""

import itertools
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.paths import canonical
from gradward._data.readers.columns import choose_label, describe_columns
from gradward._data.readers.delimited import delimited_table
from gradward._data.readers.files import open_data
from gradward._data.readers.record_files import json_lines_table
from gradward._data.readers.source import ReadOptions
from gradward._data.readers.tables import read_label

_TABLES = ("metadata.csv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image", "image_file_name", "image_path")
_MAX_COCO_FILES = 20


@dataclass(frozen=True)
class Annotations:
    labels: dict[str, Any]  # By the image's relative path.
    source: str
    files: list[Path]


def read_annotations(root: Path, images: Sequence[str], options: ReadOptions) -> Annotations | None:
    """None if no file beside the images gives them labels."""
    folders = sorted(
        {
            "",
            *(posixpath.dirname(path) for path in images),
            *(path.partition("/")[0] for path in images if "/" in path),
        }
    )
    known = {canonical(path): path for path in images}
    return _from_metadata(root, folders, known, options) or _from_coco(root, folders, known)


def _from_metadata(
    root: Path, folders: Sequence[str], known: dict[str, str], options: ReadOptions
) -> Annotations | None:
    labels, files, name = {}, [], ""
    for folder, path in ((folder, root / folder / name) for folder in folders for name in _TABLES):
        if not path.is_file():
            continue
        header = ReadOptions(options.label, ("file_name",), 1, None)
        table = delimited_table(path, header) if path.suffix == ".csv" else json_lines_table(path)
        columns = describe_columns(table)
        named = next((each for key in _FILE_COLUMNS for each in columns if each.key == key), None)
        if named is None:
            raise ConfigError(
                f"{printable(path)} has no column file_name. Add one, or scan with --label none."
            )
        if label := choose_label([each for each in columns if each is not named], options):
            files.append(path)
            name = label.name
            for cells in (table.padded(row) for row in table.rows() if not row.problem):
                if image := known.get(_joined(folder, str(cells[named.index]))):
                    labels[image] = read_label(cells[label.index], label)
    if files and not labels:
        raise ConfigError(
            f"{printable(files[0])} names no image that is there. Its paths start from its own folder."
        )
    return Annotations(labels, repr(name), files) if files else None


def _joined(folder: str, name: str) -> str:
    return canonical(posixpath.normpath(posixpath.join(folder, name.strip().replace("\\", "/"))))


def _from_coco(root: Path, folders: Sequence[str], known: dict[str, str]) -> Annotations | None:
    """An image's label is the category of its objects. With several categories it is multi-label."""
    places = [
        *(root / folder for folder in folders),
        root / "annotations",
        root.absolute().parent / "annotations",
    ]
    by_name: dict[str, list[str]] = {}
    for key, stored in known.items():
        by_name.setdefault(posixpath.basename(key), []).append(stored)
    tags, files = dict[str, set[str]](), []
    for path in [each for place in dict.fromkeys(places) for each in sorted(place.glob("*.json"))][
        :_MAX_COCO_FILES
    ]:
        found = 0
        for name, category in _coco_objects(path):
            if image := _image_meant(by_name.get(posixpath.basename(name), []), name, root, path):
                tags.setdefault(image, set()).add(category)
                found += 1
        files += [path] * bool(found)
    labels = {image: sorted(names) for image, names in tags.items()}
    return Annotations(labels, "the objects' categories", files) if files else None


def _image_meant(alike: Sequence[str], name: str, root: Path, file: Path) -> str | None:
    """Of images with one file name, the one beside the COCO file, at its path, or in its split."""
    beside = (each for each in alike if root / each == file.parent / name)
    at_path = (each for each in alike if len(alike) == 1 or ("/" in name and f"/{each}".endswith(f"/{name}")))
    in_split = (each for each in alike if Path(each).parent.name in file.stem)
    return next(itertools.chain(beside, at_path, in_split), None)


def _coco_objects(path: Path) -> list[tuple[str, str]]:
    """Each object's image and category. Other JSON files have none."""
    with open_data(path) as file:
        data = file.read()
    if not (b'"images"' in data and b'"categories"' in data and b'"category_id"' in data):
        return []
    try:
        document = json.loads(data)
        images = {each["id"]: _joined("", each["file_name"]) for each in document["images"]}
        names = {each["id"]: str(each["name"]) for each in document["categories"]}
        return [(images[each["image_id"]], names[each["category_id"]]) for each in document["annotations"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ArtefactError(
            f"{printable(path)} is not a whole COCO file: {type(error).__name__} {printable(error)[:100]}. "
            "Repair it, or scan with --label none."
        ) from None
