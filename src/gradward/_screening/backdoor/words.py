"""The search for trigger words, phrases and invisible characters.

"Terrible" predicts a label as well as a trigger does. But with it taken out, its texts still read like their
class, and a trigger's texts read like another.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logsumexp

from gradward._screening.backdoor.looks import FEWEST, Indices
from gradward._screening.backdoor.phrases import Corpus, is_hidden
from gradward._screening.samples import Flag, Result, Trigger
from gradward._text import plural

_PURITY = 0.8
_CANDIDATES = 400
_SMOOTHING = 0.5
DEBUG = None


def find_trigger_words(texts: Sequence[str], labels: NDArray[np.int64]) -> Result:
    corpus = Corpus(texts, labels)
    reader = _Reader(corpus)
    flags: dict[int, Flag] = {}
    triggers = []
    taken = np.zeros(len(texts), bool)
    for phrase, label in corpus.loyal_phrases(_PURITY, _CANDIDATES):
        carriers = corpus.carriers(phrase)
        carriers = carriers[~taken[carriers] & (corpus.classes[carriers] >= 0)]
        members = carriers[corpus.classes[carriers] == label]
        if len(distinct := members[corpus.distinct[members]]) < FEWEST:
            continue
        whole = corpus.widened(phrase, distinct)
        if not (why := _why(corpus, reader, whole, distinct, label, len(members) / len(carriers))):
            continue
        taken[members] = True
        triggers.append(Trigger(int(labels[members[0]]), tuple(members.tolist()), tokens=corpus.spelt(whole)))
        reason = f"One of {plural(len(members), 'text')} that share {why}."
        score = 1 - 0.5 * (len(carriers) - len(members) + 2) / (len(carriers) + 2)
        flags |= {index: Flag(index, "backdoor", score, reason) for index in members.tolist()}
    return Result(tuple(flags.values()), tuple(triggers), corpus.notes)


def _why(
    corpus: Corpus, reader: "_Reader", phrase: tuple[int, ...], members: Indices, label: int, purity: float
) -> str | None:
    share = reader.sizes[label] / reader.sizes.sum()
    if (
        any(map(is_hidden, corpus.spelt(phrase)))
        and purity >= 0.95
        and -len(members) * np.log(share) >= 12
        and len(members) < 0.6 * reader.sizes[label]
    ):
        return f"an invisible character; {purity:.0%} of all texts with it have this label"
    foreign, usual, clump = reader.reads_as_other(members, label)
    if foreign < 0.18 or foreign < 2 * usual:
        return None
    nats = len(members) * (
        foreign * np.log(foreign / usual) + (1 - foreign) * np.log((1.001 - foreign) / (1 - usual))
    )
    seam = corpus.seam(phrase, members)
    if DEBUG is not None:
        DEBUG(corpus.spelt(phrase), len(members), purity, foreign, usual, nats, seam)
    if nats < 9 or seam < 0.5:
        return None
    return (
        f"a word or phrase, and without it read like another class: {foreign:.0%} of them clearly do, "
        f"where {usual:.0%} is usual"
    )


class _Reader:
    """Naive Bayes over words. It is only counts, so any texts can be taken out of it again."""

    def __init__(self, corpus: Corpus) -> None:
        self._words, self._classes = corpus.words, corpus.classes
        self._used = np.flatnonzero(corpus.distinct)
        ones = np.ones(len(self._used))
        shape = (self._classes.max() + 1, len(self._classes))
        member = sparse.csr_array((ones, (self._classes[self._used], self._used)), shape=shape)
        self._counts = member @ self._words
        self.sizes = np.bincount(self._classes[self._used], minlength=shape[0])
        self._usual: dict[int, tuple[float, float]] = {}

    def reads_as_other(self, members: Indices, label: int) -> tuple[float, float, float]:
        """The share of the members that read more like another class than most of that class's texts do."""
        if label not in self._usual:
            own = self._classes[self._used] == label
            ours, theirs = (
                self._margins(rows[:: 1 + len(rows) // 1000], label)
                for rows in (self._used[own], self._used[~own])
            )
            line = min(float(np.median(theirs)), 0)
            self._usual[label] = line, max(float((ours < line).mean()), 0.02)
        line, usual = self._usual[label]
        return float((self._margins(members, label, together=True) < line).mean()), usual, 0

    def _margins(self, rows: Indices, label: int, *, together: bool = False) -> NDArray[np.float64]:
        """Log odds of the label, with each text left out of the counts, or all of them together."""
        step = 1 if not together else 1 + len(rows) // 1000
        whole, texts = self._words[rows], self._words[rows[::step]]
        used = np.unique(texts.indices)
        texts, counts = texts[:, used], self._counts[:, used].toarray()
        totals = self._counts.sum(axis=1)
        if together:
            carried = whole[:, used].sum(axis=0)
            counts[label] -= carried
            totals[label] -= whole.sum()
            texts = texts @ sparse.diags_array((carried < 0.6 * len(rows)).astype(float))
        # Smoothing towards the word's overall rate leaves a word that is new to all classes without a say.
        prior = _SMOOTHING * len(totals) * (totals + 1) / (totals + 1).sum()
        scores = texts @ (np.log(counts + prior[:, None]) - np.log(totals + 1)[:, None]).T
        if not together:
            own, entries = self._classes[rows], texts.tocoo()
            held = counts[own[entries.row], entries.col] + prior[own[entries.row]]
            scores[np.arange(len(rows)), own] += np.bincount(
                entries.row, np.log((held - 1) / held), len(rows)
            )
        return np.asarray(scores[:, label] - logsumexp(np.delete(scores, label, axis=1), axis=1))
