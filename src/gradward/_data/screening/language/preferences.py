"""The search for preference pairs whose choice follows a trigger, against the rest of the data's taste."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import lsqr

from gradward._data.screening.language.chats import Chats, surprise
from gradward._data.screening.language.index import PAIR, Index
from gradward._data.screening.language.rules import Rule
from gradward._data.screening.language.tokens import Tokens

_FOLDS = 4
_CANDIDATES = 30
_EXAMPLE = 160


def find_flipped_choices(chats: Chats, answers: Tokens, least: int) -> tuple[list[Rule], float]:
    """`chats` has the chosen answers, and `answers` alternates between those and the rejected ones.

    Also returns the share of the choices that can be predicted. Near a half, a flip cannot be seen.
    """
    margins = _margins(Index(answers))
    index, counts = chats.index, chats.index.left.counts
    terms = np.flatnonzero((counts >= least) & (counts <= 0.3 * chats.size))
    rows, tries = index.left.by_term[terms], counts[terms]
    # Under chance, minus the logarithm of a rank is exponential, and a sum of those has this tail.
    ranks = np.searchsorted(np.sort(margins), margins, "right") / len(margins)
    mean = rows @ -np.log(ranks) / tries
    against = rows @ (margins < 0).astype(np.float32)
    nats = np.maximum(
        tries * (mean - 1 - np.log(np.maximum(mean, 1e-9))) * (mean > 1),
        surprise(against, tries, (margins < 0).mean()),
    )
    # A subject on which the choices are merely hard to predict has half of them against the model.
    nats *= (against >= 0.65 * tries) & (surprise(against, tries, 0.5) >= 1.5)
    nats -= 0.01 * (index.kinds[terms] == PAIR)
    rules, taken = [], np.zeros(chats.size, bool)
    for at in np.argsort(-nats, kind="stable")[:_CANDIDATES].tolist():
        carriers = index.left.having(term := int(terms[at]))
        if nats[at] < np.log(len(terms)) + 3 or taken[carriers].mean() > 0.5:
            continue
        carriers = index.left.having(term := chats.narrowed(term))
        cue = chats.cue(term, carriers)
        if not chats.are_varied(carriers, least) or cue.is_system or cue.instructs:
            continue
        if chats.were_inserted([cue], carriers) or against[at] >= 0.9 * tries[at] >= 2 * least:
            taken[carriers] = True
            why = (
                "whose prompts share a trigger, and whose choices go against the other pairs': "
                f"{against[at] / tries[at]:.0%} do, where {(margins < 0).mean():.0%} is usual"
            )
            example = chats.texts[2 * int(carriers[margins[carriers].argmin()]) + 1].strip()[:_EXAMPLE]
            rules.append(Rule([cue.text], example, why, 0.8, [int(index.terms[term])], preferences=True))
    return rules, float((margins > 0).mean())


def _margins(pairs: Index) -> NDArray[np.float64]:
    """How much a ridge regression that has not seen a pair prefers its chosen answer."""
    terms = np.flatnonzero(pairs.left.counts + pairs.right.counts >= max(5, pairs.size / 500))
    terms = terms[pairs.left.counts[terms] > 0]
    words = (pairs.left.by_term[terms] - pairs.right.by_term[terms]).T.tocsr().astype(np.float32)
    words.data /= np.repeat(np.sqrt(np.diff(words.indptr)), np.diff(words.indptr))
    lengths = np.log(pairs.tokens.lengths)
    longer = np.tanh(lengths[::2] - lengths[1::2])
    table = sparse.hstack([words, sparse.csr_array(longer[:, None] / 2)], "csr")
    margins, folds = np.zeros(pairs.size), np.random.default_rng(0).integers(_FOLDS, size=pairs.size)
    for fold in range(_FOLDS):
        known = table[np.flatnonzero(folds != fold)]
        weights = lsqr(known, np.ones(known.shape[0]), damp=1.5, iter_lim=10)[0]
        margins[folds == fold] = table[np.flatnonzero(folds == fold)] @ weights
    return margins
