"""What a folder, or one file, holds now."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.provenance.hashing import Progress, hash_files
from gradward._data.provenance.ignoring import Ignored
from gradward._data.provenance.names import canonical
from gradward._data.provenance.walk import Walk, inside


@dataclass(frozen=True)
class Snapshot:
    """`files` has a digest by name, and `problems` a cause for each name that has no digest."""

    files: dict[str, str]
    empty_folders: list[str]
    problems: dict[str, str]
    size: int


def kind_of(path: Path) -> str:
    if os.path.isdir(path):
        return "folder"
    if os.path.isfile(path):
        return "file"
    raise ConfigError(f"There is no folder or regular file {printable(path)}.")


def take_snapshot(
    path: Path, ignored: Ignored | None = None, allow: Iterable[Path] = (), progress: Progress | None = None
) -> Snapshot:
    if kind_of(path) == "file":
        hashed = hash_files([os.path.realpath(path)], progress)
        names, empty_folders, problems = [canonical(path.name)], [], {}
    else:
        hashed = hash_files(walk := Walk(path, ignored, allow), progress)
        names, empty_folders, problems = walk.names, walk.empty_folders, walk.problems
    files = dict(zip(names, hashed.digests, strict=True))
    problems |= {names[at]: cause for at, cause in hashed.failures.items()}
    for name in problems:
        files.pop(name, None)
    return Snapshot(files, sorted(empty_folders), dict(sorted(problems.items())), hashed.size)


def name_within(path: Path, folder: Path) -> str | None:
    """The name that `path` has in a snapshot of `folder`, if it lies there."""
    real, root = os.path.realpath(path), os.path.realpath(folder)
    return canonical(Path(real).relative_to(root).as_posix()) if real != root and inside(real, root) else None
