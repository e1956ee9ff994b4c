"""`gradward keygen` and `gradward data`: sign data and code, and verify where they came from."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from gradward._base.text import printable
from gradward._cli.groups import Group
from gradward._cli.options import KEYS, Json, Keys, argument, option
from gradward._cli.output import print_result
from gradward._cli.scan import scan_data

data = Group("data", "Prove where data came from, and find what is wrong with it.")

_Target = Annotated[Path, argument("DIR", "A folder of data or code, or one file.")]
_Roots = Annotated[
    list[Path] | None, option("FOLDER", "Follow links into this folder too. Repeat it for several.")
]


def keygen(
    key: Annotated[Path, argument("KEY", "The private key's file. It must not exist.")],
    as_json: Json = False,
) -> None:
    """Make a signing key: KEY for whoever signs, and KEY.pub for whoever verifies."""
    from gradward._base.signing import fingerprint, write_pair

    public_file, public = write_pair(key)
    document = {"private": str(key), "public": str(public_file), "fingerprint": fingerprint(public)}
    lines = [
        f"Private key: {printable(key)}  (keep it secret; for audit_key, or gradward data sign)",
        f"Public key:  {printable(public_file)}  (for gradward audit verify, or data verify)",
        f"Fingerprint: {fingerprint(public)}",
    ]
    print_result(as_json, document, lines)


@data.command()
def sign(
    path: _Target,
    key: Annotated[Path, option("KEY", "A private key from `gradward keygen`.", "--key")],
    out: Annotated[Path, option("M", "The manifest to write.")],
    source: Annotated[str | None, option("TEXT", "Where the data came from. By default, DIR's name.")] = None,
    step: Annotated[
        list[str] | None, option("NAME=CODE", "A preprocessing step, and its file or folder. In order.")
    ] = None,
    parent: Annotated[Path | None, option("M", "The manifest of the version before.")] = None,
    parent_key: Annotated[Path | None, option("KEY.pub", "The parent's key, if it is another.")] = None,
    ignore: Annotated[
        list[str] | None, option("PATTERN", "What to leave out, as in a .gitignore. Repeat it for several.")
    ] = None,
    allow_root: _Roots = None,
    as_json: Json = False,
) -> None:
    """Write a signed manifest of every file's digest.

    Exits with 1, and writes nothing, if anything in DIR cannot be hashed.
    """
    from gradward._data import sign_path

    with _rejection_fails(as_json), _progress() as progress:
        result = sign_path(
            path,
            key,
            out,
            source=source,
            steps=step or (),
            parent=parent,
            parent_key=parent_key,
            ignore=ignore or (),
            allow=allow_root or (),
            progress=progress,
        )
    print_result(as_json, result.document(), result.lines(), ok=not result.problems)


@data.command()
def verify(
    path: _Target,
    manifest: Annotated[Path, option("M", "The manifest from `gradward data sign`.")],
    key: Annotated[list[Path], KEYS],
    parent: Annotated[
        list[Path] | None, option("M", "An earlier manifest, to check the chain. Repeat it for several.")
    ] = None,
    allow_root: _Roots = None,
    as_json: Json = False,
) -> None:
    """Check the manifest's signature, then read every file.

    Exits with 1 if either fails, and names each file that was added, removed, moved or changed.
    """
    from gradward._data import verify_path

    with _rejection_fails(as_json), _progress() as progress:
        result = verify_path(
            path, manifest, key, parents=parent or (), allow=allow_root or (), progress=progress
        )
    print_result(as_json, result.document(), result.lines(), ok=result.ok)


@data.command()
def diff(
    old: Annotated[Path, argument("OLD", "The earlier manifest.")],
    new: Annotated[Path, argument("NEW", "The later manifest.")],
    key: Keys = None,
    as_json: Json = False,
) -> None:
    """Compare two manifests, without the data.

    Exits with 1 if their files differ.
    """
    from gradward._data import compare_manifests

    with _rejection_fails(as_json):
        document, lines = compare_manifests(old, new, key or ())
    print_result(as_json, document, lines, ok=document["ok"])


data.command("scan")(scan_data)


@contextmanager
def _rejection_fails(as_json: bool) -> Iterator[None]:
    from gradward._data import RejectedManifest

    try:
        yield
    except RejectedManifest as error:
        document = {"ok": False, "status": error.status, "message": str(error)}
        print_result(as_json, document, [f"FAILED. {error}"], ok=False)


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """On standard error, from the third second on: one line on a terminal, and a few in a log."""
    terminal, due = sys.stderr.isatty(), time.monotonic() + 2

    def show(done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (0.2 if terminal else 30)
            print(f"Hashed {done:,} of {total:,} files", end="\r" if terminal else "\n", file=sys.stderr)

    try:
        yield show
    finally:
        if terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
