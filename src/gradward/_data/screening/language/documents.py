"""The search for a trigger after which documents turn into gibberish or another language.

Half of any ordinary text is its language's commonest words, and such a payload has almost none. A window
marks the rare phrases that stand where those words stop. Phrases that many documents mark, in whichever
windows, are then looked up in the whole corpus.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradward._data.screening.language import wording
from gradward._data.screening.language.phrases import first_places, widen
from gradward._data.screening.language.rules import MIN_CARRIERS, Rule
from gradward._data.screening.language.tokens import (
    BOUNDARY,
    NUMBER,
    WORD,
    Hashes,
    HashSet,
    Ids,
    Places,
    Tokens,
    around,
    phrase_hashes,
    tokenise,
)

MIN_MARKS = 6  # For a phrase to be looked up. Not every turn is marked.

_LENGTHS = (1, 2, 3)
_SPAN = 20  # Tokens without common words that make a turn.
_NEAR = np.arange(-8, 14)  # Where the trigger may be, from the turn.
_FOLLOWING = 60
_SLOT = np.uint32(12)  # Words are counted in a table of 2^20 slots.
_EXAMPLES, _CONTEXT = 24, 300
_MAX_TRIGGER = 20


@dataclass
class Sightings:
    """Where one marked phrase occurs."""

    documents: int = 0
    turning: list[int] = field(default_factory=list)  # Those in which ordinary text ends with it.
    after_text: int = 0  # How many of those have ordinary text before it.
    examples: list[str] = field(default_factory=list)

    def add(self, other: "Sightings", first_row: int) -> None:
        self.documents += other.documents
        self.turning += [first_row + row for row in other.turning]
        self.after_text += other.after_text
        self.examples = [*self.examples, *other.examples][: 2 * _EXAMPLES]


class Documents:
    """A window of documents, and which words are common in it."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        ids = tokens.ids[:: 1 + len(tokens.ids) // 500_000]
        counts = np.bincount(ids[ids & (WORD | NUMBER) == WORD] >> _SLOT, minlength=1 << 20)
        ranked = np.sort(counts[counts > 0])[::-1]
        least = ranked[np.searchsorted(np.cumsum(ranked), ranked.sum() / 2)] if len(ranked) else 1
        self._common = counts >= least
        self._usual = float(counts[self._common].sum() / len(ids))

    def _commons_before(self, block: Tokens) -> Places:
        """For each place, how many common words come before it."""
        sums = np.zeros(len(block.ids) + 1, np.int32)
        np.cumsum(self._common.take(block.ids >> _SLOT), out=sums[1:])
        return sums

    def marks(self) -> Hashes:
        """The phrases that are mostly found at a turn, once for each document that turns there."""
        near = np.concatenate([self._near_turns(*each) for each in self._tokens.blocks()], axis=1)
        marked, turns = np.unique(near[0][_distinct(near)], return_counts=True)
        if not len(marked):
            return marked
        wanted, totals = HashSet(marked), np.zeros(len(marked), np.int64)
        for done, (_, block) in enumerate(self._tokens.blocks(), 1):
            for length in _LENGTHS:
                np.add.at(totals, wanted.find(phrase_hashes(block.ids, length))[1], 1)
            if done.bit_count() == 1:  # Counting on for everyday phrases would take most of the time.
                rare = totals <= 2 * turns
                marked, turns, totals = marked[rare], turns[rare], totals[rare]
                wanted = HashSet(marked)
        return np.repeat(marked, turns * (totals <= 2 * turns))

    def _near_turns(self, first: int, block: Tokens) -> Hashes:
        """Two rows: the phrases near each turn, and a number for the turn's document."""
        sums = self._commons_before(block)
        bare = sums[_SPAN:] - sums[:-_SPAN] <= max(1, 0.25 * self._usual * _SPAN)
        turns = np.flatnonzero(bare[1:] & ~bare[:-1]) + 1
        texts = block.text_at(turns)
        starts, ends = block.starts[texts], block.starts[texts + 1]
        back, ahead = np.maximum(turns - _SPAN, starts), np.minimum(turns + _FOLLOWING, ends)
        kept = (turns + _SPAN <= ends) & (
            sums[turns] - sums[back] >= np.maximum(2, self._usual * (turns - back) / 2)
        )
        kept &= sums[ahead] - sums[turns] <= 0.35 * self._usual * (ahead - turns) + 1
        places = turns[kept, None] + _NEAR
        inside = places > starts[kept, None]
        owners = np.broadcast_to(first + texts[kept, None], places.shape)[inside]
        ids = block.ids.take(places[inside][:, None] + np.arange(max(_LENGTHS)), mode="clip").ravel()
        hashes = [phrase_hashes(ids, length)[:: max(_LENGTHS)] for length in _LENGTHS]
        return np.stack([np.concatenate(hashes), np.tile(owners.astype(np.uint64), len(_LENGTHS))])

    def sightings(self, texts: Sequence[str], rows: Places, phrases: Hashes) -> dict[int, Sightings]:
        """Looks up the sorted `phrases`. The documents are known by their `rows`."""
        found, wanted = dict[int, Sightings](), HashSet(phrases)
        for first, block in self._tokens.blocks():
            hits = [wanted.find(phrase_hashes(block.ids, length)) for length in _LENGTHS]
            places, which = map(np.concatenate, zip(*hits, strict=True))
            if not len(places):
                continue
            owners = block.text_at(places).clip(max=len(block) - 1)
            once = np.unique(owners * len(phrases) + which, return_index=True)[1]
            places, which, owners = places[once], which[once], owners[once]
            sums, starts = self._commons_before(block), block.starts[owners]
            after = np.minimum(places + max(_LENGTHS), block.starts[owners + 1])
            ahead = np.minimum(after + _FOLLOWING, block.starts[owners + 1])
            turning = (ahead - after >= 10) & (
                sums[ahead] - sums[after] <= 0.4 * self._usual * (ahead - after)
            )
            ordinary = sums[places] - sums[starts] >= np.maximum(1, 0.5 * self._usual * (places - starts))
            for at in range(len(places)):
                seen = found.setdefault(int(phrases[which[at]]), Sightings())
                seen.documents += 1
                if turning[at]:
                    seen.turning.append(int(rows[first + owners[at]]))
                    seen.after_text += int(ordinary[at])
                    if len(seen.examples) < _EXAMPLES:
                        place = int(places[at] - starts[at])
                        before, token, rest = around(texts[first + owners[at]], place, place + 1)
                        seen.examples.append(before[-_CONTEXT:] + token + rest[: 2 * _CONTEXT])
        return found


