"""The checkpoint to return to."""

import os
from pathlib import Path

from gradward._base.files import digest_of
from gradward._evidence.report.history import History
from gradward._evidence.report.incidents import Lineage, lasting
from gradward._evidence.report.stretch import Entry

_MOST_HASHED = 2**30


def clean_checkpoint(history: History, lineage: Lineage, before: int) -> Entry | None:
    """The latest of the model's checkpoints up to that step that has not been overwritten since.

    One that is on this machine goes first.
    """
    holds = {entry.path: (entry.step, entry.sha256) for _, entry in history.entries("checkpoint")}
    noted = lasting(history, lineage, "checkpoint")
    clean = [each for each in noted if each.step <= before and holds[each.path] == (each.step, each.sha256)]
    clean.sort(key=lambda entry: (os.path.exists(entry.path), entry.step, entry.path), reverse=True)
    return next((entry for entry in clean if not _changed(entry)), None)


def _changed(checkpoint: Entry) -> bool:
    """False if that cannot be told quickly, as for a folder."""
    try:
        path = Path(checkpoint.path)
        small = checkpoint.sha256 and path.is_file() and path.stat().st_size <= _MOST_HASHED
        return bool(small) and digest_of(path)[0] != checkpoint.sha256
    except (OSError, ValueError):
        return False
