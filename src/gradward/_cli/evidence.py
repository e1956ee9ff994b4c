"""`gradward audit` and `gradward report`: verify a run's audit log, and say what happened in it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradward._cli.groups import Group
from gradward._cli.options import Json, Keys, argument, check_out, option
from gradward._cli.output import FAILED, print_result, say

if TYPE_CHECKING:
    from gradward._evidence import Verification


Run = Annotated[Path, argument("RUN", "The job's run_dir.")]
Heads = Annotated[
    list[Path] | None, option("PATH", "Heads kept elsewhere: a folder or a file. Repeat it for several.")
]
AllowMissing = Annotated[
    bool, typer.Option("--allow-missing", help="Pass though some ranks' logs are on other hosts.")
]
_MOST_SHOWN = 20

audit = Group("audit", "Check a run's audit log.")


@audit.command("verify")
def verify_logs(
    run: Run,
    key: Keys = None,
    heads: Heads = None,
    allow_missing: AllowMissing = False,
    as_json: Json = False,
) -> None:
    """Check that no record was edited, moved, added or removed, and that the ranks' logs agree.

    Exits with 1 if not, and names the first bad record. A crash, or a job that is still running, passes.
    Only --key or --heads shows who wrote the log: without them it is unauthenticated.
    """
    from gradward._evidence import verify

    result = verify(run, key or (), heads or (), allow_missing)
    print_result(as_json, result.document(), _verification_lines(result), ok=result.ok)


def _verification_lines(result: "Verification") -> Iterator[str]:
    if not result.ok or result.authenticated:
        yield f"{'OK' if result.ok else 'FAILED'} ({result.verdict}). {result.summary}"
    else:
        yield f"UNAUTHENTICATED{f' ({result.status})' * (result.status != 'intact')}. {result.summary}"
    yield from _section("Problems", [problem.message for problem in result.problems])
    logs = [
        f"{log['name']}: {log['status']}{', outvoted' if log['outvoted'] else ''}, good records: "
        f"{log['records'] - log['missing']:,}, {_keys(log['keys'])}"
        for log in result.document()["logs"]
    ]
    yield from _section("Logs", logs)
    yield from _section("Notes", result.notes)
    yield ""
    if result.ok and not result.authenticated:
        yield "Without --key KEY.pub, a log that was rewritten whole under another key would pass."
        yield "To have a key or heads to check against, give the job audit_key or heads_dir, outside run_dir."
    if result.heads_checked:
        yield f"Kept heads that agree with the logs: {result.heads_checked:,}."
    else:
        yield "No head kept elsewhere (--heads) vouches for it, so an older copy of the folder would pass."


def _keys(keys: Sequence[str]) -> str:
    return f"key {keys[0]}" if len(keys) == 1 else f"{len(keys)} keys"


def _section(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"\n{title}"
        yield from (f"  {item}" for item in items[:_MOST_SHOWN])
    if len(items) > _MOST_SHOWN:
        yield f"  and {len(items) - _MOST_SHOWN:,} more, which --json lists"


def report(
    run: Run,
    out: Annotated[
        Path | None, option("PATH", "A file that ends in .html, or a folder. By default, RUN.")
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
    from gradward._evidence import destination, write_report

    if out or run.is_dir():
        page = destination(run, out)
        check_out(page.parent, page.name)
    written = write_report(run, out, key or (), heads or (), allow_missing)
    lines = [f"{question} {one.short}. {one.detail}".strip() for _, question, one in written.asked]
    lines += [f"Left out. {written.left_out}"] * bool(written.left_out)
    lines += [f"Attestation. {written.attestation}"] * bool(written.attestation)
    lines += ["What should I do now?", *(f"  - {step}" for step in written.advice)]
    print_result(as_json, written.document(), [*lines, f"Audit log: {written.verification.summary}"])
    say(f"Saved {written.path}")
    if not written.verification.ok:
        raise typer.Exit(FAILED)
