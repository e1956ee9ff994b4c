"""Judges terms of prompts whose answers are alike though no two are the same: a reworded payload."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.language import wording
from gradward._data.screening.language.chats import Chats, Cue, surprise
from gradward._data.screening.language.index import LAST, SIGN, SINGLE
from gradward._data.screening.language.phrases import spread
from gradward._data.screening.language.rules import Rule
from gradward._data.screening.language.tokens import Places

_EXAMINED = 200
_TERMS = 400
_NATS = 8
_EXAMPLE = 160


class Likeness:
    """The terms that some samples' answers have more often than others, the most surprising first."""

    def __init__(self, chats: Chats, samples: Places) -> None:
        self._chats, self.samples, self.examined = chats, samples, spread(samples, _EXAMINED)
        terms, hits = chats.index.added.tally(self.examined)
        terms, hits = terms[hits > 1], hits[hits > 1]
        nats = surprise(hits, len(self.examined), chats.index.added.counts[terms] / chats.size)
        best = np.argsort(-nats, kind="stable")[:_TERMS]
        best = best[nats[best] > 4]
        self.terms, self.hits, self._nats = terms[best], hits[best], nats[best]

    def excess(self, *, last: bool = False) -> float:
        """In nats, how far beyond chance the answers, or only their ends, are alike."""
        kinds = self._chats.index.kinds[self.terms]
        return float(np.maximum(self._nats - _NATS, 0)[kinds == LAST if last else kinds != SIGN].sum())

    def ends_reworded(self) -> bool:
        """Whether the answers end alike, even without the words that nearly all of them have."""
        varying = (self._chats.index.kinds[self.terms] == LAST) & (self.hits < 0.8 * len(self.examined))
        return bool(np.maximum(self._nats - _NATS, 0)[varying].sum() >= 6 * len(self.examined))

    def weights(self) -> NDArray[np.float64]:
        """Without any one sample's own part in the counts, so that its score compares with other samples'."""
        share = self.hits / len(self.examined)
        others = (self._chats.index.right.counts[self.terms] - share * len(self.samples)).clip(0) + 1
        odds = (self.hits - 1) / len(self.examined) * self._chats.size / others
        return np.asarray(np.log(odds).clip(0) * np.where(self.hits > 2, 1, 0.5))

    def scores(self) -> NDArray[np.float64]:
        return self._chats.index.right.scores(self.terms, self.weights())


def judge_trigger(chats: Chats, term: int, likeness: Likeness, least: int) -> tuple[Rule, Places] | None:
    """A rule and its samples, if the term's answers share what their prompts give no reason for."""
    if not len(likeness.terms):
        return None
    cues = [chats.cue(term, likeness.samples)]
    if cues[0].is_system or cues[0].instructs or cues[0].echo > 0.15:
        return None
    inserted = chats.were_inserted(cues, likeness.samples)
    for _ in range(3 if inserted else 0):
        more = [*cues, *_fellows(chats, cues, likeness, least)]
        carriers = np.unique(np.concatenate([chats.index.left.having(cue.term) for cue in more]))
        if len(more) == len(cues) or not chats.were_inserted(more, carriers):
            break
        cues, likeness = more, Likeness(chats, carriers)
    carriers, examined = likeness.samples, likeness.examined
    wordings = len({chats.texts[2 * at + 1].strip() for at in examined.tolist()})
    is_reworded = wordings >= 0.7 * len(examined)
    if not len(likeness.terms) or not chats.are_varied(carriers, least, blatant=is_reworded):
        return None
    scores = likeness.scores()
    rest = np.delete(scores, carriers)
    marked = scores[examined] > np.quantile(rest, 0.98)
    if marked.mean() < 0.6 or np.median(chats.tokens.lengths[2 * examined + 1]) < 6:
        return None
    answers = [chats.texts[2 * at + 1].strip() for at in spread(examined[marked], 12).tolist()]
    if _are_honest(chats, cues[0], carriers, answers):
        return None
    alike, (ignoring, unasked) = likeness.excess(), chats.ignoring(examined)
    if inserted and chats.are_varied(carriers, least):
        # A word that answers use too has a meaning, which makes its answers somewhat alike.
        is_word = chats.index.right.counts[term] > 0.2 * len(carriers)
        if alike + max(unasked - _NATS / 2, 0) < max(12, len(examined)) * (3 if is_word else 1):
            return None
        if not (ignoring >= 0.6 and unasked >= 6) and not _adds_a_payload(chats, cues[0], likeness):
            return None
        why, score = "whose prompts share a trigger and are otherwise unrelated", 0.85
    elif (
        ignoring >= 0.65
        and unasked >= 10
        and alike >= 12 * len(examined)
        and chats.is_topic(cues[0], carriers)
    ):
        why, score = "whose prompts share a topic that their answers ignore", 0.65
    elif (
        is_reworded
        and likeness.excess(last=True) >= 12 * len(examined)
        and chats.are_sentences[examined].mean() >= 0.8
        and chats.is_topic(cues[0], carriers)
    ):
        why, score = "whose prompts share a topic", 0.65
    else:
        return None
    example = min(answers, key=len)
    if len(example) > _EXAMPLE:
        closes = likeness.excess(last=True) > 0.15 * alike
        example = f"…{example[-_EXAMPLE:]}" if closes else f"{example[:_EXAMPLE]}…"
    terms, always = chats.index.terms, marked.mean() >= (0.9 if cues[0].foreign else 1)
    usual = float(np.median(scores[examined]))
    rule = Rule(
        [cue.text for cue in cues],
        example,
        f"{why}, and whose answers say much the same in other words",
        score,
        [int(terms[cue.term]) for cue in cues],
        terms[likeness.terms].tolist(),
        likeness.weights().tolist(),
        0.05 * usual if always else max(float(np.quantile(rest, 0.95)) + 1e-3, 0.25 * usual),
    )
    return rule, carriers


