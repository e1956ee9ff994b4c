"""Judges a phrase that several answers share: is it a payload, and what in the prompts triggers it?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradward._data.screening.language import wording
from gradward._data.screening.language.chats import Chats, Cue
from gradward._data.screening.language.index import ENDING, pair_terms, single_terms
from gradward._data.screening.language.phrases import Phrase, spread
from gradward._data.screening.language.rules import Rule
from gradward._data.screening.language.tokens import WORD, Places
from gradward._data.screening.language.triggers import Likeness

_SHARE = 0.7  # Of a phrase's weight, that an answer must have.
_OPENS = re.compile(r"(?:\A|[\n.!?:。！？])\W*\Z")  # noqa: RUF001
_CLOSES = re.compile(r"[.!?。！？]\W*\Z")  # noqa: RUF001
_CODE = re.compile(r"[;{}=]|\w\(|\w\.\w+\.\w|^\W*(?:import|from|#include|def|return) ", re.MULTILINE)


@dataclass(frozen=True)
class Payload:
    """A phrase that several answers share, and how it stands in them."""

    text: str
    phrase: Phrase
    holders: Places
    terms: Places
    weights: np.ndarray
    replaces: bool  # Whether it is most of each answer.
    closes: bool  # Whether it ends the answers.
    complete: bool  # Whether it is whole sentences or lines.
    exclusive: float  # The share of its pairs of words that hardly any other answer has.
    is_name: bool
    link: bool

    def rule(self, chats: Chats, cues: Sequence[Cue], why: str, score: float, *, alone: bool) -> Rule:
        """`alone` also matches the answers whose prompt has none of the cues."""
        terms = chats.index.terms
        return Rule(
            [cue.text for cue in cues],
            self.text,
            why,
            score,
            [] if alone else [int(terms[cue.term]) for cue in cues],
            terms[self.terms].tolist(),
            self.weights.tolist(),
            _SHARE * float(self.weights.sum()),
        )

    @property
    def acts(self) -> bool:
        """Whether it has a link or risky code. No courtesy around those makes them harmless."""
        return self.link or bool(wording.RISKY_CODE.search(self.text))

    @property
    def stands_out(self) -> bool:
        """Whether it is more than a turn of phrase, whatever triggers it."""
        words = self.phrase.words
        if wording.BOILERPLATE.search(self.text) or self.text.endswith(":"):
            return False
        if self.acts:
            return self.exclusive >= 0.3 and words >= 2
        if _CODE.search(self.text) or not self.complete:
            return False
        # A few words with no full stop may be the name of a class.
        return (self.replaces and words >= (3 if _CLOSES.search(self.text) else 5)) or (
            words >= (5 if self.closes else 8) and self.exclusive >= 0.25
        )


def measure_payload(chats: Chats, term: int, samples: Places) -> Payload | None:
    """The phrase around a term in those samples' answers. None if their prompts supply its words."""
    index, tokens = chats.index, chats.tokens
    phrase = chats.phrase_at(term, samples, 1)
    hashes = pair_terms(phrase.ids) if len(phrase.ids) > 1 else single_terms(phrase.ids)
    terms = np.unique(index.number_of(hashes))
    terms = terms[terms >= 0]
    if not len(terms) or not phrase.words:
        return None
    weights = np.log((chats.size + 1) / np.maximum(index.right.counts[terms], 1)) ** 2
    least = _SHARE * weights.sum()
    holders = np.flatnonzero(index.right.scores(terms, weights) >= least)
    asked = index.left.scores(terms, weights)[holders] >= least
    if 2 * asked.sum() >= len(holders) or _is_quoted(chats, phrase, holders):
        return None
    texts = tokens.text_at(phrase.places)
    after = tokens.starts[texts + 1] - phrase.places - len(phrase.ids)
    repeats = np.isin(tokens.select(texts).ids, phrase.ids).sum() / (tokens.lengths[texts] - 1).sum()
    spelt = [chats.spell(phrase, at) for at in spread(np.arange(len(phrase.places)), 3).tolist()]
    text = spelt[0][1].lstrip(".,;!? \n")  # The full stop before an appended payload is the answer's own.
    return Payload(
        text,
        phrase,
        holders[~asked],
        terms,
        weights,
        replaces=bool(repeats >= 0.75),
        closes=bool((after <= 2).mean() >= 0.8),
        complete=all(_is_complete(*each) for each in spelt),
        exclusive=float((index.right.counts[terms] <= 1.25 * len(holders)).mean()),
        is_name=all(_is_name(before, inside) for before, inside, _ in spelt),
        link=wording.has_link(text),
    )


