"""Lists the images in a folder and their labels, in the order of torchvision's ImageFolder."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_UNSUPPORTED = (".gif", ".avif", ".heic", ".heif", ".jfif", ".jp2", ".jxl")
_MAX_VISITS = 100  # Links can reach one folder by a number of ways that doubles with each level.


@dataclass(frozen=True)
class Listing:
    """The images of a folder, with their labels.

    `paths` are relative and POSIX. `labels` index `classes`, and are None in a flat folder. `warnings` are
    sentences. `problems` are (path, cause) for what cannot be read, and is not in `paths`.
    """

    paths: list[str]
    labels: list[int] | None
    classes: list[str]
    warnings: list[str]
    problems: list[tuple[str, str]]


def list_image_folder(root: str | os.PathLike[str]) -> Listing:
    """Each folder in `root` is a class. Hidden files and folders are no samples. Links are followed."""
    if not Path(root).is_dir():
        raise ConfigError(f"There is no folder {printable(root)}.")
    files: list[str] = []
    folders: list[str] = []
    problems: list[tuple[str, str]] = []
    for path, what in walk(os.fspath(root)):
        if what == "file":
            files.append(path)
        elif what == "folder":
            folders.append(path)
        else:
            problems.append((path, what))
    return assign_labels(files, [folder for folder in folders if "/" not in folder], sorted(problems))


def assign_labels(
    files: Iterable[str],
    folders: Iterable[str],
    problems: Iterable[tuple[str, str]] = (),
    endings: tuple[str, ...] = EXTENSIONS,
) -> Listing:
    """The listing for these relative paths, given the folders at the top."""
    images, passed_over = [], []
    for path in files:
        if is_hidden(path):
            continue
        if path.lower().endswith(endings):
            images.append(path)
        elif endings == EXTENSIONS and path.lower().endswith(_UNSUPPORTED):
            passed_over.append(path)
    warnings = []
    if passed_over:
        warnings.append(_left_out(passed_over, "with an extension that ImageFolder does not read"))
    if not (nested := [path for path in images if "/" in path]):
        return Listing(sorted(images), None, [], warnings, list(problems))
    if len(nested) < len(images):
        warnings.append(_left_out([path for path in images if "/" not in path], "outside the class folders"))
    nested.sort(key=_sort_key)
    tops = sorted(folders)
    label_of = {name: label for label, name in enumerate(name for name in tops if not is_hidden(name))}
    labels = [label_of[path.partition("/")[0]] for path in nested]
    warnings += _class_warnings(tops, set(labels))
    return Listing(nested, labels, list(label_of), warnings, list(problems))


def _class_warnings(tops: list[str], used: set[int]) -> Iterator[str]:
    """Warns of top-level folders that shift the labels. `used` are the labels that have images."""
    classes = [name for name in tops if not is_hidden(name)]
    for name in filter(is_hidden, tops):
        shifted = sum(other > name for other in classes)
        effect = (
            f"shift the labels of {shifted:,} of the {len(classes):,} classes" if shifted else "add a label"
        )
        yield (
            f"The folder {printable(name)} is ignored here, but torchvision's ImageFolder would take it for "
            f"a class and {effect}. Remove it."
        )
    for label, name in enumerate(classes):
        if label not in used:
            yield (
                f"The folder {printable(name)} has no images, yet takes label {label} and shifts those "
                "after it, as in torchvision's ImageFolder. Remove it if it is no class."
            )


def is_hidden(path: str) -> bool:
    return path.startswith((".", "__MACOSX")) or "/." in path or "/__MACOSX" in path


def _sort_key(path: str) -> str:
    """Sorts by class, then folder, then name. No name holds a NUL."""
    folder, _, name = path.rpartition("/")
    return f"{path.partition('/')[0]}\0{folder}\0{name}"


def _left_out(paths: list[str], why: str) -> str:
    return f"Left out: {plural(len(paths), 'file')} {why}, such as {printable(min(paths))}."


def walk(root: str) -> Iterator[tuple[str, str]]:
    """Each path with "file", "folder" or the cause of its trouble."""
    visits: dict[tuple[int, int], int] = {}
    top = os.stat(root)
    waiting: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ((top.st_dev, top.st_ino),))]
    while waiting:
        prefix, above = waiting.pop()
        try:
            with os.scandir(os.path.join(root, prefix)) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise ConfigError(f"Cannot read the folder {printable(root)}: {error.strerror}.") from None
            yield prefix[:-1], f"The folder cannot be read: {error.strerror}."
            continue
        for entry in entries:
            path = prefix + entry.name
            try:
                if is_hidden(entry.name):
                    if os.path.isdir(entry):
                        yield path, "folder"
                elif entry.is_file():
                    yield path, "file"
                elif not entry.is_dir():
                    gone = not os.path.exists(entry)
                    yield path, "It is a link to nothing." if gone else "It is a pipe, a socket or a device."
                elif (identity := (entry.stat().st_dev, entry.stat().st_ino)) in above:
                    yield path, "It is a link to a folder that holds it."
                elif visits.get(identity, 0) >= _MAX_VISITS:
                    yield path, f"It is a link to a folder that was listed {_MAX_VISITS} times already."
                else:
                    visits[identity] = visits.get(identity, 0) + 1
                    waiting.append((f"{path}/", (*above, identity)))
                    yield path, "folder"
            except OSError as error:
                yield path, f"It cannot be read: {error.strerror}."
