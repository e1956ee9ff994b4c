"""Measures what a worker runs, as one digest of its code and one of its packages, and checks the result."""

import base64
import csv
import functools
import hashlib
import json
import os
import re
import site
import sys
import sysconfig
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.files import digest_of
from gradward._base.text import printable
from gradward._server.attestation.messages import SELF_REPORTED, Message, digest_field, list_field, malformed

PARTS = ("code", "packages")
MOST_CHANGES = 5
LONGEST_NAME = 120
# By ending, so that nothing that a job writes is counted. Not .pth, which here is a checkpoint.
_CODE_SUFFIXES = (
    ".py",
    ".pyc",
    ".pyx",
    ".so",
    ".pyd",
    ".dylib",
    ".sh",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".cuh",
    ".h",
)
# Where tools keep copies of code, or code that they generate.
_OUTPUTS = re.compile(
    r"__pycache__|site-packages|node_modules|wandb|mlruns|lightning_logs|torch_compile_debug"
    r"|torchinductor_.*|(tmp-)?checkpoint[-_]\d+"
)
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_SHARED = ("/", "/home", "/Users", "/tmp", "/usr/bin", "/usr/local/bin")
MOST_FILES = 20_000
MOST_ENTRIES = 500_000
_PACKAGE_CODE = re.compile(r"\.(py|pth|pyd|dylib|so[.\d]*)$")
# An editable install's pointer holds a path of this machine, and so does the first line of a script.
_LOCAL = ("../", "/", "__editable__", "_editable_")


@dataclass(frozen=True)
class Measurement:
    """The digest of each file of code and each installed package, and the two digests that sum them up."""

    files: Mapping[str, str]
    installed: Mapping[str, str]

    @property
    def code(self) -> str:
        return _listing_digest("code", self.files)

    @property
    def packages(self) -> str:
        return _listing_digest("packages", self.installed)


def measure(code: Path | None = None) -> Measurement:
    """Measure a folder or a file, by default the running script's folder, and this Python's packages."""
    return Measurement(code_digests(_code_path(code)), package_digests())


class Measurer:
    """Measures a worker afresh for each attestation.

    It remembers the first measurement, so that a refusal can say what has changed since.
    """

    def __init__(self, code: Path | None) -> None:
        self._code = _code_path(code)
        self._first: Measurement | None = None

    def claim(self) -> dict[str, object]:
        now = measure(self._code)
        first = self._first = self._first or now
        changed = _changed(first.files, now.files) + _changed(first.installed, now.installed)
        return {
            "code": now.code,
            "packages": now.packages,
            "changed": [name[-LONGEST_NAME:] for name in changed[:MOST_CHANGES]],
        }


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ after.items()})


