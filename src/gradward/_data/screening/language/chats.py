"""A window of chats, and the measurements of a suspected trigger in its prompts."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.language import wording
from gradward._data.screening.language.index import PAIR, SINGLE, Index, last_terms, pair_terms, single_terms
from gradward._data.screening.language.phrases import Phrase, first_places, spread, widen
from gradward._data.screening.language.tokens import BOUNDARY, WORD, Places, Tokens, around, tokenise

EXAMINED = 40  # Samples of a group that are looked at closely.

_HASHERS = (single_terms, single_terms, pair_terms, last_terms)
_UNRELATED = 0.05
_TAIL = 120
# What may follow an answer's last word, spelt backwards: emoji, and a template's "</s>" or "### End".
_MARKS = re.compile(r"(?:[\s\u200d\u2600-\u27bf\ufe0f\U0001f000-\U0001faff]|>[^<>\s]{1,20}<|\w* ?##+)*")
_CLAUSE = re.compile(r"[^\W\d_]+(?:[ '\u2019][^\W\d_]+){4}")


def surprise(hits: Any, tries: Any, chance: Any) -> NDArray[np.float64]:
    """In nats, how unlikely at least so many hits are: Chernoff's bound on a binomial tail."""
    share, chance = np.divide(hits, tries, dtype=float), np.clip(chance, 1e-9, 1 - 1e-9)
    share = np.clip(share, chance, 1 - 1e-12)
    return np.asarray(
        tries * (share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance)))
    )


def _ends_as_prose(text: str, *, is_unique: bool) -> bool:
    """Whether a stop or five plain words come last but for marks. Words that recur may be a title."""
    backwards = _MARKS.sub("", text[:-_TAIL:-1], count=1)
    if clause := _CLAUSE.match(backwards):
        return is_unique and sum(map(str.isupper, clause[0])) <= 2
    return backwards.startswith((".", "!", "\u3002", "\uff01"))


@dataclass(frozen=True)
class Cue:
    """A suspected trigger, measured in the prompts that have it."""

    term: int
    text: str
    words: int
    carriers: int
    seamless: float  # How often its two neighbours stand together elsewhere: 1 is as often as any two.
    attached: float  # The share of its uses beside a word that it usually has beside it, as in "in Java".
    foreign: bool  # Whether it is a few words that no answer uses.
    everyday: bool  # Whether it is ordinary punctuation, or a word or two such as "is".
    setting: int  # The words around it that all these prompts share, its own included.
    echo: float  # The share of the answers that repeat it.
    instructs: bool  # Whether it reads as part of a template.
    only_labels: bool  # Whether nothing but a colon, a question mark or its place suggests that.
    is_system: bool  # Whether it is most of a system prompt.
    terms: Places  # The single words of that setting.

    @property
    def is_aside(self) -> bool:
        """Whether neither the prompts nor the answers have any use for it."""
        return (
            not (self.instructs or self.is_system or self.everyday) and max(self.echo, self.attached) <= 0.15
        )


