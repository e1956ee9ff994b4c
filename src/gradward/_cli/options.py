"""The flags that commands share: one name, one meaning."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gradward._base.errors import ConfigError

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the random choices.")]
DataDir = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="A folder with Fashion-MNIST's IDX files.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The job's run_dir.")]
KEYS = typer.Option(metavar="KEY.pub", help="A public key that may have signed. Repeat it for several.")
Keys = Annotated[list[Path] | None, KEYS]
Heads = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Heads kept elsewhere: a folder or a file. Repeat it for several."),
]
AllowMissing = Annotated[
    bool, typer.Option("--allow-missing", help="Pass though some ranks' logs are on other hosts.")
]


def check_out(folder: Path, *files: str) -> None:
    """Prove, before the work and without making anything, that `files` can be saved in `folder` after it."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"Cannot write in {folder}: {error.strerror}. Choose another --out.") from None
    for name in files:
        if os.path.isdir(folder / name):
            raise ConfigError(f"{folder / name} is a folder. Move it, or choose another --out.")
