"""Grows a shared term into the whole phrase that some texts have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gradward._data.screening.language.tokens import BOUNDARY, WORD, Hashes, Ids, Places, Tokens

_REACH = 48
_AGREEMENT = 0.8


@dataclass(frozen=True)
class Phrase:
    """A run of tokens, and where it starts in some of the texts that have it."""

    ids: Ids
    places: Places

    @property
    def words(self) -> int:
        return int((self.ids & WORD).sum())

    def trimmed(self, left: int, right: int) -> "Phrase":
        return replace(self, ids=self.ids[left : len(self.ids) - right], places=self.places + left)


def spread(rows: Places, most: int) -> Places:
    """At most so many of the rows, from all over."""
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def first_places(tokens: Tokens, texts: Places, term: int, hasher: Callable[[Ids], Hashes]) -> Places:
    """Where each of the texts first has the term, if it does."""
    places = np.append(tokens.places_in(texts), len(tokens.ids) - 1)
    found = places[np.flatnonzero(hasher(tokens.ids[places]) == np.uint64(term))]
    return found[np.unique(tokens.text_at(found), return_index=True)[1]]


def widen(tokens: Tokens, places: Places) -> Phrase:
    """The token at the `places`, with all that nearly always stands before and after it in its text."""
    places = places + (tokens.ids[places] == BOUNDARY)
    near = tokens.ids.take(places[:, None] + np.arange(-_REACH, _REACH + 1), mode="clip")
    usual = np.sort(near, axis=0)[len(near) // 2]  # A value that most have is the median.
    same = near == usual
    stops = np.flatnonzero((same.mean(axis=0) < _AGREEMENT) | (usual == BOUNDARY))
    first = stops[stops < _REACH].max(initial=-1) + 1
    end = stops[stops > _REACH].min(initial=len(usual))
    matches = same[:, first:end].sum(axis=1)
    return Phrase(usual[first:end], places[matches == matches.max()] - _REACH + first)
