"""`gradward check`."""

from pathlib import Path
from typing import Annotated

import typer

from gradward._base.errors import ConfigError
from gradward._cli.options import Json, Keys
from gradward._cli.output import FAILED, print_json, print_lines


def check(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A training script, or a project's folder.")],
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The job's size. By default, that of its largest launch."),
    ] = None,
    manifest: Annotated[
        Path | None, typer.Option(metavar="M", help="A manifest of PATH, from `gradward data sign`.")
    ] = None,
    key: Keys = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not send the pinned requirements to pip-audit's service.")
    ] = False,
    fail_on: Annotated[
        str, typer.Option(metavar="SEVERITY", help="The least that fails: high, medium or low.")
    ] = "medium",
    as_json: Json = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print the result as SARIF 2.1.0.")] = False,
) -> None:
    """Say where a job is exposed: its code, channels, topology, dependencies and containers.

    Nothing in PATH is run. Exits with 1 if a finding is of the severity that fails or worse, or if a file
    could not be read or the vulnerabilities could not be looked up.
    """
    from gradward._deploy.checker import as_sarif, run_checks

    if as_json and sarif:
        raise ConfigError("Standard output holds one document. Give --json or --sarif, not both.")
    report = run_checks(path, fail_on, manifest, key or (), workers, offline=offline)
    if as_json or sarif:
        print_json(as_sarif(report) if sarif else report)
    else:
        print_lines([str(report).lstrip("\n")])
    if not report["ok"]:
        raise typer.Exit(FAILED)
