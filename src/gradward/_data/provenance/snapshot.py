"""Which files a manifest covers, and their digests at this moment.

The meaning of the `ignore` patterns is part of the manifest's format. No library decides it, since an
upgrade must not change what a signature covers.
"""

import errno
import fnmatch
import operator
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.paths import canonical
from gradward._data.provenance.hashing import HashProgress, hash_files

IgnoreMatcher = Callable[[str, bool], bool]  # Takes a relative path, and whether it is a folder.

_PIECE = re.compile(r"\*+|\\.|\[[!^]?+[^/][^]/]*\]|.", re.DOTALL)

_MAX_VISITS = 100  # Links can reach one folder by a number of ways that doubles with each level.
_NAME = operator.attrgetter("name")
_HUB_SNAPSHOT = re.compile(r"(.*/(?:models|datasets|spaces)--[^/]+)/snapshots(?:/.*)?")


def gitignore_matcher(patterns: Sequence[str]) -> IgnoreMatcher | None:
    """Patterns as format 2 reads them, like a .gitignore: the last one that matches decides."""
    rules = [
        (_compile_pattern(each), each.endswith("/"), not each.startswith("!")) for each in reversed(patterns)
    ]

    def ignored(name: str, is_folder: bool) -> bool:
        for glob, only_folders, leaves_out in rules:
            if (is_folder or not only_folders) and glob.fullmatch(name):
                return leaves_out
        return False

    return ignored if rules else None


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    path = pattern.removeprefix("!").rstrip("/")
    *folders, last = path.removeprefix("./").lstrip("/").split("/") if "/" in path else ("**", path)
    parts = ["(?:.*/)?" if each == "**" else f"{_translate_glob(each)}/" for each in folders]
    try:
        return re.compile("".join(parts) + (".+" if last == "**" else _translate_glob(last)), re.DOTALL)
    except re.error:
        raise ConfigError(
            f"Cannot understand the pattern {printable(pattern)}. Write it as a line of a .gitignore."
        ) from None


def _translate_glob(glob: str) -> str:
    def translated(piece: str) -> str:
        if piece[0] in "*?":
            return "[^/]*" if piece[0] == "*" else "[^/]"
        if piece[0] == "[" and len(piece) > 1:
            return "(?!/)" + re.sub(r"^\[!", "[^", piece)
        return re.escape(piece[-1])

    return "".join(map(translated, _PIECE.findall(glob)))


def format_1_matcher(patterns: Sequence[str]) -> IgnoreMatcher | None:
    """Patterns as format 1 reads them: with a slash, `*` matches slashes too. A final slash is ignored."""
    expression = re.compile("|".join(map(_translate_format_1, patterns)))
    return (lambda name, _: bool(expression.match(name))) if patterns else None


def wider_in_format_1(patterns: Sequence[str]) -> list[str]:
    """The patterns that leave out more in format 1 than they would in a .gitignore."""
    return [each for each in patterns if "/" in each.rstrip("/") and "*" in each.rstrip("*/")]


def _translate_format_1(pattern: str) -> str:
    pattern = pattern.rstrip("/")
    if "/" in pattern:
        return fnmatch.translate(pattern.removeprefix("./").lstrip("/"))
    return r"(?s:.*/)?(?=[^/]*\Z)" + fnmatch.translate(pattern)


class _FolderWalk:
    """Finds every file in a folder, and never waits on a pipe or follows a loop of links.

    Iterating yields the real path of each regular file, and fills the attributes. `names` has the files'
    canonical relative paths, in the same order. `problems` has a cause by name.
    """

    def __init__(self, root: Path, ignored: IgnoreMatcher | None = None, allow: Iterable[Path] = ()) -> None:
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
                if path is not entry.path and not any(_is_within(path, root) for root in self._allowed):
                    self.problems[name] = (
                        f"It is a link to {printable(path)}, outside the folder. If that is meant, name a "
                        "folder that holds it with --allow-root."
                    )
                elif stat.S_ISREG(mode):
                    self.names.append(name)
                    yield path
                elif not stat.S_ISDIR(mode):
                    self.problems[name] = "It is a pipe, a socket or a device."
                elif any(_is_within(above, path) for above in trail):
                    self.problems[name] = "It is a link to a folder that holds it."
                elif visits[path] >= _MAX_VISITS:
                    self.problems[name] = f"Links lead to this folder more than {_MAX_VISITS} times."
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


def _is_within(path: str, folder: str) -> bool:
    """Whether the one real path is the other, or lies below it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def _why_unreachable(error: OSError) -> str:
    if error.errno == errno.ELOOP:
        return "It is a link that leads back to itself."
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return "It is a link to nothing."
    return f"It cannot be read: {error.strerror}."


@dataclass(frozen=True)
class Snapshot:
    """What a folder, or one file, holds now.

    `files` has a digest by name, and `problems` a cause for each name that has no digest.
    """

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
    path: Path,
    ignored: IgnoreMatcher | None = None,
    allow: Iterable[Path] = (),
    progress: HashProgress | None = None,
) -> Snapshot:
    if kind_of(path) == "file":
        hashed = hash_files([os.path.realpath(path)], progress)
        names, empty_folders, problems = [canonical(path.name)], [], {}
    else:
        hashed = hash_files(walk := _FolderWalk(path, ignored, allow), progress)
        names, empty_folders, problems = walk.names, walk.empty_folders, walk.problems
    files = dict(zip(names, hashed.digests, strict=True))
    problems |= {names[at]: cause for at, cause in hashed.failures.items()}
    for name in problems:
        files.pop(name, None)
    return Snapshot(files, sorted(empty_folders), dict(sorted(problems.items())), hashed.size)


def name_within(path: Path, folder: Path) -> str | None:
    """The name that `path` has in a snapshot of `folder`, if it lies there."""
    real, root = os.path.realpath(path), os.path.realpath(folder)
    if real == root or not _is_within(real, root):
        return None
    return canonical(Path(real).relative_to(root).as_posix())
