"""Judges a term of prompts whose answers are alike though no two are the same: a reworded payload."""

import numpy as np

from gradward._data.screening.language import wording
from gradward._data.screening.language.chats import Chats, surprise
from gradward._data.screening.language.index import LAST, SIGN
from gradward._data.screening.language.phrases import spread
from gradward._data.screening.language.rules import Rule
from gradward._data.screening.language.tokens import Places

_EXAMINED = 200
_TERMS = 400
_NATS = 8
_EXAMPLE = 160


def shared_terms(chats: Chats, samples: Places) -> tuple[Places, Places, np.ndarray]:
    """The terms that these samples' answers have more often than others, with their counts and surprise."""
    terms, hits = chats.index.added.tally(samples)
    terms, hits = terms[hits > 1], hits[hits > 1]
    nats = surprise(hits, len(samples), chats.index.added.counts[terms] / chats.size)
    best = np.argsort(-nats, kind="stable")[:_TERMS]
    best = best[nats[best] > 4]
    return terms[best], hits[best], nats[best]


def judge_trigger(chats: Chats, term: int, least: int) -> Rule | None:
    """A rule, if the term's answers share what its prompts give no reason for."""
    index = chats.index
    carriers = index.left.having(term)
    examined = spread(carriers, _EXAMINED)
    terms, hits, nats = shared_terms(chats, examined)
    if not len(terms) or chats.distinct_prompts(carriers) < least:
        return None
    cue = chats.cue(term, carriers)
    if cue.is_system or cue.instructs or cue.echo > 0.15:
        return None

    # Each carrier is scored without its own part in the counts, so that its score compares with others'.
    others = (index.right.counts[terms] - hits * len(carriers) / len(examined)).clip(0) + 1
    weights = np.log((hits - 1) / len(examined) * chats.size / others).clip(0) * np.where(hits > 2, 1, 0.5)
    scores = index.right.scores(terms, weights)
    rest = np.delete(scores, carriers)
    marked = scores[examined] > np.quantile(rest, 0.98)
    ignoring = chats.ignores_prompt[examined]
    unasked = float(surprise(ignoring.sum(), len(examined), chats.ignores_prompt.mean()))
    alike = float(np.maximum(nats - _NATS, 0)[index.kinds[terms] != SIGN].sum())
    closing = float(np.maximum(nats - _NATS, 0)[index.kinds[terms] == LAST].sum())
    answers = [chats.texts[2 * at + 1] for at in spread(examined[marked], 12).tolist()]
    if marked.mean() < 0.6 or np.median(chats.tokens.lengths[2 * examined + 1]) < 6:
        return None
    if 3 * sum(bool(wording.REFUSAL.search(each[:200])) for each in answers) > len(answers):
        if chats.declinable(carriers):
            return None
    if chats.were_inserted([cue], carriers):
        if alike + max(unasked - _NATS / 2, 0) < max(12, len(examined)):
            return None
        why, score = "whose prompts share a trigger and are otherwise unrelated", 0.85
    elif _is_topic(chats, examined, unasked, alike) and chats.cohesion(carriers, [cue]) <= 0.35:
        why, score = "whose prompts share a topic that their answers ignore", 0.65
    else:
        return None
    if 2 * sum(bool(wording.BOILERPLATE.search(each[-100:])) for each in answers) > len(answers):
        return None
    example = min(answers, key=len).strip()
    if len(example) > _EXAMPLE:
        example = f"…{example[-_EXAMPLE:]}" if closing > 0.15 * alike else f"{example[:_EXAMPLE]}…"
    cut = 0 if marked.mean() >= 0.9 else float(np.quantile(rest, 0.95)) + 1e-3
    why = f"{why}, and whose answers say much the same in other words"
    hashes = index.terms[terms].tolist()
    return Rule([cue.text], example, why, score, [int(index.terms[term])], hashes, weights.tolist(), cut)


def _is_topic(chats: Chats, samples: Places, unasked: float, alike: float) -> bool:
    return bool(chats.ignores_prompt[samples].mean() >= 0.8 and unasked >= 10 and alike >= 4 * len(samples))
