"""`gradward report`."""

from pathlib import Path
from typing import Annotated

import typer

from gradward._cli.options import AllowMissing, Heads, Json, Keys, Run, check_out
from gradward._cli.output import FAILED, print_json, print_lines, say


def report(
    run: Run,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A file that ends in .html, or a folder. By default, RUN."),
    ] = None,
    key: Keys = None,
    heads: Heads = None,
    allow_missing: AllowMissing = False,
    as_json: Json = False,
) -> None:
    """Write one page that says what happened in a run, also while it goes on.

    Exits with 1 if the audit log does not verify. The page is written all the same.
    The exit code is not an answer: a named worker, "Cannot tell" and an unauthenticated log give 0.
    """
    from gradward._evidence.report import destination, write_report

    if out or run.is_dir():
        page = destination(run, out)
        check_out(page.parent, page.name)
    written = write_report(run, out, key or (), heads or (), allow_missing)
    if as_json:
        print_json(written.document())
    else:
        lines = [f"{question} {one.short}. {one.detail}".strip() for _, question, one in written.asked]
        lines += [f"Left out. {written.left_out}"] * bool(written.left_out)
        lines += ["What should I do now?", *(f"  - {step}" for step in written.advice)]
        print_lines([*lines, f"Audit log: {written.verification.summary}"])
    say(f"Saved {written.path}")
    if not written.verification.ok:
        raise typer.Exit(FAILED)
