"""Reading a log's records without judging them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gradward._base.errors import ArtefactError
from gradward._base.text import printable
from gradward._evidence.audit import lines, parts, recap

_MOST_PIECES = 16  # Of one overlong line. A sparse file could go on for terabytes.


def read(path: str | os.PathLike[str]) -> Iterator[lines.Record]:
    """The records in order, in constant memory. Checks nothing, and passes over lines that are no record.

    Those of rotated files come first. For a file that is gone come the records that the next one repeats.
    """
    try:
        pieces = expected = 0
        for _, line in parts.find(Path(path)).lines():
            record = None
            if not pieces and line.endswith(b"\n"):
                with contextlib.suppress(ValueError):
                    record = lines.parse(line.rstrip() + b"\n")
            pieces = 0 if line.endswith(b"\n") else pieces + 1
            if record:
                if record["seq"] > expected:
                    yield from recap.repeated_in(record, expected)
                expected = record["seq"] + 1
                yield record
            elif pieces == _MOST_PIECES:
                return
    except OSError as error:
        raise ArtefactError(f"Cannot read the audit log {printable(path)}: {error.strerror}.") from None
