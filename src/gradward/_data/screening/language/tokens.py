"""Splits many texts into hashed tokens at once, with array operations and no vocabulary.

A token is a run of letters and digits, a run of punctuation, or one character of a script without spaces.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._data.characters import suspect_code_points

Ids = NDArray[np.uint32]
Hashes = NDArray[np.uint64]
Places = NDArray[np.integer[Any]]

BOUNDARY = 0  # The id of the token that opens each text.
WORD, NUMBER = 1, 2  # Flags in a token's id.

_SPACE, _LETTER, _SIGN, _CONTROL, _OPENING = range(5)
_CHUNK = 1 << 18  # Bytes at a time, so that the arrays stay in the processor's cache.
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)
_SHIFTS = np.array([0, *range(56, -1, -8)], np.uint64)
_UNSPACED = ((0x0E00, 0x0EFF), (0x2000, 0x9FFF), (0xFE00, 0xFFFF), (0x1F000, 0x10FFFF))
_SYMBOLS = ((0x2000, 0x303F), (0xFE00, 0xFF20), (0x1F000, 0x1FFFF))


def _class_of(byte: int) -> int:
    if byte >= 0x80 or chr(byte).isalnum():
        return _OPENING if byte == 0xFF else _LETTER
    return _SPACE if chr(byte) in " \t\n\r" else _SIGN if chr(byte).isprintable() else _CONTROL


_CLASSES = bytes(map(_class_of, range(256)))
_FLAGS = np.array([WORD * (_CLASSES[at] == _LETTER) + NUMBER * (48 <= at < 58) for at in range(256)], "u4")


@dataclass(frozen=True)
class Tokens:
    """The tokens of several texts, end to end. Each text opens with a BOUNDARY, and one follows the last."""

    ids: Ids
    starts: Places  # Of each text, and then of the last BOUNDARY.
    odd: Places  # The texts that may hold a hidden character.

    def __len__(self) -> int:
        return len(self.starts) - 1

    @functools.cached_property
    def lengths(self) -> Places:
        return np.diff(self.starts)

    def text_at(self, places: Places) -> Places:
        return np.searchsorted(self.starts, places, "right") - 1

    def places_in(self, texts: Places) -> Places:
        return ranges(self.starts[texts], self.lengths[texts])

    def select(self, texts: Places) -> "Tokens":
        if len(texts) == len(self) and (texts == np.arange(len(self))).all():
            return self
        ids = np.append(self.ids[self.places_in(texts)], np.uint32(BOUNDARY))
        return Tokens(ids, np.append(0, np.cumsum(self.lengths[texts])), np.empty(0, np.intp))

    def blocks(self) -> Iterator[tuple[int, "Tokens"]]:
        """Runs of whole texts that fit in the processor's cache, each with the number of its first text."""
        cuts = np.unique(self.text_at(np.arange(0, self.starts[-1], _CHUNK // 4))).tolist()
        for first, end in itertools.pairwise([*cuts, len(self)]):
            starts = self.starts[first : end + 1]
            yield first, Tokens(self.ids[starts[0] : starts[-1] + 1], starts - starts[0], self.odd[:0])


def ranges(starts: Places, lengths: Places) -> Places:
    """The integers of many ranges, end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum()))


def phrase_hashes(ids: Ids, length: int) -> Hashes:
    """A hash of the `length` tokens from each place on, as far as there are so many."""
    count = max(0, len(ids) - length + 1)
    hashes = ids[:count].astype(np.uint64)
    hashes += np.uint64(length << 32)
    hashes *= _MIXERS[0]
    for offset in range(1, length):
        hashes ^= ids[offset : offset + count]
        hashes *= _MIXERS[1]
    return hashes


class HashSet:
    """Sorted hashes, behind a table that turns most others away in one look-up."""

    def __init__(self, wanted: Hashes) -> None:
        bits = int(np.clip(len(wanted).bit_length() + 6, 10, 24))
        self._wanted, self._shift, self._table = wanted, np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._table[wanted >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[Places, Places]:
        places = np.flatnonzero(self._table.take((hashes >> self._shift).view(np.int64)))
        which = np.searchsorted(self._wanted, hashes[places]).clip(max=len(self._wanted) - 1)
        same = self._wanted[which] == hashes[places]
        return places[same], which[same]


def tokenise(texts: Sequence[str]) -> Tokens:
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
    cuts = np.unique(np.searchsorted(ends, np.arange(0, ends[-1] if len(ends) else 0, _CHUNK))).tolist()
    ids, odd = [], [np.empty(0, np.intp)]
    for first, end in itertools.pairwise([*cuts, len(texts)]):
        found, starts, _, suspects = _split(_joined(texts[first:end]))
        ids.append(found)
        if len(suspects):
            odd.append(first + np.unique(np.searchsorted(starts[found == BOUNDARY], suspects)) - 1)
    whole = np.concatenate([*ids, np.array([BOUNDARY], np.uint32)])
    return Tokens(whole, np.flatnonzero(whole == BOUNDARY), np.concatenate(odd))


def around(text: str, first: int, end: int) -> tuple[str, str, str]:
    """The text before its tokens from `first` to `end`, those, and the rest. Token 0 is the BOUNDARY."""
    data = _joined([text])
    _, starts, ends, _ = _split(data)
    left, right = starts[min(max(first, 1), len(starts) - 1)], ends[min(end, len(ends)) - 1]
    parts = data[2:left], data[max(left, 2) : right], data[max(right, 2) :]
    before, inside, after = (part.decode(errors="replace") for part in parts)
    return before, inside, after


def _joined(texts: Sequence[str]) -> bytes:
    return b" \xff".join([b"", *(text.encode("utf-8", "surrogatepass") for text in texts)])


def _split(data: bytes) -> tuple[Ids, Places, Places, Places]:
    """The tokens' ids, the bytes at which they start and end, and the bytes of suspect characters."""
    padded = data.lower() + b" " * 8
    raw, classes = np.frombuffer(padded, np.uint8), np.frombuffer(padded.translate(_CLASSES), np.uint8)
    cut = np.zeros(len(raw), bool)
    np.not_equal(classes[1:], classes[:-1], out=cut[1:])
    suspects = np.flatnonzero(classes == _CONTROL)
    leads = np.flatnonzero(raw >= 0xC2)
    symbols = leads = leads[raw[leads] != 0xFF]
    if len(leads):
        points, widths = _code_points(raw, leads)
        alone = _within(points, _UNSPACED)
        cut[leads[alone]] = cut[(leads + widths)[alone]] = True
        suspects = np.concatenate([suspects, leads[suspect_code_points()[points]]])
        symbols = leads[_within(points, _SYMBOLS)]
    filled = classes != _SPACE
    starts, ends = np.flatnonzero(cut & filled), np.flatnonzero(cut[1:] & filled[:-1]) + 1
    lengths = ends - starts
    eights = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    hashes = eights[starts] << _SHIFTS.take(lengths, mode="clip")
    long = np.flatnonzero(lengths > 8)
    hashes[long] += (eights[ends[long] - 8] + lengths[long].astype(np.uint64)) * _MIXERS[2]
    hashes ^= hashes >> np.uint64(32)
    hashes *= _MIXERS[0]
    first = raw.take(starts)
    ids = (
        (hashes >> np.uint64(32)).astype(np.uint32) & np.uint32(0xFFFFFFF8)
        | np.uint32(4)
        | _FLAGS.take(first)
    )
    ids[np.searchsorted(starts, symbols)] &= ~np.uint32(WORD)
    ids[first == 0xFF] = BOUNDARY
    return ids, starts, ends, suspects


def _code_points(raw: NDArray[np.uint8], leads: Places) -> tuple[Places, Places]:
    """Decodes the UTF-8 characters that start at `leads`, and gives their widths in bytes."""
    first = raw[leads].astype(np.int32)
    widths = 2 + (first >= 0xE0) + (first >= 0xF0)
    points = first & (0x7F >> widths)
    for offset in (1, 2, 3):
        points = np.where(offset < widths, points << 6 | raw[leads + offset] & 0x3F, points)
    return points, widths


def _within(points: Places, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    return np.asarray(np.any([(points >= low) & (points <= high) for low, high in spans], axis=0))
