"""`gradward keygen` and `gradward data`: sign data and code, and verify where they came from."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from gradward._base.text import plural, printable
from gradward._cli.groups import Group
from gradward._cli.options import KEYS, Json, Keys, argument, option
from gradward._cli.output import FAILED, print_json, print_lines, print_result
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
    from gradward._data import describe_manifest, list_problems, sign_path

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
    if not (manifest := result.manifest):
        document = {"ok": False, "status": "problems", "problems": _problems(result.problems)}
        headline = "FAILED. Nothing was signed. Mend these, or leave them out with --ignore."
        print_result(as_json, document, [headline, *list_problems(result.problems)])
        raise typer.Exit(FAILED)
    document = {"ok": True, "status": "signed", "manifest": manifest.document(), "problems": []}
    headline = f"Signed {plural(len(manifest.files), 'file')}, {plural(result.size, 'byte')}."
    print_result(as_json, document, [headline, *describe_manifest(manifest)])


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
    from gradward._data import (
        count_changes,
        describe_manifest,
        list_changes,
        list_problems,
        verify_path,
    )

    with _rejection_fails(as_json), _progress() as progress:
        result = verify_path(
            path, manifest, key, parents=parent or (), allow=allow_root or (), progress=progress
        )
    if as_json:
        status = "verified" if result.ok else "differs" if result.changes else "problems"
        print_json(
            {"ok": result.ok, "status": status, "manifest": result.manifest.document()}
            | result.changes.document()
            | {"problems": _problems(result.problems), "notes": result.notes}
        )
    else:
        if result.ok:
            lines = [f"OK. The signature holds, and covers {plural(len(result.manifest.files), 'file')}."]
        else:
            counts = count_changes(result.changes, len(result.problems))
            lines = [f"FAILED. The signature holds, but the files differ from those signed: {counts}."]
            lines += [*list_changes(result.changes), *list_problems(result.problems), ""]
        print_lines([*lines, *describe_manifest(result.manifest), *result.notes])
    if not result.ok:
        raise typer.Exit(FAILED)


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
    from gradward._base.signing import load_public
    from gradward._data import (
        compare_files,
        compare_origins,
        count_changes,
        describe_manifest,
        list_changes,
        read_manifest,
    )

    keys = [load_public(file) for file in key] if key else None
    with _rejection_fails(as_json):
        before, after = read_manifest(old, keys), read_manifest(new, keys)
    changes, fields = compare_files(before.files, after.files), compare_origins(before.origin, after.origin)
    follows = after.origin.parent == before.digest
    if as_json:
        print_json(
            {"ok": not changes, "status": "differs" if changes else "same"}
            | changes.document()
            | {"fields": fields, "is_parent": follows, "old": before.document(), "new": after.document()}
        )
    else:
        lines = [f"The files differ: {count_changes(changes)}." if changes else "The files are the same."]
        lines += list_changes(changes)
        lines += [f"Also different: {', '.join(fields)}."] if fields else []
        lines += ["", "OLD", *describe_manifest(before), "NEW", *describe_manifest(after), ""]
        lines.append(f"OLD is {'' if follows else 'not '}the parent of NEW.")
        lines += [] if keys else ["Without --key KEY.pub, anybody could have signed these."]
        print_lines(lines)
    if changes:
        raise typer.Exit(FAILED)


data.command("scan")(scan_data)


def _problems(problems: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"path": name, "cause": cause} for name, cause in problems.items()]


@contextmanager
def _rejection_fails(as_json: bool) -> Iterator[None]:
    from gradward._data import RejectedManifest

    try:
        yield
    except RejectedManifest as error:
        document = {"ok": False, "status": error.status, "message": str(error)}
        print_result(as_json, document, [f"FAILED. {error}"])
        raise typer.Exit(FAILED) from None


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
