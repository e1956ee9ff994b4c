"""Loads and calls the user's own functions."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradward._base.errors import ConfigError, GradwardError, unknown


def load_function(name: str, folder: Path) -> tuple[ModuleType, Callable[..., Any]]:
    """What `module:function` means. The module is imported, so it runs."""
    module_name, _, function_name = name.rpartition(":")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    where = "the current directory" if folder == Path.cwd() else folder
    with blaming(f"Cannot import {module_name!r} from {where} or the Python path"):
        module = importlib.import_module(module_name.removesuffix(".py").removeprefix("./").replace("/", "."))
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        found = (key for key, value in vars(module).items() if callable(value) and not key.startswith("_"))
        raise unknown(f"function of {module_name}", function_name, found)
    return module, function


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn a failure of the user's code into one line that says which part failed, and where."""
    try:
        yield
    except GradwardError:
        raise
    except Exception as error:
        libraries = (
            str(Path(__file__).parents[1]),
            str(Path(sys.modules.get("torch", os).__file__ or "").parent),
            str(Path(os.__file__).parent),
            "<",
        )
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)
        ]
        where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise ConfigError(f"{what}: {type(error).__name__}: {error}{where}") from error