def _listing_digest(part: str, listing: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps([f"gradward {part} 1", listing], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class AllowList:
    """The code and package digests that a policy allows."""

    code: frozenset[str]
    packages: frozenset[str]

    def check(self, evidence: Message, kind: str) -> str:
        """The measurement in `evidence`, if it is allowed."""
        claimed = {part: digest_field(evidence.get(part), part).hex() for part in PARTS}
        changed = list_field(evidence.get("changed"), "changed", MOST_CHANGES)
        if not all(isinstance(name, str) and len(name) <= LONGEST_NAME for name in changed):
            raise malformed("changed is not a list of short names")
        wrong = [part for part in PARTS if claimed[part] not in getattr(self, part)]
        if not wrong:
            return ":".join(claimed.values())
        label = f"{SELF_REPORTED} " * (kind == SELF_REPORTED)
        said = [
            f"The {label}measurement of the worker's {part}, {claimed[part]}, is not in attestation.{part}."
            for part in wrong
        ]
        if changed:
            said.append(f"It says that these changed as it ran: {printable(', '.join(changed))}.")
        said.append(
            "If the change is meant, add the new value to job.toml; if not, restore the worker. "
            "`gradward attest measure --json` lists each file and package, to compare with a good machine."
        )
        raise RefusedError(" ".join(said), f"{wrong[0]}-changed")


def is_shared(folder: Path) -> bool:
    """Whether a folder holds much besides one project."""
    places = (os.path.expanduser("~"), tempfile.gettempdir(), sysconfig.get_path("scripts"), *_SHARED)
    return any(Path(place).resolve() == folder for place in places)


def _code_path(code: Path | None) -> Path:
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
            return {_portable_name(code.name): digest_of(code)[0]}
        files = list(_walk(code))
        found = {_portable_name(file.relative_to(code).as_posix()): digest_of(file)[0] for file in files}
    except OSError as error:
        raise ConfigError(
            f"Cannot measure the code at {printable(error.filename or code)}: {error.strerror}. "
            "Name a readable folder or file."
        ) from None
    if not found:
        raise ConfigError(f"There is no code in {printable(code)}. Name the folder of the worker's script.")
    return found


def _portable_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _walk(root: Path) -> Iterator[Path]:
    waiting, entries, files = [(root, {root.resolve()})], 0, 0
    while waiting:
        folder, above = waiting.pop()
        for entry in _entries(folder):
            entries += 1
            if entry.name.startswith("."):
                continue
            if entry.name.endswith(_CODE_SUFFIXES) and os.path.isfile(entry):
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


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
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
    return not linked or any(each.name.endswith(".py") for each in _entries(Path(entry)))


def package_folders() -> list[str]:
    """Not `sys.path`, which depends on how Python was started and grows as libraries are imported."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    extra = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    return [*extra, *user, *site.getsitepackages()]


def package_digests() -> dict[str, str]:
    """`VERSION DIGEST` by name. Of two with one name, the one that an import finds."""
    found = {"python": f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"}
    for info in _installed():
        name, _, version = info.stem.partition("-")
        name = re.sub(r"[_.]+", "-", name).lower()
        if name not in found:
            found[name] = f"{version.partition('-')[0]} {_package_digest(info)}"
    return found


def _installed() -> Iterator[Path]:
    system = site.getsitepackages()
    for folder in package_folders():
        yield from sorted(Path(folder).glob("*.dist-info"))
        if folder in system:  # Elsewhere it is left over from a build.
            yield from sorted(Path(folder).glob("*.egg-info"))


def _package_digest(info: Path) -> str:
    """The installer's own digests stand for files untouched since, or this would read gigabytes."""
    whole, folder = hashlib.sha256(), f"{info.parent}/"
    try:
        installed = (info / "RECORD").stat().st_mtime_ns
        rows, as_recorded = _record(info, installed)
    except (OSError, csv.Error):
        return "unrecorded"
    for name, recorded, size in rows:
        now = recorded if as_recorded else _current_digest(folder + name, recorded, size, installed)
        whole.update(f"{name}\0{now}\n".encode())
    return whole.hexdigest()


@functools.lru_cache(maxsize=2048)
def _record(info: Path, _written: int) -> tuple[list[tuple[str, str, str]], bool]:
    """A package's files of code, and whether its installer changes them without changing the record."""
    editable = '"editable":true' in _read_text(info / "direct_url.json").replace(" ", "")
    rows = [
        (row[0], row[1], row[2])
        for row in csv.reader(_read_text(info / "RECORD").splitlines())
        if len(row) == 3 and _PACKAGE_CODE.search(row[0]) and not row[0].startswith(_LOCAL)
    ]
    return [] if editable else sorted(rows), _read_text(info / "INSTALLER").strip() == "conda"


def _read_text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _current_digest(path: str, recorded: str, size: str, installed: int) -> str:
    try:
        status = os.stat(path)
        if status.st_mtime_ns <= installed and str(status.st_size) == size:
            return recorded
        return _record_digest(path, status.st_ctime_ns, status.st_size)
    except OSError:
        return "missing"


@functools.lru_cache(maxsize=65_536)
def _record_digest(path: str, _changed: int, _size: int) -> str:
    """The file's digest, as a RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest_of(Path(path))[0])).decode().rstrip("=")