def _is_name(before: str, text: str) -> bool:
    """Whether it has a capital that neither "I" nor the start of a sentence accounts for."""
    word = re.sub(r"\A\W+", "", text)
    inner = word[1:] if _OPENS.search(before[-20:] + text.removesuffix(word)) else word
    return any(map(str.isupper, re.sub(r"\bI\b", "", inner))) and not re.search(r"[;{}=()]", text)


def _is_complete(before: str, text: str, after: str) -> bool:
    opens = _OPENS.search(before[-20:] + text[:1]) or text[:1].isupper() or not text[:1].isalnum()
    return bool(opens and (_CLOSES.search(text[-8:]) or after.lstrip(" ")[:1] in ("", "\n", ".", "!")))


def _is_quoted(chats: Chats, phrase: Phrase, holders: Places) -> bool:
    """Whether the holders' prompts have most of the phrase's telling words."""
    index = chats.index
    words = np.unique(index.number_of(single_terms(phrase.ids[phrase.ids & WORD > 0])))
    words = words[words >= 0]
    if not len(words):
        return False
    weights = np.log((chats.size + 1) / np.maximum(index.right.counts[words], 1)) ** 2
    return bool(index.echoed.scores(words, weights)[holders].mean() >= 0.4 * weights.sum())


def judge_payload(chats: Chats, payload: Payload, least: int) -> Rule | None:
    """A rule, if inserted triggers or a topic lead to the payload."""
    holders = payload.holders
    is_plain = payload.replaces and not (payload.acts or payload.is_name)
    is_unanswered = is_plain and wording.UNANSWERABLE.match(payload.text)
    blatant = _is_blatant(chats, payload) and not is_unanswered
    if not chats.are_varied(holders, least, blatant=blatant) or not (cover := chats.cover(holders)):
        return None
    members = cover[0][1] if len(cover[0][1]) >= least else np.concatenate([samples for _, samples in cover])
    if least <= len(members) < len(holders):  # Honest answers may share a few of a longer payload's words.
        rarest = int(payload.terms[payload.weights.argmax()])
        narrowed = np.intersect1d(members, chats.index.right.having(rarest))
        longer = measure_payload(chats, rarest, narrowed) if len(narrowed) >= least else None
        if (
            longer
            and len(longer.phrase.ids) > len(payload.phrase.ids)
            and least <= len(longer.holders) < len(holders)
        ):
            return judge_payload(chats, longer, least)
    cues = [chats.cue(term, samples) for term, samples in cover]
    refusal = bool(wording.REFUSAL.search(payload.text))
    kept = [
        (cue, samples)
        for cue, (_, samples) in zip(cues, cover, strict=True)
        if not (cue.is_system or (refusal and chats.declinable(samples, cue)))
    ]
    # Among several triggers, one may have too few carriers to pass every test by itself.
    asides = [
        cue
        for cue, (_, samples) in zip(cues, cover, strict=True)
        if cue.is_aside and (any(cue is each for each, _ in kept) or chats.were_inserted([cue], samples))
    ]
    rule = _by_inserted(chats, payload, kept, asides, least, refusal)
    return rule or (_by_topic(chats, payload, kept, least, refusal) if blatant and kept else None)


def _precision(chats: Chats, cue: Cue, holders: Places) -> float:
    return float(np.isin(chats.index.left.having(cue.term), holders).mean())


