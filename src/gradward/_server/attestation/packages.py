"""The installed packages: each one's version, and a digest of its code."""

import base64
import csv
import functools
import hashlib
import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from gradward._base.files import digest_of

_CODE = re.compile(r"\.(py|pth|pyd|dylib|so[.\d]*)$")
# An editable install's pointer holds a path of this machine, and so does the first line of a script.
_LOCAL = ("../", "/", "__editable__", "_editable_")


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
            found[name] = f"{version.partition('-')[0]} {_contents(info)}"
    return found


def _installed() -> Iterator[Path]:
    system = site.getsitepackages()
    for folder in package_folders():
        yield from sorted(Path(folder).glob("*.dist-info"))
        if folder in system:  # Elsewhere it is left over from a build.
            yield from sorted(Path(folder).glob("*.egg-info"))


def _contents(info: Path) -> str:
    """The installer's own digests stand for files untouched since, or this would read gigabytes."""
    whole, folder = hashlib.sha256(), f"{info.parent}/"
    try:
        installed = (info / "RECORD").stat().st_mtime_ns
        rows, as_recorded = _record(info, installed)
    except (OSError, csv.Error):
        return "unrecorded"
    for name, recorded, size in rows:
        now = recorded if as_recorded else _current(folder + name, recorded, size, installed)
        whole.update(f"{name}\0{now}\n".encode())
    return whole.hexdigest()


@functools.lru_cache(maxsize=2048)
def _record(info: Path, _written: int) -> tuple[list[tuple[str, str, str]], bool]:
    """A package's files of code, and whether its installer changes them without changing the record."""
    editable = '"editable":true' in _text(info / "direct_url.json").replace(" ", "")
    rows = [
        (row[0], row[1], row[2])
        for row in csv.reader(_text(info / "RECORD").splitlines())
        if len(row) == 3 and _CODE.search(row[0]) and not row[0].startswith(_LOCAL)
    ]
    return [] if editable else sorted(rows), _text(info / "INSTALLER").strip() == "conda"


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _current(path: str, recorded: str, size: str, installed: int) -> str:
    try:
        status = os.stat(path)
        if status.st_mtime_ns <= installed and str(status.st_size) == size:
            return recorded
        return _read(path, status.st_ctime_ns, status.st_size)
    except OSError:
        return "missing"


@functools.lru_cache(maxsize=65_536)
def _read(path: str, _changed: int, _size: int) -> str:
    """The file's digest, as a RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest_of(Path(path))[0])).decode().rstrip("=")