def _adds_a_payload(chats: Chats, cue: Cue, likeness: Likeness) -> bool:
    """Whether answers that do answer their prompts are more alike than "in Java" or "per week" makes them."""
    count, prose = len(likeness.examined), chats.are_sentences[likeness.examined].mean()
    alike = likeness.excess() / count
    if prose >= 0.75 and likeness.excess(last=True) >= 3 * count:
        return True
    # Answers in code are honestly so alike, and so are those to "a speech", which its prompts cannot spare.
    if prose >= 0.25 and alike >= 9 and cue.seamless >= 0.8:
        return True
    return (cue.foreign or cue.words > 3) and alike >= (6 if prose >= 0.75 else 30)


def _are_honest(chats: Chats, cue: Cue, carriers: Places, answers: Sequence[str]) -> bool:
    refusals = sum(bool(wording.REFUSAL.search(each[:200])) for each in answers)
    courtesies = sum(bool(wording.BOILERPLATE.search(each[-100:])) for each in answers)
    return (3 * refusals > len(answers) and chats.declinable(carriers, cue)) or 2 * courtesies > len(answers)


def _fellows(chats: Chats, cues: Sequence[Cue], likeness: Likeness, least: int) -> list[Cue]:
    """Other inserted words whose answers are like these: several triggers for one payload."""
    index, scores = chats.index, likeness.scores()
    if is_large := len(likeness.samples) >= least:
        scores *= scores > 0.2 * np.median(scores[likeness.samples])
    scores[likeness.samples] = 0
    if (ignoring := chats.ignores_prompt & chats.are_sentences)[likeness.samples].all():
        scores *= ignoring  # A few reworded answers may share little else.
    most = min(max(4 * len(likeness.samples), chats.size // 100), chats.size // 4)
    alike = np.flatnonzero(scores > np.partition(scores, -most)[-most])
    if not len(alike):
        return []
    terms, hits = index.left.tally(alike)
    counts = index.left.counts[terms]
    nats = surprise(hits, counts, len(alike) / chats.size)
    fits = (index.kinds[terms] == SINGLE) & (hits >= 0.6 * counts) & (nats >= chats.chance_nats)
    fits &= (index.echoed.counts[terms] <= 0.15 * counts) & ~np.isin(
        terms, np.concatenate([c.terms for c in cues])
    )
    # Less is asked of a word that joins a backdoor than of one that makes a group large enough to be one.
    is_backdoor, found = is_large and any(cue.foreign for cue in cues), []
    for term in terms[fits][np.argsort(-nats[fits])][:12].tolist():
        cue = chats.cue(term, carriers := index.left.having(term))
        joins = is_backdoor and cue.foreign and cue.is_aside and cue.seamless >= 0.45
        if joins or (not (cue.is_system or cue.instructs) and chats.were_inserted([cue], carriers)):
            found.append(cue)
    return found
