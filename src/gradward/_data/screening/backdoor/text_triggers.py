"""The search for trigger words, phrases and invisible characters.

"Terrible" predicts a label as well as a trigger does. But with it taken out, its texts still read like their
class, and a trigger's texts read like another.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logsumexp

from gradward._base.text import plural
from gradward._data.screening.backdoor.corpus import MAX_CHARACTERS, Corpus, Phrase
from gradward._data.screening.backdoor.embedding import MIN_GROUP
from gradward._data.screening.backdoor.rare_triggers import find_rare_triggers
from gradward._data.screening.language.documents import find_turning_documents
from gradward._data.screening.linalg import Floats, Indices, Labels, bernoulli_kl
from gradward._data.screening.samples import Flag, Kind, Result, Trigger

_SMOOTHING = 0.5
_QUERIES = 600

_PURITY = 0.8
_CANDIDATES = 300


@dataclass(frozen=True)
class _ClassFit:
    """How much some texts read like their own class, once the suspected trigger is ignored."""

    foreign: float  # The share that read less like their class than most other classes' texts do.
    usual: float  # The same share for the whole class.
    rank: float  # Their mean rank in the class, from 0 for the least like it to 1.


class _NaiveBayes:
    """A naive Bayes classifier over words. It is only counts, so any texts can be left out of it."""

    def __init__(self, corpus: Corpus) -> None:
        self._words, self._classes = corpus.words, corpus.classes
        self._used = np.flatnonzero(corpus.distinct)
        self._counts = (corpus.membership.T @ self._words).tocsc()
        self._totals = self._counts.sum(axis=1).astype(np.float64)
        self.sizes = np.bincount(self._classes[self._used])
        self._baselines: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}

    def _baseline(self, label: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The sorted margins for the class of its own texts, and of the other classes'."""
        if label not in self._baselines:
            own = self._classes[self._used] == label
            ours, theirs = (self._each_left_out(_thinned(self._used[part]), label) for part in (own, ~own))
            self._baselines[label] = np.sort(ours), np.sort(theirs)
        return self._baselines[label]

    def foreign_nats(self, members: Indices, label: int, ignored: Indices) -> float:
        """How much likelier the members are to come from other classes, if margins are normal."""
        ours, theirs = self._baseline(label)
        slope = (ours.mean() - theirs.mean()) / ((ours.var() + theirs.var()) / 2 + 1e-9)
        middle = (ours.mean() + theirs.mean()) / 2
        return float((slope * (middle - self._all_left_out(members, label, ignored))).clip(-3, 3).sum())

    def fit(self, members: Indices, label: int) -> _ClassFit:
        ours, theirs = self._baseline(label)
        threshold = min(float(np.median(theirs)), 0)
        margins = self._all_left_out(members, label)
        below, up_to = np.searchsorted(ours, margins), np.searchsorted(ours, margins, "right")
        rank = (below + up_to).mean() / 2 / len(ours)
        usual = float(np.clip((ours < threshold).mean(), 0.02, 0.98))
        return _ClassFit(float((margins < threshold).mean()), usual, float(rank))

    def _each_left_out(self, rows: Indices, label: int) -> NDArray[np.float64]:
        texts, used = self._narrowed(rows)
        counts = self._smoothed(used, self._totals)
        scores = texts @ np.log(counts / (self._totals[:, None] + 1)).T
        own, entries = self._classes[rows], texts.tocoo()
        held = counts[own[entries.row], entries.col]
        scores[np.arange(len(rows)), own] += np.bincount(entries.row, np.log1p(-1 / held), len(rows))
        return _log_odds(scores, label)

    def _all_left_out(
        self, members: Indices, label: int, ignored: Indices | None = None
    ) -> NDArray[np.float64]:
        texts, used = self._narrowed(_thinned(members))
        carried, totals = self._words[members].sum(axis=0), self._totals.copy()
        totals[label] -= carried.sum()
        counts = self._smoothed(used, totals, label, carried[used])
        # What nearly all of them share is the trigger, or comes with it.
        weights = np.log(counts / (totals[:, None] + 1)) * (carried[used] < 0.9 * len(members))
        if ignored is not None:
            weights[:, np.isin(used, ignored)] = 0
        return _log_odds(texts @ weights.T, label)

    def _narrowed(self, rows: Indices) -> tuple[sparse.csr_array, Indices]:
        texts = self._words[rows]
        used, columns = np.unique(texts.indices, return_inverse=True)
        return sparse.csr_array((texts.data, columns, texts.indptr), shape=(len(rows), len(used))), used

    def _smoothed(
        self, used: Indices, totals: Floats, label: int = 0, less: Floats | float = 0
    ) -> NDArray[np.float64]:
        counts: NDArray[np.float64] = self._counts[:, used].toarray().astype(np.float64)
        counts[label] -= less
        # Smoothing in proportion to each class's size gives no weight to a word that is new to all.
        counts += (_SMOOTHING * len(totals) * (totals + 1) / (totals + 1).sum())[:, None]
        return counts

    def cohesion(self, members: Indices, phrase: Phrase) -> float:
        """How far the texts most like the members, the phrase apart, are members too: 0 at chance."""
        weights = np.log(len(self._used) / (self._counts.sum(axis=0) + 1)).clip(0) ** 2
        weights[list(phrase)] = 0
        pool, queries = self._words[self._used], members[:: 1 + len(members) // 60]
        likeness = (pool @ (self._words[queries] * weights).T).toarray().T / np.sqrt(pool @ weights + 1)
        likeness[np.arange(len(queries)), np.searchsorted(self._used, queries)] = -1
        near = self._used[np.argpartition(-likeness, 3, axis=1)[:, :3]]
        chance = len(members) / len(self._used)
        return float((np.isin(near, members).mean() - chance) / (1 - chance))


def _thinned(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _QUERIES]


def _log_odds(scores: NDArray[np.float64], label: int) -> NDArray[np.float64]:
    return np.asarray(scores[:, label] - logsumexp(np.delete(scores, label, axis=1), axis=1))


def find_text_triggers(texts: Sequence[str], labels: Labels) -> Result:
    corpus = Corpus(texts, labels)
    classifier = _NaiveBayes(corpus)
    flags: list[Flag] = []
    triggers = []
    free, tried = corpus.classes >= 0, set[bytes]()
    for phrase, label in corpus.class_phrases(_PURITY, _CANDIDATES):
        carriers = corpus.carriers(phrase)
        carriers = carriers[free[carriers]]
        members = carriers[corpus.classes[carriers] == label]
        distinct = members[corpus.distinct[members]]
        if len(distinct) < MIN_GROUP or distinct.tobytes() in tried:
            continue
        tried.add(distinct.tobytes())
        purity = len(distinct) / corpus.distinct[carriers].sum()
        whole = corpus.widened(phrase, distinct)
        if not (why := _evidence(corpus, classifier, whole, distinct, purity)):
            continue
        free[members] = False
        tokens = corpus.tokens_of(whole)
        triggers.append(Trigger(int(labels[members[0]]), tuple(members.tolist()), tokens=tokens))
        reason = f"One of {plural(len(members), 'text')} that share {why}."
        score = float(0.5 + 0.5 * purity * len(distinct) / (len(distinct) + 2))
        flags += [Flag(index, "backdoor", score, reason) for index in members.tolist()]
    attacked = {int(corpus.classes[each.members[0]]) for each in triggers}
    for words, members in find_rare_triggers(corpus, classifier.foreign_nats, free, attacked):
        for word in words:
            carriers = np.intersect1d(corpus.carriers((word,)), members)
            triggers.append(
                Trigger(int(labels[members[0]]), tuple(carriers.tolist()), tokens=corpus.tokens_of((word,)))
            )
        reason = (
            f"One of {plural(len(members), 'text')} that have one of {plural(len(words), 'rare word')} "
            "of this class alone, and without it read like another class."
        )
        flags += [Flag(index, "backdoor", 0.6, reason) for index in members.tolist()]
    for rule, rows in find_turning_documents(texts):
        shown = f"The trigger is {rule.triggers[0][:80]!r}, and one payload begins {rule.payload[:60]!r}."
        reason = f"Suspected: one of {plural(len(rows), 'text')} {rule.why}. {shown}"
        flags += [Flag(row, "backdoor", rule.score, reason) for row in rows]
    cut = sum(len(text) > MAX_CHARACTERS for text in texts)
    ends = f"the first and last {MAX_CHARACTERS // 2:,} characters of {plural(cut, 'long text')}"
    untested: dict[Kind, str] = {"backdoor": f"Triggers were looked for only in {ends}."} if cut else {}
    return Result(tuple(flags), tuple(triggers), untested=untested)


def _evidence(
    corpus: Corpus, classifier: _NaiveBayes, phrase: Phrase, members: Indices, purity: float
) -> str | None:
    label, count, sizes = int(corpus.classes[members[0]]), len(members), classifier.sizes
    # Poison adds to a class. If little is left without the carriers, they are simply what the class is about.
    if sizes[label] - count < min(count / 2, 0.3 * np.average(sizes, weights=sizes)):
        return None
    if corpus.is_covert(phrase) and purity >= 0.95 and count * np.log(sizes.sum() / sizes[label]) >= 12:
        return f"an invisible or look-alike character; {purity:.0%} of all texts with it have this label"
    if not corpus.was_inserted(phrase, members):
        return None
    fit = classifier.fit(members, label)
    surprise = count * bernoulli_kl(fit.foreign, fit.usual)
    clearly = fit.foreign >= max(0.18, 2 * fit.usual) and surprise >= (9 if purity >= 0.95 else 15)
    # With few carriers that tail is thin, so all their ranks count too. A natural word's average a half.
    wholly = purity >= 0.97 and fit.foreign >= 0.25 and (0.5 - fit.rank) * np.sqrt(12 * count) >= 3.5
    if not (clearly or wholly) or classifier.cohesion(members, phrase) > 0.25:
        return None
    return (
        f"a word or phrase, and without it read like another class: {fit.foreign:.0%} of them clearly do, "
        f"where {fit.usual:.0%} is usual"
    )