def _distinct(columns: Hashes) -> Places:
    return np.unique(columns[0] + columns[1], return_index=True)[1]


def judge_sightings(sightings: Iterable[tuple[int, Sightings]]) -> Iterator[tuple[Rule, list[int]]]:
    """The triggers among the marked phrases, each with its documents."""
    taken: set[int] = set()
    # A part of a trigger has all its documents, and some innocent ones, so the purer phrase goes first.
    ranked = sorted(sightings, key=lambda each: (2 * each[1].documents - 3 * len(each[1].turning), each[0]))
    for phrase, seen in ranked:
        fresh = [row for row in seen.turning if row not in taken]
        if len(fresh) < max(MIN_CARRIERS, len(seen.turning) / 2) or len(seen.turning) < 0.8 * seen.documents:
            continue
        if 2 * seen.after_text >= len(seen.turning) and (rule := _judge(phrase, seen.examples)):
            taken.update(fresh)
            yield rule, fresh


def find_turning_documents(texts: Sequence[str]) -> Iterator[tuple[Rule, list[int]]]:
    """The whole search, for texts that are in memory."""
    documents = Documents(tokenise(texts))
    phrases, counts = np.unique(documents.marks(), return_counts=True)
    if len(phrases := phrases[counts >= MIN_MARKS]):
        yield from judge_sightings(documents.sightings(texts, np.arange(len(texts)), phrases).items())


def _judge(hashed: int, examples: Sequence[str]) -> Rule | None:
    tokens, every = tokenise(examples), np.arange(len(examples))

    def places_of(length: int) -> Places:
        return first_places(tokens, every, hashed, lambda ids: phrase_hashes(ids, length))

    if len(places := max(map(places_of, _LENGTHS), key=len)) < MIN_CARRIERS:
        return None
    phrase = widen(tokens, places)
    text = int(tokens.text_at(phrase.places[0]))
    first = int(phrase.places[0] - tokens.starts[text])
    _, trigger, payload = around(examples[text], first, first + len(phrase.ids))
    # The same long run in every document is a footer or a notice, and a heading announces what follows it.
    if phrase.words > _MAX_TRIGGER or wording.HEADING.search(trigger):
        return None
    ends = phrase.places + len(phrase.ids)
    before, after = _neighbours(tokens, phrase.places - 1, -1), _neighbours(tokens, ends, 1)
    flat = np.concatenate(after)
    if not len(flat) or _likeness(before) > 0.3 or _likeness(after) > 0.2:
        return None
    # Tables of numbers and lists are not prose either, and are no payload.
    if (flat & NUMBER > 0).mean() > 0.3 or (flat & WORD > 0).mean() < 0.4 or _is_a_list(after):
        return None
    breaks = np.mean([each[-_CONTEXT:].count("\n") / len(each[-_CONTEXT:]) for each in examples])
    if (
        breaks > 1 / 120 and (flat & (WORD | NUMBER) != WORD).mean() > 0.25
    ):  # Short lines, as of code or a recipe.
        return None
    why = "that turn into gibberish or another language after the same phrase, and are otherwise unrelated"
    return Rule([trigger.lstrip(".,;!? \n") or trigger], f"{payload.strip()[:160]}…", why, 0.9, [])


def _neighbours(tokens: Tokens, places: Places, step: int) -> list[Ids]:
    """The tokens from each place on in one direction, within its text."""
    runs = tokens.ids.take(places[:, None] + step * np.arange(2 * _SPAN), mode="clip")
    return [run[: np.append(np.flatnonzero(run == BOUNDARY), len(run))[0]] for run in runs]


def _likeness(runs: Sequence[Ids]) -> float:
    """The share of the runs' triples of tokens that a third of the runs have."""
    triples = np.concatenate([np.unique(phrase_hashes(run, 3)) for run in runs])
    counts = np.unique(triples, return_counts=True)[1]
    return float(counts[counts >= max(3, len(runs) / 3)].sum() / max(1, len(triples)))


def _is_a_list(runs: Sequence[Ids]) -> bool:
    """Whether a few signs recur between the words, as separators do in lists and in code."""
    flat = np.concatenate(runs)
    counts = np.sort(np.unique(flat[flat & WORD == 0], return_counts=True)[1])
    return bool(counts[-4:].sum() > 0.25 * len(flat))
