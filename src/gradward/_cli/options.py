"""Declares flags and arguments, and holds those that commands share, so that a name has one meaning."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from gradward._base.errors import ConfigError, explaining_os_errors


def option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """A flag that takes a value. Without `names` it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, option("N", "Fixes the random choices.", min=0, max=2**32 - 1)]
DataDir = Annotated[Path | None, option("FOLDER", "A folder with Fashion-MNIST's IDX files.")]
KEYS = option("KEY.pub", "A public key that may have signed. Repeat it for several.")
Keys = Annotated[list[Path] | None, KEYS]


def check_out(folder: Path, *files: str) -> None:
    """Refuse before the work if `files` could not be saved in `folder` after it. Nothing is created."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    with explaining_os_errors(f"Cannot write in {folder}", "Choose another --out."):
        tempfile.TemporaryFile(dir=nearest).close()
    for name in files:
        if os.path.isdir(folder / name):
            raise ConfigError(f"{folder / name} is a folder. Move it, or choose another --out.")
