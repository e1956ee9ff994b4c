"""A worker's record of the groups that it has masked for. It outlives the worker's and the server's restarts.

Sums over two groups can be subtracted if they are of the same model, or share a gradient. So each model, and
each gradient, goes to one group only.
"""

import contextlib
import json
import os
import sqlite3
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradward._base.errors import ArtefactError
from gradward._server.masking.dealer import Group
from gradward._server.masking.sketch import CELLS, Sketch, near

FILE = "masked-groups.db"
REMEMBERED = 1 << 14  # Gradients. Models are never forgotten.
_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS models (digest BLOB PRIMARY KEY, members TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS gradients (id INTEGER PRIMARY KEY, sketch BLOB NOT NULL, members TEXT NOT NULL);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_STORED = np.dtype("<f8")


@dataclass(frozen=True)
class Conflict:
    group: Group  # The one that came first.
    same_model: bool  # Otherwise only the gradient is the same, and another batch may go elsewhere.


class Ledger:
    """Without a `path` it lasts as long as the process."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._sketches, self._members = np.zeros((REMEMBERED, CELLS)), [""] * REMEMBERED
        self._latest = 0  # The id of the newest gradient that has been read from the file.
        with self._explaining():
            if path is not None:  # Sketches tell a little about the gradients.
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._file = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._file.close)
            if (version := self._file.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise ArtefactError(
                    f"{path} has format version {version}, and this gradward reads version {_VERSION}. "
                    "Upgrade gradward."
                )
            self._file.executescript(_SCHEMA)

    def claim(self, model: bytes, sketch: Sketch, group: Group) -> Conflict | None:
        """Record that this gradient of this model goes to `group`, unless either has gone to another."""
        members, file = json.dumps(group), self._file
        with self._explaining(), file:
            file.execute("BEGIN IMMEDIATE")
            first = file.execute("SELECT members FROM models WHERE digest = ?", [model]).fetchone()
            if first is not None and first[0] != members:
                return Conflict(tuple(json.loads(first[0])), True)
            if sketch.any():  # Zeros have nothing to give away.
                alike = self._recipients(sketch)
                if alike and members not in alike:
                    return Conflict(tuple(json.loads(min(alike))), False)
                stored = sketch.astype(_STORED).tobytes()
                file.execute("INSERT INTO gradients (sketch, members) VALUES (?, ?)", [stored, members])
                file.execute("DELETE FROM gradients WHERE id <= ?", [self._latest + 1 - REMEMBERED])
            file.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", [model, members])
        return None

    def _recipients(self, sketch: Sketch) -> set[str]:
        query = "SELECT id, sketch, members FROM gradients WHERE id > ? ORDER BY id"
        for number, stored, members in self._file.execute(query, [self._latest]).fetchall():
            at, self._latest = (number - 1) % REMEMBERED, number
            self._sketches[at], self._members[at] = np.frombuffer(stored, _STORED), members
        return {self._members[at] for at in near(self._sketches[: self._latest], sketch)}

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            raise ArtefactError(
                f"{self._path} cannot be used ({error}), so this worker sends no gradient. Make room or mend "
                "its permissions. If it is damaged, move it away: the worker then forgets which groups have "
                "had its gradients."
            ) from error
