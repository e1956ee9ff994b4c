"""`gradward audit`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer

from gradward._cli.groups import Group
from gradward._cli.options import AllowMissing, Heads, Json, Keys, Run
from gradward._cli.output import FAILED, print_json, print_lines

if TYPE_CHECKING:
    from gradward._evidence.audit import Verification

_MOST_SHOWN = 20

audit = Group("audit", "Check a run's audit log.")


@audit.command()
def verify(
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
    from gradward._evidence import audit as _audit

    result = _audit.verify(run, key or (), heads or (), allow_missing)
    if as_json:
        print_json(result.document())
    else:
        print_lines(_told(result))
    if not result.ok:
        raise typer.Exit(FAILED)


def _told(result: "Verification") -> Iterator[str]:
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
