"""`gradward report`."""

from pathlib import Path
from typing import Annotated

import typer

from gradward._cli.options import AllowMissing, Heads, Keys, Run
from gradward._cli.output import print_json, print_lines

_FAILED = 1


def report(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Where to write. By default, RUN/report.html.")
    ] = None,
    key: Keys = None,
    heads: Heads = None,
    allow_missing: AllowMissing = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answers as JSON.")] = False,
) -> None:
    """Write one page that says what happened in a run, also while it goes on.

    Exits with 1 if the audit log does not verify. The page is written all the same.
    """
    from gradward._report import write_report

    written = write_report(run, out, key or (), heads or (), allow_missing)
    if as_json:
        print_json(written.document())
    else:
        lines = [f"{question} {one.short}. {one.detail}".strip() for _, question, one in written.asked]
        lines += ["What should I do now?", *(f"  - {step}" for step in written.advice)]
        lines += [f"Audit log: {written.verification.summary}", f"Saved {written.document()['report']}"]
        print_lines(lines)
    if not written.verification.ok:
        raise typer.Exit(_FAILED)
