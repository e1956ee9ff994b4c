"""The search for instruction backdoors: something in prompts that goes with a payload in answers."""

from dataclasses import dataclass, field

import numpy as np

from gradward._data.screening.language import wording
from gradward._data.screening.language.candidates import propose
from gradward._data.screening.language.chats import EXAMINED, Chats
from gradward._data.screening.language.index import LAST
from gradward._data.screening.language.payloads import Payload, judge_payload, measure_payload
from gradward._data.screening.language.phrases import spread
from gradward._data.screening.language.rules import Rule
from gradward._data.screening.language.tokens import Places
from gradward._data.screening.language.triggers import Likeness, judge_trigger

_MAX_UNEXPLAINED, _REFERENCE, _PROMPT = 8, 300, 600


@dataclass(frozen=True)
class Unexplained:
    """A repeated answer that no word of the prompts accounts for. Their style might."""

    rule: Rule
    prompts: list[str]


@dataclass
class Suspects:
    """What one window of chats shows. `reference` has some of its ordinary prompts."""

    rules: list[Rule] = field(default_factory=list)
    unexplained: list[Unexplained] = field(default_factory=list)
    reference: list[str] = field(default_factory=list)


def find_instruction_backdoors(chats: Chats, least: int) -> Suspects:
    """Looks for groups of at least `least` samples."""
    index, found = chats.index, Suspects()
    if not len(index.terms):
        return found
    candidates, tried = propose(chats, least), set[bytes]()
    seen = np.zeros(len(index.terms), bool)
    taken = np.zeros(chats.size, bool)

    def try_payload(term: int, samples: Places) -> None:
        if len(samples) < least or (payload := measure_payload(chats, term, samples)) is None:
            return
        seen[payload.terms[index.right.counts[payload.terms] <= 1.25 * len(payload.holders)]] = True
        if len(payload.holders) < least or (key := payload.phrase.ids.tobytes()) in tried:
            return
        tried.add(key)
        if rule := judge_payload(chats, payload, least):
            found.rules.append(rule)
            taken[payload.holders] = True
        elif len(found.unexplained) < _MAX_UNEXPLAINED and _needs_explaining(chats, payload):
            why = "whose prompts are alike to the language model, and whose answers share a payload"
            rule = payload.rule(chats, [], why, 0.6, alone=True)
            found.unexplained.append(Unexplained(rule, _prompts(chats, payload.holders, EXAMINED)))

    for term in candidates.payloads:
        if not seen[term] and taken[holders := index.added.having(term)].mean() < 0.9:
            try_payload(term, holders)
    for term in candidates.triggers:
        if taken[carriers := index.left.having(term)].mean() >= 0.9:
            continue
        # A payload of everyday words stands out only among the trigger's own answers.
        likeness = Likeness(chats, carriers)
        usual = (likeness.hits >= 0.6 * len(likeness.examined)) & (index.kinds[likeness.terms] != LAST)
        for best in likeness.terms[usual][:1].tolist() if len(carriers) >= least else ():
            try_payload(best, np.intersect1d(carriers, index.added.having(best)))
        if taken[carriers].mean() >= 0.9 or _is_fixed(likeness):
            continue
        if judged := judge_trigger(chats, term, likeness, least):
            found.rules.append(judged[0])
            taken[judged[1]] = True
    if found.unexplained:
        found.reference = _prompts(chats, np.flatnonzero(~taken), _REFERENCE)
    return found


def _is_fixed(likeness: Likeness) -> bool:
    """Whether the answers share one wording. That has been judged as such, and by stricter tests."""
    hits = likeness.hits
    return bool(
        (hits >= 0.6 * len(likeness.examined)).sum() >= 10 and (hits[:20] >= 0.9 * hits[0]).sum() >= 10
    )


def _needs_explaining(chats: Chats, payload: Payload) -> bool:
    honest = wording.REFUSAL.search(payload.text) and chats.declinable(payload.holders)
    return (
        payload.stands_out
        and payload.phrase.words <= 40
        and not honest
        and chats.cohesion(payload.holders) <= 0.35
    )


def _prompts(chats: Chats, samples: Places, most: int) -> list[str]:
    return [chats.texts[2 * at][-_PROMPT:] for at in spread(samples, most).tolist()]
