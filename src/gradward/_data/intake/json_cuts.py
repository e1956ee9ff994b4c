"""Cuts records out of a JSON text, and leaves every other character as it is."""

import itertools
import json
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from gradward._data.readers.language.shards import unwrapped

_decode = json.JSONDecoder().raw_decode
_BETWEEN = re.compile(r"[\s,:\ufeff]*")


class _Span(NamedTuple):
    start: int
    end: int


def without_records(text: str, rows: Container[int]) -> Iterator[str]:
    """The stretches that stay. Records are counted as `read_piece` counts them."""
    done, numbers = 0, itertools.count()
    for spans in filter(None, _runs(text)):
        yield text[done : spans[0].start]
        separator = ""
        for span, following in zip(spans, [*spans[1:], spans[-1]], strict=True):
            if next(numbers) not in rows:
                yield separator + text[span.start : span.end]
                separator = text[span.end : following.start]
        done = spans[-1].end
    yield text[done:]


def _runs(text: str) -> Iterator[list[_Span]]:
    """The records of each array, and each record that is in none."""
    at, is_first = _skip(text, 0), True
    while at < len(text):
        if text[at] == "[":
            spans = [span for span, _ in _members(text, at)]
            end = _skip(text, spans[-1].end if spans else at + 1) + 1
        else:
            value, end = _decode(text, at)
            spans = [_Span(at, end)]
            if is_first and (records := unwrapped(value))[0] is not value:
                inner = next(span for span, member in _members(text, at) if member == records)
                spans = [span for span, _ in _members(text, inner.start)]
        yield spans
        at, is_first = _skip(text, end), is_first and not spans


def _members(text: str, start: int) -> Iterator[tuple[_Span, Any]]:
    """The items of an array, or the keys and values of an object."""
    at = _skip(text, start + 1)
    while text[at] not in "]}":
        value, end = _decode(text, at)
        yield _Span(at, end), value
        at = _skip(text, end)


def _skip(text: str, at: int) -> int:
    return match.end() if (match := _BETWEEN.match(text, at)) else at
