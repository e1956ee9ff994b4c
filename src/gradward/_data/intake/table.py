"""A manifest's files, outside Python's heap.

A forked worker copies each page whose objects it touches, and a spawned one gets a pickle of them all. For a
million files, either is some hundreds of megabytes in every worker.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradward._data.intake.scratch import scratch
from gradward._data.provenance.names import from_bytes, to_bytes

_RECORD = struct.Struct("<32sQIi")
_FIELDS = np.dtype([("digest", "V32"), ("at", "<u8"), ("length", "<u4"), ("label", "<i4")])
_SPAN = struct.Struct("<II")
_BLOCK = 4096


class Table:
    """Records of one size, then the names, then a hash index: where each bucket starts, and its rows."""

    def __init__(self, names: Sequence[str], digests: Mapping[str, str], labels: Sequence[int]) -> None:
        """`labels` are those of the first names."""
        self._count = count = len(names)
        records = np.zeros(count, _FIELDS)
        records["digest"] = np.frombuffer(bytes.fromhex("".join([digests[name] for name in names])), "V32")
        encoded = list(map(to_bytes, names))
        records["length"] = lengths = np.fromiter(map(len, encoded), np.int64, count)
        records["at"] = records.nbytes + np.cumsum(lengths) - lengths
        records["label"][: len(labels)] = labels
        buckets = np.fromiter(map(zlib.crc32, encoded), np.int64, count) % count
        starts = np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=count))]).astype("<u4")
        self._starts_at = records.nbytes + int(lengths.sum())
        self._rows_at = self._starts_at + starts.nbytes
        rows = np.argsort(buckets).astype("<u4")
        joined = (b"".join(encoded[at : at + _BLOCK]) for at in range(0, count, _BLOCK))
        self._file = scratch([records.tobytes(), *joined, starts.tobytes(), rows.tobytes()])

    def __getitem__(self, row: int) -> tuple[str, bytes, int]:
        """The name, the digest and the label."""
        digest, at, length, label = _RECORD.unpack(self._file.read(row * _RECORD.size, _RECORD.size))
        return from_bytes(self._file.read(at, length)), digest, label

    def find(self, name: str) -> int | None:
        bucket = zlib.crc32(to_bytes(name)) % self._count
        start, end = _SPAN.unpack(self._file.read(self._starts_at + 4 * bucket, _SPAN.size))
        rows: Iterator[tuple[int]] = struct.iter_unpack(
            "<I", self._file.read(self._rows_at + 4 * start, 4 * (end - start))
        )
        return next((row for (row,) in rows if self[row][0] == name), None)

    def labels(self, count: int) -> list[int]:
        records = np.frombuffer(self._file.read(0, count * _RECORD.size), _FIELDS)
        return list(records["label"].tolist())