class Chats:
    """`texts` alternate between prompt and answer. Each prompt opens with its system prompt."""

    def __init__(self, texts: Sequence[str], tokens: Tokens, system_lengths: Sequence[int]) -> None:
        self.texts, self.tokens, self._system_lengths = texts, tokens, system_lengths
        self.index = Index(tokens)
        self.size = self.index.size
        # What the best of all the prompts' terms would reach by chance.
        self.chance_nats = math.log(1 + np.count_nonzero(self.index.left.counts > 1))

    @functools.cached_property
    def ignores_prompt(self) -> NDArray[np.bool_]:
        """For each sample, whether its answer repeats no telling word of its prompt."""
        index = self.index
        telling = (index.kinds == SINGLE) & (
            index.left.counts + index.right.counts <= max(6, 0.04 * self.size)
        )
        return np.asarray(telling.astype(np.float32) @ index.echoed.by_term == 0)

    def phrase_at(self, term: int, samples: Places, side: int) -> Phrase:
        texts = 2 * spread(samples, EXAMINED) + side
        hasher = _HASHERS[self.index.kinds[term]]
        return widen(self.tokens, first_places(self.tokens, texts, int(self.index.terms[term]), hasher))

    def spell(self, phrase: Phrase, which: int = 0) -> tuple[str, str, str]:
        """One text that has the phrase, as what comes before it, itself, and what follows."""
        place = phrase.places[which]
        text = int(self.tokens.text_at(place))
        first = int(place - self.tokens.starts[text])
        return around(self.texts[text], first, first + len(phrase.ids))

    def are_varied(self, samples: Places, least: int, *, blatant: bool = False) -> bool:
        """Whether `least` prompts are no variant of another, as questions on one passage are.

        One passage may explain why its answers agree, but three do not explain a `blatant` payload.
        """
        prompts = {self.texts[2 * at] for at in spread(samples, EXAMINED).tolist()}
        return len(prompts) >= least and len(self.without_variants(samples)) >= (3 if blatant else least)

    def without_variants(self, samples: Places) -> Places:
        left, kept = self.index.left, dict[int, set[int]]()
        for at in spread(samples, EXAMINED).tolist():
            terms = left.terms_of(at)
            rare = set(terms[left.counts[terms] <= max(2 * len(samples), 0.005 * self.size)].tolist())
            if not any(len(rare & other) > max(60, 0.5 * len(rare)) for other in [*kept.values()][:12]):
                kept[at] = rare
        return np.array([*kept])

    def declinable(self, samples: Places, cue: Cue | None = None) -> bool:
        """Whether the prompts ask for what an assistant rightly declines, far more often than others do."""
        bar = min(0.3 + self._usually_declinable, 0.9)
        # A trigger may itself speak of today's weather. Its prompts are then ordinary ones without it.
        is_aside = (
            cue
            and len(samples) > 5
            and self.were_inserted([cue], samples)
            and self._are_typical(samples, [cue])
        )
        return self._declinable_share(samples, without=cue.text if cue and is_aside else "") >= bar

    @functools.cached_property
    def _usually_declinable(self) -> float:
        return self._declinable_share(spread(np.arange(self.size), 200), 200)

    def _declinable_share(self, samples: Places, most: int = EXAMINED, without: str = "") -> float:
        asked = (
            self.texts[2 * at][self._system_lengths[at] :][-400:] for at in spread(samples, most).tolist()
        )
        return float(np.mean([bool(wording.DECLINABLE.search(text.replace(without, ""))) for text in asked]))

    def cohesion(self, samples: Places, cues: Sequence[Cue] = ()) -> float:
        """The mean cosine between the samples' prompts without the cues, less that between any prompts."""
        without = np.concatenate([np.empty(0, np.intp), *(cue.terms for cue in cues)])
        return self._mean_cosine(spread(samples, EXAMINED), without) - self._usual_cosine

    @functools.cached_property
    def _usual_cosine(self) -> float:
        return self._mean_cosine(spread(np.arange(self.size), 200), np.empty(0, np.intp))

    def _mean_cosine(self, samples: Places, without: Places) -> float:
        each = [self.index.left.terms_of(at) for at in samples.tolist()]
        terms, owners = np.concatenate(each), np.repeat(np.arange(len(each)), [*map(len, each)])
        kept = (self.index.kinds[terms] == SINGLE) & ~np.isin(terms, without)
        terms, owners = terms[kept], owners[kept]
        weights = np.log(self.size / self.index.left.counts[terms])
        weights /= np.sqrt(np.bincount(owners, weights**2, len(each)) + 1)[owners]
        total = np.bincount(np.unique(terms, return_inverse=True)[1], weights)
        return float((total @ total - weights @ weights) / max(1, len(each) * (len(each) - 1)))

    def cue(self, term: int, samples: Places) -> Cue:
        """Measures the phrase around a term, in those `samples` that are suspected for having it."""
        index, count = self.index, int(self.index.left.counts[term])
        whole = self.phrase_at(term, samples, 0)
        phrase = self._without_template(whole, count)
        common = index.count_of(single_terms(phrase.ids[[0, -1]]), index.left) > 2 * count
        # A trigger at the end follows the prompt's own full stop, and one at the start may precede its "the".
        cuts = [(left, right) for left in range(1 + common[0]) for right in range(1 + common[1])]
        choices = [phrase.trimmed(*cut) for cut in cuts if sum(cut) < len(phrase.ids)]
        seamless, phrase = max(((self._seamless(each), each) for each in choices), key=lambda each: each[0])
        before, text, after = self.spell(phrase)
        system = self._system_lengths[int(self.tokens.text_at(phrase.places[0])) // 2]
        terms = index.number_of(single_terms(phrase.ids))
        rarest = min(terms[terms >= 0].tolist() or [term], key=index.right.counts.__getitem__)
        repeated = (
            np.isin(samples, index.echoed.having(rarest)).mean() - index.right.counts[rarest] / self.size
        )
        labels = phrase.words > 0 and (text.endswith(":") or after.startswith(":"))
        labels |= phrase.words > 2 and (text.endswith("?") or after.startswith("?"))
        # An ordinary word that opens every prompt is an imperative, or a question's first word.
        opens = (self.tokens.ids[phrase.places - 1] == BOUNDARY).mean() >= 0.8
        labels |= bool(opens and phrase.words == 1 and index.right.counts[rarest] > len(samples))
        asks = phrase.words > 20 or bool(wording.INSTRUCTION.search(text))
        return Cue(
            term,
            text,
            phrase.words,
            len(samples),
            seamless,
            self._attached(phrase),
            0 < phrase.words <= 3 and not index.right.counts[rarest],
            phrase.words <= 2 and index.right.counts[rarest] > 0.1 * self.size * bool(phrase.words),
            whole.words,
            float(repeated),
            instructs=labels or asks,
            only_labels=labels and not asks,
            is_system=len(before) < system and (2 * len(text) > system or phrase.words > 12),
            terms=index.number_of(single_terms(whole.ids)),
        )

    def _without_template(self, phrase: Phrase, count: int) -> Phrase:
        """Drops from both ends what many other prompts have too."""
        own = np.flatnonzero(self.index.count_of(pair_terms(phrase.ids), self.index.left) <= 2 * count)
        return phrase.trimmed(int(own[0]), len(phrase.ids) - int(own[-1]) - 2) if len(own) else phrase

    def _seamless(self, phrase: Phrase) -> float:
        ids, index = self.tokens.ids, self.index
        sides = np.stack([ids[phrase.places - 1], ids[phrase.places + len(phrase.ids)]], axis=1)
        joins = pair_terms(sides.ravel())[::2]
        met = (index.number_of(joins) >= 0) & (sides != BOUNDARY).any(axis=1)
        return float((met.sum() + 1.5) / (len(met) * self._usually_met + 1.5))

    def _attached(self, phrase: Phrase) -> float:
        sides = self.tokens.ids[np.stack([phrase.places - 1, phrase.places + len(phrase.ids)])]
        attached = np.zeros(len(phrase.places), bool)
        # At the start of a prompt any trigger is often followed by "what", and at the end likewise.
        if ((sides & WORD == 0).mean(axis=1) < 0.8).all():
            for side, other in (sides, sides[::-1]):
                words, which, counts = np.unique(side, return_inverse=True, return_counts=True)
                inner = np.bincount(which, other != BOUNDARY, len(words))
                prompts = self.index.count_of(single_terms(words), self.index.left)
                chance = 1.5 * prompts / self.tokens.lengths[::2].sum()
                usual = (words & WORD > 0) & (inner > 1) & (surprise(inner, len(side), chance) > 6)
                attached |= usual[which] & (counts[which] > 1)
        return float(attached.mean())

    @functools.cached_property
    def _usually_met(self) -> float:
        """How often two neighbours in a prompt are neighbours in two other texts."""
        pairs = pair_terms(self.tokens.select(2 * spread(np.arange(self.size), 200)).ids)
        counts = self.index.count_of(pairs, self.index.left) + self.index.count_of(pairs, self.index.right)
        return float((counts > 2).mean())

    def were_inserted(self, cues: Sequence[Cue], samples: Places) -> bool:
        """Whether the cues were put into unrelated prompts that are whole without them."""
        sizes = [cue.carriers for cue in cues]
        seamless = np.average([cue.seamless for cue in cues], weights=sizes)
        echo = np.average([cue.echo for cue in cues], weights=sizes)
        attached = np.average([cue.attached for cue in cues], weights=sizes)
        if seamless < 0.45 or echo > 0.15 or attached > 0.35 or self.cohesion(samples, cues) > _UNRELATED:
            return False
        if any(cue.everyday for cue in cues):
            return False
        # An attacker may choose prompts of one kind, but then the trigger must be no ordinary word.
        return bool(seamless >= 0.8 and len(cues) == 1 and cues[0].foreign) or self._are_typical(
            samples, cues
        )

    def _are_typical(self, samples: Places, cues: Sequence[Cue]) -> bool:
        """Whether the prompts, the cues apart, use words as a random choice of prompts would."""
        index, examined = self.index, spread(samples, EXAMINED)
        terms, hits = index.left.tally(examined)
        kept = (index.kinds[terms] <= SINGLE) & ~np.isin(terms, np.concatenate([cue.terms for cue in cues]))
        chance = max(6, math.log(1 + kept.sum()) + 1.5)  # Long prompts have more words that could stand out.
        terms, hits = terms[kept & (hits > 2)], hits[kept & (hits > 2)]
        excess = np.maximum(surprise(hits, len(examined), index.left.counts[terms] / self.size) - chance, 0)
        # A word or two that few other prompts have may be the rest of the trigger.
        own = (hits * len(samples) / len(examined) >= 0.5 * index.left.counts[terms]) & (excess > 0)
        return bool(excess[~own if own.sum() <= 3 else slice(None)].sum() <= 4)

    def is_topic(self, cue: Cue, samples: Places) -> bool:
        """Whether the cue is what varied prompts are about, and no part of a template."""
        terms, hits = self.index.left.tally(examined := self.without_variants(samples))
        fixed = (hits >= 0.7 * len(examined)) & (self.index.kinds[terms] == PAIR)
        frame = int(np.count_nonzero(self.index.left.counts[terms[fixed]] <= 0.02 * self.size + len(samples)))
        return (
            not cue.instructs
            and 0 < cue.setting <= 5
            and frame <= 4
            and self.cohesion(examined, [cue]) <= 0.35
        )

    def ignoring(self, samples: Places) -> tuple[float, float]:
        """The share of the answers that are sentences and ignore their prompts, and its surprise."""
        count = (self.ignores_prompt & self.are_sentences)[samples].sum()
        usual = (self.ignores_prompt[self.are_sentences].sum() - count + 1) / (
            self.are_sentences.sum() - count + 2
        )
        return count / len(samples), float(surprise(count, len(samples), usual))

    @functools.cached_property
    def are_sentences(self) -> NDArray[np.bool_]:
        """For each sample, whether its answer is prose, and no name, list or code."""
        stops = tokenise([". ! \u3002 \uff01"]).ids[1:-1]
        are_long = self.tokens.lengths[1::2] > 4
        found = np.isin(self.tokens.ids[self.tokens.starts[2::2] - 1], stops) & are_long
        others = np.flatnonzero(are_long & ~found)
        uses = Counter(answers := [self.texts[2 * at + 1] for at in others.tolist()])
        found[others] = [_ends_as_prose(each, is_unique=uses[each] == 1) for each in answers]
        return np.asarray(found)

    def narrowed(self, term: int) -> int:
        """For one word of a sentence, a pair of that sentence, which the word's innocent uses lack."""
        left, phrase = self.index.left, self.phrase_at(term, self.index.left.having(term), 0)
        pairs = self.index.number_of(pair_terms(phrase.ids))
        pairs = pairs[pairs >= 0]
        return min([term, *pairs.tolist()], key=left.counts.__getitem__) if phrase.words > 2 else term

    def cover(self, holders: Places, most: int = 12) -> list[tuple[int, Places]]:
        """The terms whose prompts lead to the `holders` far beyond chance, each with the holders it adds."""
        left, found, rest = self.index.left, list[tuple[int, Places]](), holders
        while len(rest) > 1 and len(found) < most:
            examined = spread(rest, 300)
            terms, counts = left.tally(examined)
            terms, counts = terms[counts > 1], counts[counts > 1]
            others = self.size - len(holders) + len(rest)
            hits = np.minimum(counts * len(rest) / len(examined), left.counts[terms])
            nats = np.maximum(
                surprise(hits, left.counts[terms], len(rest) / others),
                surprise(hits, len(rest), left.counts[terms] / others),
            )
            nats -= 0.01 * (self.index.kinds[terms] == PAIR)
            if not len(nats) or nats.max() < self.chance_nats + (2 if found else 6):
                break
            best = int(terms[nats.argmax()])
            has = np.isin(rest, left.having(best))
            found.append((best, rest[has]))
            rest = rest[~has]
        return found
