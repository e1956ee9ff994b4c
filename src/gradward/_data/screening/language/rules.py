"""A suspected backdoor as a rule: found in one window of a corpus, and then applied to all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradward._data.screening.language.index import presence
from gradward._data.screening.language.tokens import Places, Tokens

MIN_CARRIERS = 8


@dataclass(frozen=True)
class Rule:
    """A sample matches if it has one of the `cues`, and its answer's `terms` weigh at least `least`."""

    triggers: Sequence[str]  # For people to read, as is the payload.
    payload: str
    why: str  # Completes "One of 12 samples ...".
    score: float
    cues: Sequence[int]  # Terms of the prompt. With none, the payload is enough.
    terms: Sequence[int] = ()
    weights: Sequence[float] = ()
    least: float = 0
    preferences: bool = False  # Whether it is only about preference pairs.


def matches(tokens: Tokens, rules: Sequence[Rule]) -> Iterator[Places]:
    """The samples that match each rule. The texts alternate between prompt and answer."""
    terms = np.unique(np.array([term for rule in rules for term in (*rule.cues, *rule.terms)], np.uint64))
    found = presence(tokens, terms)
    prompts, answers = found[::2].tocsc(), found[1::2].tocsc()
    for rule in rules:
        cues, payload = (
            np.searchsorted(terms, np.array(each, np.uint64)) for each in (rule.cues, rule.terms)
        )
        weights = np.array(rule.weights, float)
        fits = answers[:, payload] @ weights >= rule.least - 1e-6
        if rule.cues:
            fits &= prompts[:, cues].sum(axis=1) > 0
        else:  # A prompt that quotes the payload has asked for it.
            fits &= prompts[:, payload] @ weights < rule.least - 1e-6
        yield np.flatnonzero(fits)
