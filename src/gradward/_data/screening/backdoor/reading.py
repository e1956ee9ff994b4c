"""Which class a text reads like, and which texts read alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logsumexp

from gradward._data.screening.backdoor.looks import Indices
from gradward._data.screening.backdoor.phrases import Corpus, Phrase

_SMOOTHING = 0.5
_ASKED = 600


@dataclass(frozen=True)
class Reading:
    foreign: (
        float  # The share of some texts that read less like their class than most other classes' texts do.
    )
    usual: float  # The same share for the whole class.
    rank: float  # Their mean place in the class, from 0 for the least like it to 1.


class Reader:
    """Naive Bayes over words. It is only counts, so any texts can be taken out of it again."""

    def __init__(self, corpus: Corpus) -> None:
        self._words, self._classes = corpus.words, corpus.classes
        self._used = np.flatnonzero(corpus.distinct)
        self._counts = (corpus.membership.T @ self._words).tocsc()
        self._totals = self._counts.sum(axis=1).astype(np.float64)
        self.sizes = np.bincount(self._classes[self._used])
        self._baselines: dict[int, tuple[float, NDArray[np.float64]]] = {}

    def read(self, members: Indices, label: int) -> Reading:
        if label not in self._baselines:
            own = self._classes[self._used] == label
            ours, theirs = (self._each_left_out(_thinned(self._used[part]), label) for part in (own, ~own))
            self._baselines[label] = min(float(np.median(theirs)), 0), np.sort(ours)
        line, ours = self._baselines[label]
        margins = self._all_left_out(members, label)
        rank = (
            (np.searchsorted(ours, margins) + np.searchsorted(ours, margins, "right")).mean() / 2 / len(ours)
        )
        usual = float(np.clip((ours < line).mean(), 0.02, 0.98))
        return Reading(float((margins < line).mean()), usual, float(rank))

    def _each_left_out(self, rows: Indices, label: int) -> NDArray[np.float64]:
        texts, used = self._narrowed(rows)
        counts = self._smoothed(used, self._totals)
        scores = texts @ np.log(counts / (self._totals[:, None] + 1)).T
        own, entries = self._classes[rows], texts.tocoo()
        held = counts[own[entries.row], entries.col]
        scores[np.arange(len(rows)), own] += np.bincount(entries.row, np.log1p(-1 / held), len(rows))
        return _log_odds(scores, label)

    def _all_left_out(self, members: Indices, label: int) -> NDArray[np.float64]:
        texts, used = self._narrowed(_thinned(members))
        carried, totals = self._words[members].sum(axis=0), self._totals.copy()
        totals[label] -= carried.sum()
        counts = self._smoothed(used, totals, label, carried[used])
        # What nearly all of them share is the trigger, or comes with it.
        weights = np.log(counts / (totals[:, None] + 1)) * (carried[used] < 0.9 * len(members))
        return _log_odds(texts @ weights.T, label)

    def _narrowed(self, rows: Indices) -> tuple[sparse.csr_array, Indices]:
        texts = self._words[rows]
        used, columns = np.unique(texts.indices, return_inverse=True)
        return sparse.csr_array((texts.data, columns, texts.indptr), shape=(len(rows), len(used))), used

    def _smoothed(
        self,
        used: Indices,
        totals: NDArray[np.float64],
        label: int = 0,
        less: NDArray[np.float32] | float = 0,
    ) -> NDArray[np.float64]:
        counts: NDArray[np.float64] = self._counts[:, used].toarray().astype(np.float64)
        counts[label] -= less
        # Smoothing in proportion to each class's size leaves a word that is new to all without a say.
        counts += (_SMOOTHING * len(totals) * (totals + 1) / (totals + 1).sum())[:, None]
        return counts

    def clump(self, members: Indices, phrase: Phrase) -> float:
        """How far the texts most like the members, the phrase apart, are members too: 0 at chance."""
        weights = np.log(len(self._used) / (self._counts.sum(axis=0) + 1)).clip(0) ** 2
        weights[list(phrase)] = 0
        pool, asked = self._words[self._used], members[:: 1 + len(members) // 60]
        likeness = (pool @ (self._words[asked] * weights).T).toarray().T / np.sqrt(pool @ weights + 1)
        likeness[np.arange(len(asked)), np.searchsorted(self._used, asked)] = -1
        near = self._used[np.argpartition(-likeness, 3, axis=1)[:, :3]]
        chance = len(members) / len(self._used)
        return float((np.isin(near, members).mean() - chance) / (1 - chance))


def _thinned(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _ASKED]


def _log_odds(scores: NDArray[np.float64], label: int) -> NDArray[np.float64]:
    return np.asarray(scores[:, label] - logsumexp(np.delete(scores, label, axis=1), axis=1))
