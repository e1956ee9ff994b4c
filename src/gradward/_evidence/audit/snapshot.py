"""Takes a consistent snapshot of a run's logs, while their writers may be going on.

Whole lines never change. So a snapshot is a head, and then where the log's whole lines ended.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.files import read_at
from gradward._base.text import printable
from gradward._evidence.audit import files, heads, locks
from gradward._evidence.audit.rotation import LogFiles, find_files

MOST_LOGS = 1000
_PAUSE = 0.01
_TRIES = 100


@dataclass(frozen=True)
class LogSnapshot:
    """One log's head and files at one moment. `head_text` and `log` are None for a file that is not there."""

    path: Path
    running: bool
    head_text: bytes | None
    head: heads.Head | None
    log: LogFiles | None = None
    unreadable: str | None = None


def take_snapshots(folder: Path) -> list[LogSnapshot]:
    """Looks again if an attempt began meanwhile, or one log could show steps of it that another lacks."""
    for _ in range(_TRIES):
        snapshots = [_snapshot(folder / name) for name in _names(folder)]
        after = [(name, _attempt(_read_head(folder / name)[1])) for name in _names(folder)]
        if after == [(snapshot.path.name, _attempt(snapshot.head)) for snapshot in snapshots]:
            break
    # A writer creates an empty head file first, so one alone is treated as no log.
    return [snapshot for snapshot in snapshots if snapshot.head_text or snapshot.log or snapshot.unreadable]


def _attempt(head: heads.Head | None) -> tuple[str, bool] | None:
    return head and (head.attempt, head.records > 0)


def _names(folder: Path) -> list[str]:
    with explaining_os_errors(f"Cannot read the run folder {printable(folder)}", "Give the job's run_dir."):
        found = [name for name in os.listdir(folder) if name.startswith("audit")]
    names = {name.rpartition(".")[0] + ".jsonl" for name in found if name.endswith((".jsonl", ".head"))}
    if len(names) > MOST_LOGS:
        raise ConfigError(f"{printable(folder)} has over {MOST_LOGS} audit logs. Give one job's run_dir.")
    return sorted(names, key=lambda name: (len(name), name))


def _snapshot(path: Path) -> LogSnapshot:
    running = locks.has_writer(path)
    text, head = _read_head(path)
    try:
        log = find_files(path)
        # Seen from another host, a network file system may show the head a moment before the lines.
        for _ in range(_TRIES if running and head else 0):
            if head and log.end < head.size:
                time.sleep(_PAUSE)
                log = find_files(path)
    except FileNotFoundError:
        return LogSnapshot(path, running, text, head)
    except PermissionError as error:
        raise _forbidden(error) from None
    except OSError as error:
        return LogSnapshot(path, running, text, head, unreadable=error.strerror)
    return LogSnapshot(path, running, text, head, log)


def _read_head(log: Path) -> tuple[bytes | None, heads.Head | None]:
    """A read that meets a write may give half of each head, so a bad one is read again."""
    path, text = files.head_path(log), None
    for _ in range(_TRIES):
        try:
            with files.open_plain(path) as file:
                before, text = text, read_at(file.fileno(), heads.SIZE + 1, 0)
        except PermissionError as error:
            raise _forbidden(error) from None
        except OSError:
            return None, None
        if (head := heads.checked(text)) or len(text) != heads.SIZE:
            return text, head
        if text == before:
            if not locks.has_writer(log):
                break
            time.sleep(_PAUSE)
    return text, None


def _forbidden(error: OSError) -> ConfigError:
    return ConfigError(
        f"Cannot read {printable(error.filename)}: {error.strerror}. Verify as a user who may."
    )
