"""The folder in which a scan keeps its parts' results until it ends."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradward._base.errors import ConfigError

_OWN = ".gradward-work"  # Hidden, so that neither a scan nor a loader takes it for data.


@contextlib.contextmanager
def workspace(chosen: str | os.PathLike[str] | None) -> Iterator[Path]:
    """A folder inside the `chosen` one stays if the scan does not end, so that the next can resume."""
    if chosen is None:
        with tempfile.TemporaryDirectory(prefix="gradward-", ignore_cleanup_errors=True) as temporary:
            yield Path(temporary)
        return
    folder = Path(chosen).expanduser().absolute() / _OWN
    if os.path.isfile(folder.parent):
        raise ConfigError(f"{folder.parent} is a file. Give `work_dir` a folder.")
    yield folder
    # A scan that is killed now must not leave a part's result without its arrays.
    with contextlib.suppress(OSError):
        for result in list(folder.glob("part-*/*.json")):
            result.unlink()
    shutil.rmtree(folder, ignore_errors=True)