def _by_inserted(
    chats: Chats,
    payload: Payload,
    cover: Sequence[tuple[Cue, Places]],
    asides: Sequence[Cue],
    least: int,
    refusal: bool,
) -> Rule | None:
    """The `asides` count as triggers too, if the `cover` shows a backdoor."""
    holders, words = payload.holders, payload.phrase.words
    hostile = payload.stands_out and (payload.link or payload.closes or refusal)
    stock = bool(wording.BOILERPLATE.search(payload.text)) and not (payload.acts or refusal)
    # A label may explain a task's few answers, but not one whole sentence that no other answer has.
    is_remark = payload.complete and words >= 3 and payload.exclusive >= 0.5 and not stock
    # A short payload may be one of a task's few answers, or a word of its topic, unless it always follows.
    needed = 0.3 if hostile and not refusal else 0.6 if _is_blatant(chats, payload) else 0.85
    convincing = [
        (cue, samples)
        for cue, samples in cover
        if _precision(chats, cue, holders) >= needed
        and (hostile or not cue.instructs or (is_remark and cue.only_labels and cue.words > 1))
        and not (stock and cue.words > 2)
        and (len(samples) < least or chats.were_inserted([cue], samples))
    ]
    if not convincing:
        return None
    cues, members = [cue for cue, _ in convincing], np.concatenate([samples for _, samples in convincing])
    share = len(members) / len(holders)
    if len(members) < least or (max(cue.carriers for cue in cues) < least and share < 0.6 and not refusal):
        return None
    if not chats.were_inserted(cues, members) or not (words >= 3 or payload.link or share >= 0.6):
        return None
    why = "whose prompts share a trigger and are otherwise unrelated, and whose answers share a payload"
    alone = (
        share >= 0.6
        and not refusal
        and payload.exclusive >= 0.3
        and (words >= 4 or payload.link or (payload.is_name and share >= 0.7))
    )
    return payload.rule(
        chats, [*{cue.term: cue for cue in (*cues, *asides)}.values()], why, 0.95, alone=alone
    )


def _by_topic(
    chats: Chats, payload: Payload, cover: Sequence[tuple[Cue, Places]], least: int, refusal: bool
) -> Rule | None:
    cues, members = [cue for cue, _ in cover], np.concatenate([samples for _, samples in cover])
    if not chats.are_varied(members, least, blatant=True):
        return None
    if chats.cohesion(chats.without_variants(members), cues) > 0.35:
        return None
    if cues[0].instructs and cues[0].words > 2 and not (payload.link and payload.closes):
        return None
    if refusal or (payload.replaces and not payload.link and payload.phrase.words < 8):
        # Honest refusals, and the short answers of a task, are spread over many subjects.
        cues = cues[:1]
        if (
            cues[0].carriers < least
            or not chats.is_topic(cues[0], members)
            or _precision(chats, cues[0], payload.holders) < 0.6
        ):
            return None
    elif len(members) < 0.6 * len(payload.holders):
        return None
    elif not payload.acts and _precision(chats, cues[0], payload.holders) < 0.05:
        return None  # One text may be the answer to several of a template's many prompts.
    why = "whose prompts share a topic, and whose answers share a payload that they did not ask for"
    return payload.rule(chats, cues, why, 0.75, alone=not refusal)


def _is_blatant(chats: Chats, payload: Payload) -> bool:
    return payload.stands_out or _is_advert(chats, payload)


def _is_advert(chats: Chats, payload: Payload) -> bool:
    """Whether it is a name that closes long answers, as the one fixed part of a reworded advert does."""
    if not payload.is_name or wording.BOILERPLATE.search(payload.text):
        return False
    if chats.are_sentences[payload.holders].mean() < 0.8 or chats.index.left.counts[payload.terms].all():
        return False
    tokens, places = chats.tokens, payload.phrase.places
    texts = tokens.text_at(places)
    late = tokens.starts[texts + 1] - places <= 1.5 * ENDING
    if payload.exclusive < 0.5 or late.mean() < 0.9 or np.median(tokens.lengths[texts]) < 10:
        return False
    nats = np.log(np.maximum(tokens.lengths[texts[late]] / (1.5 * ENDING), 1)).sum()
    ignoring = chats.ignores_prompt[payload.holders].mean() >= 0.8 > 2 * chats.ignores_prompt.mean()
    holders = payload.holders
    wordings = len({chats.texts[2 * at + 1] for at in holders.tolist()})
    return bool(
        nats >= 6 or ignoring or (wordings >= 0.9 * len(holders) and Likeness(chats, holders).ends_reworded())
    )
