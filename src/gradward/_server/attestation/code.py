"""Which files are a worker's code, and their digests."""

import os
import re
import sys
import sysconfig
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.files import digest_of
from gradward._base.text import printable

# By ending, so that nothing that a job writes is counted. Not .pth, which here is a checkpoint.
_CODE = (".py", ".pyc", ".pyx", ".so", ".pyd", ".dylib", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
# Where tools keep copies of code, or code that they generate.
_OUTPUTS = re.compile(
    r"__pycache__|site-packages|node_modules|wandb|mlruns|lightning_logs|torch_compile_debug"
    r"|torchinductor_.*|(tmp-)?checkpoint[-_]\d+"
)
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_SHARED = ("/", "/home", "/Users", "/tmp", "/usr/bin", "/usr/local/bin")
MOST_FILES = 20_000
MOST_ENTRIES = 500_000


def is_shared(folder: Path) -> bool:
    """Whether a folder holds much besides one project."""
    places = (os.path.expanduser("~"), tempfile.gettempdir(), sysconfig.get_path("scripts"), *_SHARED)
    return any(Path(place).resolve() == folder for place in places)


def located(code: Path | None) -> Path:
    """What to measure, as a path that a later change of directory leaves alone."""
    if code is not None:
        return Path(code).expanduser().absolute()
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script is None or not os.path.isfile(script):
        raise ConfigError("No script is running, so there is no code to measure. Pass code=FOLDER.")
    path = Path(script).resolve()
    return path if is_shared(path.parent) else path.parent


def code_digests(code: Path) -> dict[str, str]:
    """The SHA-256 of each file of code, by a name that is the same on every machine."""
    try:
        if not code.is_dir():
            code.stat()
            return {_portable(code.name): digest_of(code)[0]}
        files = list(_walk(code))
        found = {_portable(file.relative_to(code).as_posix()): digest_of(file)[0] for file in files}
    except OSError as error:
        raise ConfigError(
            f"Cannot measure the code at {printable(error.filename or code)}: {error.strerror}. "
            "Name a readable folder or file."
        ) from None
    if not found:
        raise ConfigError(f"There is no code in {printable(code)}. Name the folder of the worker's script.")
    return found


def _portable(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _walk(root: Path) -> Iterator[Path]:
    waiting, entries, files = [(root, {root.resolve()})], 0, 0
    while waiting:
        folder, above = waiting.pop()
        for entry in _listed(folder):
            entries += 1
            if entry.name.startswith("."):
                continue
            if entry.name.endswith(_CODE) and os.path.isfile(entry):
                files += 1
                yield Path(entry)
            elif _may_hold_code(entry) and (real := Path(entry).resolve()) not in above:
                waiting.append((Path(entry), above | {real}))
            if files > MOST_FILES or entries > MOST_ENTRIES:
                raise ConfigError(
                    f"{printable(root)} is too large to measure: the limits are {MOST_FILES:,} files of code "
                    f"among {MOST_ENTRIES:,} of any kind. Name a smaller folder, or put an empty file called "
                    "CACHEDIR.TAG in each folder of data."
                )


def _listed(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except (FileNotFoundError, PermissionError):
        # An old checkpoint that has just gone, or lost+found. Had it held code, the digest would show.
        return


def _may_hold_code(entry: os.DirEntry[str]) -> bool:
    linked = entry.is_symlink()
    if not (os.path.isdir(entry) if linked else entry.is_dir()):
        return False
    if os.path.exists(os.path.join(entry, "__init__.py")):  # It could stand in for a library of that name.
        return True
    if _OUTPUTS.fullmatch(entry.name) or any(os.path.exists(os.path.join(entry, each)) for each in _MARKERS):
        return False
    # Most links lead to data or scratch space.
    return not linked or any(each.name.endswith(".py") for each in _listed(Path(entry)))
