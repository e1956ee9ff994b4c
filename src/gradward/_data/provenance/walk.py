"""Finds every file in a folder, and never waits on a pipe or goes round a loop."""

import errno
import operator
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.provenance.ignoring import Ignored
from gradward._data.provenance.names import canonical

_MOST_VISITS = 100  # Links can reach one folder by a number of ways that doubles with each level.
_NAME = operator.attrgetter("name")
_HUB_SNAPSHOT = re.compile(r"(.*/(?:models|datasets|spaces)--[^/]+)/snapshots(?:/.*)?")


class Walk:
    """Iterating yields the real path of each regular file, and fills the attributes.

    `names` has the files' canonical relative paths, in the same order. `problems` has a cause by name.
    """

    def __init__(self, root: Path, ignored: Ignored | None = None, allow: Iterable[Path] = ()) -> None:
        self.names: list[str] = []
        self.empty_folders: list[str] = []
        self.problems: dict[str, str] = {}
        self._root = os.path.realpath(root)
        self._allowed = [self._root]
        for folder in allow:
            if not os.path.isdir(folder):
                raise ConfigError(f"There is no folder {printable(folder)}, which --allow-root names.")
            self._allowed.append(os.path.realpath(folder))
        if snapshot := _HUB_SNAPSHOT.fullmatch(Path(self._root).as_posix()):
            self._allowed.append(str(Path(snapshot[1], "blobs")))
        self._ignored = ignored

    def __iter__(self) -> Iterator[str]:
        visits: Counter[str] = Counter()
        waiting: list[tuple[str, tuple[str, ...]]] = [("", (self._root,))]
        while waiting:
            prefix, trail = waiting.pop()
            for name, entry in self._entries(prefix, trail[-1]):
                path = entry.path
                try:
                    if entry.is_file(follow_symlinks=False):
                        mode = stat.S_IFREG
                    else:
                        mode = entry.stat().st_mode
                        path = os.path.realpath(path) if entry.is_symlink() else path
                except OSError as error:
                    self.problems[name] = _why_unreachable(error)
                    continue
                if path is not entry.path and not any(inside(path, root) for root in self._allowed):
                    self.problems[name] = (
                        f"It is a link to {printable(path)}, outside the folder. If that is meant, name a "
                        "folder that holds it with --allow-root."
                    )
                elif stat.S_ISREG(mode):
                    self.names.append(name)
                    yield path
                elif not stat.S_ISDIR(mode):
                    self.problems[name] = "It is a pipe, a socket or a device."
                elif any(inside(above, path) for above in trail):
                    self.problems[name] = "It is a link to a folder that holds it."
                elif visits[path] >= _MOST_VISITS:
                    self.problems[name] = f"Links lead to this folder more than {_MOST_VISITS} times."
                else:
                    visits[path] += 1
                    waiting.append((f"{name}/", (*trail, path)))

    def _entries(self, prefix: str, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        seen: set[str] = set()
        try:
            with os.scandir(folder) as entries:
                for entry in sorted(entries, key=_NAME):  # Sorted names are quicker to write out.
                    name = prefix + canonical(entry.name)
                    if self._ignored and self._ignored(name, os.path.isdir(entry)):
                        continue
                    if name in seen:
                        self.problems[name] = (
                            "Two entries have this name, in different Unicode forms, so they would collide "
                            "on macOS. Rename one."
                        )
                    else:
                        seen.add(name)
                        yield name, entry
        except OSError as error:
            if not prefix:
                raise ConfigError(f"Cannot read the folder {printable(folder)}: {error.strerror}.") from None
            self.problems[prefix[:-1]] = f"The folder cannot be read: {error.strerror}."
        else:
            if prefix and not seen:
                self.empty_folders.append(prefix[:-1])


def inside(path: str, folder: str) -> bool:
    """Whether the one real path is the other, or lies below it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def _why_unreachable(error: OSError) -> str:
    if error.errno == errno.ELOOP:
        return "It is a link that leads back to itself."
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return "It is a link to nothing."
    return f"It cannot be read: {error.strerror}."
