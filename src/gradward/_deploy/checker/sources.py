"""Finds the files that matter in a folder, and reads them without trusting what they are."""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradward._base.files import decoded, without_waiting
from gradward._deploy.checker.context import CheckContext, shortened

MOST_ENTRIES, LARGEST, LARGEST_NOTEBOOK = 500_000, 4 << 20, 64 << 20
# On Windows every file's mode says that anyone may read it.
HAS_MODES, NO_MODES = hasattr(os, "getuid"), "the access control lists of Windows are not read"
_START = 4096
_CACHES = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".hypothesis"}
_INSTALLED = {"node_modules", "site-packages", "dist-packages", ".tox", ".nox"}
_NAMES = {
    "python": r".*\.pyw?",
    "notebook": r".*\.ipynb",
    "yaml": r".*\.ya?ml(\.(j2|jinja2?|tpl|tmpl|template))?",
    "shell": r".*\.(sh|bash|[kz]sh|slu?rm|sl|s?batch|srun|job|[bq]?sub|pbs|lsf|sge)|\.envrc|(gnu)?makefile",
    "": r".*\.(md|rst|html|dockerignore|pyc)",
    "dockerfile": r"(docker|container)file([.\-_].*)?|.*\.(docker|container)file",
    "dotenv": r"\.env(\..*)?|.*\.env",
    "requirements": r".*(requirements|constraints).*\.txt|reqs\.txt|requirements.*\.lock",
    "toml": r".*\.toml|(uv|poetry|pdm)\.lock|pipfile",
    "setup": r"setup\.cfg",
    "pipenv": r"pipfile\.lock",
    "other_requirements": r"pixi\.lock",
    "key": r".*\.(pem|key|crt|cer|cert|der|conf)",
}
_OF_A_PROJECT = re.compile(r"\.env|pyproject\.toml|(uv|poetry|pdm)\.lock|Pipfile|environment\.ya?ml")
_KINDS = re.compile("|".join(f"(?P<{kind or 'none'}>{names})" for kind, names in _NAMES.items()), re.DOTALL)


class UnreadableError(Exception):
    """A file cannot be examined. The message is a clause that follows "Not examined: "."""

    def __init__(self, why: str, line: int | None = None) -> None:
        super().__init__(why)
        self.line = line


@dataclass(frozen=True)
class SourceFile:
    """A file to check. `name` is how the report calls it, and `kind` chooses its reader."""

    path: Path
    name: str
    kind: str

    def text(self) -> str:
        """The decoded content, with every line ending in a line feed."""
        data = read(self.path, LARGEST_NOTEBOOK if self.kind == "notebook" else LARGEST)
        text = decoded(data, "replace")
        if "\0" in text:
            raise UnreadableError("it is not text in UTF-8, or in UTF-16 with a byte order mark")
        return re.sub(r"\r\n?", "\n", text)


def read(path: Path, most: int = LARGEST, whole: bool = True) -> bytes:
    """At most `most` bytes of a regular file. With `whole`, a longer one is unreadable."""
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise UnreadableError("it is not a regular file")
        if whole and status.st_size > most:
            raise UnreadableError(f"it is over the limit of {most >> 20} MiB")
        # If a pipe has taken its place since, this still does not wait.
        with open(path, "rb", opener=without_waiting) as file:
            return file.read(most) or b""
    except (OSError, ValueError) as error:
        raise UnreadableError(f"it cannot be read ({getattr(error, 'strerror', error)})") from None


def kind_of(path: Path, guess: bool = False) -> str | None:
    """A file's kind by its name, or by its first bytes if it has no suffix, is JSON, or `guess` is set."""
    if found := _KINDS.fullmatch(path.name.lower()):
        return None if found.lastgroup == "none" else found.lastgroup
    if path.suffix == ".txt" and (guess or path.parent.name == "requirements"):
        return "requirements"
    if path.suffix not in ("", ".json") and not guess:
        return None
    if not os.path.isfile(path):
        return None
    start = read(path, _START, whole=False)
    if found := re.match(r"#!.*?\b(?:(python)|(?:ba|z|da|k)?sh\b)", start.decode("latin-1")):
        return "python" if found[1] else "shell"
    if start.lstrip().startswith(b"-----BEGIN"):
        return "key"
    manifest = b'"apiVersion"' in start and b'"kind"' in start
    return "yaml" if manifest or (guess and b"apiVersion" in start) else None


def source_of(context: CheckContext, path: Path, guess: bool = False) -> SourceFile | None:
    try:
        kind = kind_of(path, guess)
    except UnreadableError as why:
        context.unreadable(context.name_of(path), str(why))
        return None
    return SourceFile(path, context.name_of(path), kind) if kind else None


def walk(context: CheckContext) -> Iterator[SourceFile]:
    """The files to check, breadth first, so that a huge data set reaches the limit only after the code."""
    folders, left, real = deque([context.root]), MOST_ENTRIES, os.path.realpath(context.root)
    while folders:
        folder, entries = folders.popleft(), []
        try:
            with os.scandir(folder) as listing:
                entries = [entry for _, entry in zip(range(left + 1), listing, strict=False)]
        except OSError as error:
            context.unreadable(context.name_of(folder), f"the folder cannot be read ({error.strerror})")
        if (left := left - len(entries)) < 0:
            why = f"this folder and those after it, since the limit is {MOST_ENTRIES:,} files"
            context.unreadable(context.name_of(folder), why, fix="Check the code's own folder.")
            return
        for entry in sorted(entries, key=lambda entry: entry.name):
            path = Path(entry.path)
            if not (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):
                if source := source_of(context, path):
                    yield source
            elif entry.name in _CACHES or re.fullmatch(r"\.\w+_cache", entry.name):
                continue
            elif entry.name in _INSTALLED or _is_virtual_environment(path):
                context.skip(context.name_of(path), "it holds installed packages")
            elif not entry.is_symlink():
                folders.append(path)
            elif not Path(os.path.realpath(path)).is_relative_to(real):
                context.skip(context.name_of(path), "it is a link to a folder outside")


def related_files(context: CheckContext, script: SourceFile) -> Iterator[SourceFile]:
    """What lies beside a script and belongs to it: requirements, .env, and files that name it."""
    try:
        names = sorted(os.listdir(context.root))
    except OSError as error:
        context.unreadable(".", f"the folder of the script cannot be read ({error.strerror})")
        return
    others, named = [], re.compile(rf"(?<![\w.-]){re.escape(script.path.name)}\b")
    for path in (context.root / name for name in names if _KINDS.fullmatch(name.lower())):
        if (source := source_of(context, path)) is None:
            continue
        if source.kind in ("requirements", "setup", "pipenv") or _OF_A_PROJECT.fullmatch(path.name):
            yield source
        elif source.kind in ("shell", "dockerfile", "yaml"):
            try:
                if named.search(source.text()):
                    yield source
                else:
                    others.append(source.name)
            except UnreadableError as why:
                context.unreadable(source.name, str(why))
    if others:
        context.skip(shortened(", ".join(others)), "the script is not named there. Check the whole folder")


def _is_virtual_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")
