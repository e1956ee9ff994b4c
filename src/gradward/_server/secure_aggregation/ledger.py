"""A worker's record of the groups that it has masked for. It outlives the worker's and the server's restarts.

Sums over two groups can be subtracted if they are of the same model, or share a gradient. So each model, and
each gradient, goes to one group only.
"""

import contextlib
import functools
import hashlib
import json
import os
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, unknown_version
from gradward._server.secure_aggregation.fixed_point import BLOCK, Values
from gradward._server.secure_aggregation.grouping import Group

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
Sketch = NDArray[np.float64]

CELLS = 32
_NEAR = 1e-3  # As a share of the length. Another order of the samples changes about 1e-6 of it.
_STRIDE = 12_345  # Odd, so that the signs of blocks repeat only after `BLOCK` of them.


@dataclass(frozen=True)
class Conflict:
    """An earlier submission that rules out sending this gradient to this group."""

    group: Group  # The one that came first.
    same_model: bool  # Otherwise only the gradient is the same, and another batch may go elsewhere.


class Ledger:
    """An SQLite record of the group that each model and gradient went to. With no `path`, in memory."""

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
                raise unknown_version(path, version, _VERSION)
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
                f"{self._path} cannot be used ({error}), so this worker sends no gradient. Make room or fix "
                "its permissions. If it is damaged, move it away: the worker then forgets which groups have "
                "had its gradients."
            ) from error


def sketch_of(parts: Sequence[Values]) -> Sketch:
    """A count sketch, by which a gradient is recognized though its last bits differ.

    It keeps distances to within about a third.
    """
    cells, shift = np.zeros(CELLS), 0
    for part in parts:
        for start in range(0, len(part), BLOCK):
            block, shift = part[start : start + BLOCK], (shift + _STRIDE) % BLOCK
            signed = block * _signs()[shift : shift + len(block)]
            whole = len(signed) - len(signed) % CELLS
            cells += signed[:whole].reshape(-1, CELLS).sum(0, dtype=np.float64)
            cells[: len(signed) - whole] += signed[whole:]
    return cells


def near(sketches: Sketch, sketch: Sketch) -> NDArray[np.intp]:
    """The rows of `sketches` that are all but the same as `sketch`."""
    return np.flatnonzero(np.abs(sketches - sketch).max(1) <= _NEAR * np.abs(sketch).max())


@functools.cache
def _signs() -> NDArray[np.float32]:
    stream = hashlib.shake_256(b"gradward mask sketch 1").digest(2 * BLOCK // 8)
    return 2 * np.unpackbits(np.frombuffer(stream, np.uint8)).astype(np.float32) - 1
