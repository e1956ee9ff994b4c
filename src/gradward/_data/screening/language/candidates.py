"""Proposes the triggers and payloads that are worth a close look, from all of a window's terms at once."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gradward._data.screening.language.chats import Chats, surprise
from gradward._data.screening.language.index import LAST, PAIR, SINGLE
from gradward._data.screening.language.tokens import Places, ranges

_PROBED = 16  # Carriers of each term.
_AT_ONCE = 4_000_000
_NATS = 9  # What chance gives the best of a few answers' terms.
_TRIGGERS, _PAYLOADS = 80, 80


@dataclass(frozen=True)
class Candidates:
    """Terms of prompts and of answers, the most suspect first."""

    triggers: list[int]
    payloads: list[int]


def propose(chats: Chats, least: int) -> Candidates:
    """`least` is the size of the smallest group that is looked for."""
    index, counts = chats.index, chats.index.left.counts
    unechoed = index.echoed.counts <= 0.15 * counts
    few = (counts >= 3) & unechoed & (index.kinds != PAIR)
    terms = np.flatnonzero(((counts >= least) | few) & (counts <= 0.5 * chats.size))
    probe = _probe(chats, terms)
    distinct = _one_of_each(probe, index.kinds[terms] == PAIR)
    terms, probe = terms[distinct], probe[distinct]
    tries = np.diff(probe.indptr)
    rows, answers, hits = _together(chats, probe, least)
    unusual = hits * chats.size > 4 * tries[rows] * index.added.counts[answers]
    rows, answers, hits = rows[unusual], answers[unusual], hits[unusual]
    nats = surprise(hits, tries[rows], index.added.counts[answers] / chats.size)
    excess = np.maximum(nats - _NATS, 0)
    ignores = chats.ignores_prompt & chats.are_sentences
    ignoring = surprise(
        probe @ ignores.astype(np.float32), tries, (ignores.sum() + 1) / (chats.are_sentences.sum() + 2)
    )
    alike = np.bincount(rows, excess, len(terms)) + np.maximum(ignoring - _NATS / 2, 0)
    enough = counts[terms] >= least
    triggers = [*_best(alike / tries * (enough & unechoed[terms]), _TRIGGERS), *_best(ignoring * enough, 20)]

    foreign = ~enough * (index.right.counts[terms] == 0)
    triggers += [
        *_best(alike / tries * foreign, _TRIGGERS // 4),
        *_best((ignoring > 4) * (1 + alike) * foreign, 20),
    ]

    # An answer's term is suspect if one trigger, or several rare ones, account for most of its uses.
    explained = np.zeros(len(counts))
    np.maximum.at(explained, answers, nats * (hits >= 0.45 * tries[rows]) * enough[rows])
    pure = (hits >= 0.9 * tries[rows]) & unechoed[terms[rows]] & (index.kinds[terms[rows]] != PAIR)
    shared = np.bincount(answers[pure], counts[terms[rows[pure]]], len(counts))
    shared = np.minimum(shared / np.maximum(index.added.counts, 1), 1)
    unasked = counts <= 0.1 * index.added.counts
    last = index.kinds == LAST
    payloads = [
        *_repeated_runs(chats, least),
        *_best(explained * unasked * ~last, _PAYLOADS),
        *_best(shared * (shared > 0.6) * unasked * ~last, _PAYLOADS // 2),
        *_closing_words(chats, least),
    ]
    return Candidates([int(terms[at]) for at in dict.fromkeys(triggers)], list(dict.fromkeys(payloads)))


def _best(scores: np.ndarray, most: int) -> list[int]:
    positive = np.flatnonzero(scores > 0)
    return list(positive[np.argsort(-scores[positive], kind="stable")[:most]].tolist())


def _probe(chats: Chats, terms: Places) -> sparse.csr_array:
    """For each term, a few of the samples whose prompt has it."""
    by_term, counts = chats.index.left.by_term, chats.index.left.counts[terms].astype(np.int64)
    tries = np.minimum(counts, _PROBED)
    steps = (
        ranges(np.zeros(len(terms), np.int64), tries) * np.repeat(counts, tries) // np.repeat(tries, tries)
    )
    samples = by_term.indices[np.repeat(by_term.indptr[terms], tries) + steps]
    offsets = np.append(0, np.cumsum(tries)).astype(np.int32)
    return sparse.csr_array((np.ones(len(samples), np.int8), samples, offsets), (len(terms), chats.size))


def _one_of_each(rows: sparse.csr_array, later: np.ndarray) -> Places:
    """One of each set of equal rows, since the terms of one phrase all have the same carriers."""
    order = np.argsort(later, kind="stable")
    marks = rows @ np.random.default_rng(0).random(rows.shape[1])
    return np.sort(order[np.unique(marks[order], return_index=True)[1]])


def _together(chats: Chats, probe: sparse.csr_array, least: int) -> tuple[Places, Places, Places]:
    """Rows of the probe and terms of answers that meet three times or more, and how often."""
    added = chats.index.added
    telling = np.flatnonzero((added.counts >= min(4, least)) & (added.counts <= max(0.03 * chats.size, 40)))
    frequent = np.flatnonzero((added.counts > max(0.03 * chats.size, 40)) & (chats.index.kinds == LAST))
    telling = np.concatenate([telling, frequent[added.counts[frequent] <= 0.15 * chats.size]])
    answers = added.by_term[telling].T.tocsr()
    step = max(1, int(_AT_ONCE / _PROBED / (1 + answers.nnz / chats.size)))
    found = [(np.empty(0, np.intp),) * 3]
    for first in range(0, probe.shape[0], step):
        product = probe[first : first + step] @ answers
        places = np.flatnonzero(product.data >= 3)
        rows = first + np.searchsorted(product.indptr, places, "right") - 1
        found.append((rows, telling[product.indices[places]], product.data[places].astype(np.intp)))
    rows, terms, hits = map(np.concatenate, zip(*found, strict=True))
    return rows, terms, hits


def _repeated_runs(chats: Chats, least: int) -> list[int]:
    """The rarest pair of each long run of tokens that several answers share, the longest runs first."""
    added = chats.index.added
    terms = np.flatnonzero((added.counts >= least) & (chats.index.kinds == PAIR))
    terms = terms[added.counts[terms] <= 0.5 * chats.size]
    marks = added.by_term[terms] @ np.random.default_rng(0).random(chats.size)
    # The pairs of a fixed payload that are found nowhere else have the very same samples.
    _, firsts, sizes = np.unique(marks, return_index=True, return_counts=True)
    return list(terms[firsts[_best(sizes - 1, _PAYLOADS)]].tolist())


def _closing_words(chats: Chats, least: int) -> list[int]:
    """Words that are found almost only at the end of answers, and in no prompt."""
    index = chats.index
    last = np.flatnonzero((index.kinds == LAST) & (index.right.counts >= least))
    words = index.number_of(index.terms[last] ^ index.kind_bits(LAST ^ SINGLE))
    ending = index.right.counts[last] / np.maximum(index.right.counts[words], 1)
    scores = (words >= 0) * (ending >= 0.8) * (index.left.counts[words] == 0) * ending
    return list(words[_best(scores * np.log(index.right.counts[last]), _PAYLOADS // 2)].tolist())
