"""The search for several trigger words for one class, each too rare to be judged alone."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.corpus import Corpus
from gradward._data.screening.backdoor.embedding import MIN_GROUP
from gradward._data.screening.linalg import Indices, Mask

_MIN_CARRIERS, _PURITY = 3, 0.9
_CANDIDATES = 300
_NATS = 7

# In nats, how much likelier some texts are to come from other classes than from this one, without some words.
Evidence = Callable[[Indices, int, Indices], float]


def find_rare_triggers(
    corpus: Corpus, evidence: Evidence, free: Mask, attacked: set[int]
) -> Iterator[tuple[list[int], Indices]]:
    """For each class, words that are triggers together, and their texts.

    A word counts by how its texts read without it, and by how unlike other words it is spelt. `free` are the
    texts that are not flagged yet, and `attacked` the classes that are known to have a trigger.
    """
    by_class = (corpus.words.T @ corpus.membership).tocsr()
    totals, most = by_class.sum(axis=1), by_class.max(axis=1).toarray().ravel()
    words = np.flatnonzero((most >= _PURITY * totals) & (most >= _MIN_CARRIERS))
    if len(words) < 2:
        return
    labels, counts = np.ravel(by_class[words].argmax(axis=1)), most[words]
    # The more words keep to a class with so many texts, the likelier it is that one of them misleads.
    keys = labels * (counts.max() + 1) + counts
    rivals = np.searchsorted(np.sort(keys), (labels + 1) * (counts.max() + 1)) - np.searchsorted(
        np.sort(keys), keys
    )
    oddness = _oddness(corpus.tokens_of(tuple(np.flatnonzero(totals > 0))), corpus.tokens_of(tuple(words)))
    priors = oddness - np.log(rivals + 3)
    odd = words[oddness > 0.5]  # A text may have several triggers, which would vouch for each other.
    found: dict[int, list[tuple[float, int, Indices]]] = {}
    for at in np.argsort(-priors - 0.5 * counts, kind="stable")[:_CANDIDATES].tolist():
        word, label = int(words[at]), int(labels[at])
        carriers = corpus.carriers((word,))
        carriers = carriers[free[carriers] & (corpus.classes[carriers] == label)]
        distinct = carriers[corpus.distinct[carriers]]
        if len(distinct) < _MIN_CARRIERS or (nats := priors[at] + evidence(distinct, label, odd)) <= -0.5:
            continue
        if len(corpus.widened((word,), distinct)) <= 2 and (
            oddness[at] > 1 or corpus.was_inserted((word,), distinct)
        ):
            found.setdefault(label, []).append((float(nats), word, carriers))
    for label, suspects in found.items():
        members = np.unique(np.concatenate([carriers for *_, carriers in suspects]))
        total = sum(min(nats, _NATS / 2) for nats, *_ in suspects)
        if label in attacked or (total >= _NATS and len(members) >= MIN_GROUP):
            suspects = [each for each in suspects if each[0] > 0.5 or total >= _NATS]
            if suspects:
                yield (
                    [word for _, word, _ in suspects],
                    np.unique(np.concatenate([each[2] for each in suspects])),
                )


def _oddness(vocabulary: Sequence[str], words: Sequence[str]) -> NDArray[np.float64]:
    """Log odds from each word's rank by how seldom its pairs of letters occur in the vocabulary."""

    def pairs(word: str) -> Iterator[tuple[str, str]]:
        return itertools.pairwise(f" {word} ")

    known = [word for word in vocabulary[:: 1 + len(vocabulary) // 20_000] if word.isalpha()]
    counts = Counter(itertools.chain.from_iterable(map(pairs, known)))
    firsts = Counter(itertools.chain.from_iterable(f" {word}" for word in known))

    def loss(word: str) -> float:
        return -sum(math.log((counts[pair] + 0.1) / (firsts[pair[0]] + 3)) for pair in pairs(word)) / (
            len(word) + 1
        )

    usual = np.sort([loss(word) for word in known[:: 1 + len(known) // 3000]])
    share = (len(usual) + 1 - np.searchsorted(usual, [loss(word) for word in words])) / (len(usual) + 1)
    return np.where(
        [not word.isdigit() and word.isalnum() for word in words], np.log(0.3 * share**-0.9).clip(max=3.5), -1
    )
