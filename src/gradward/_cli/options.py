"""What the commands that read a run's audit log have in common."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The job's run_dir.")]
Keys = Annotated[
    list[Path] | None,
    typer.Option(metavar="KEY.pub", help="A public key that may have signed. Repeat it for several."),
]
Heads = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Heads kept elsewhere: a folder or a file. May be repeated."),
]
AllowMissing = Annotated[
    bool, typer.Option("--allow-missing", help="Pass though some ranks' logs are on other hosts.")
]
