"""Groups of copies, and which of their members to flag."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gradward._base.text import plural
from gradward._data.screening.quality.copies import Copies, among_images, among_rows
from gradward._data.screening.quality.rewordings import among_texts
from gradward._data.screening.quality.spaces import Indices
from gradward._data.screening.samples import Flag, Progress, Result, Samples

_MOST_RELATED = 5
_STAGE = "Looking for duplicates"


def find_duplicates(samples: Samples, rng: np.random.Generator, progress: Progress) -> Result:
    """Copies are sought in the samples themselves: a model's features are made to merge look-alikes."""
    progress(_STAGE, 0, 1)
    if samples.images is not None:
        copies = among_images(samples.images, rng)
    elif samples.table is not None:
        copies = among_rows(samples.table, rng, samples.gaps)
    else:
        copies = among_texts(samples.texts or (), rng)
    n = len(samples)
    labels = np.full(n, -1) if samples.labels is None else samples.labels
    ends = np.concatenate([np.stack([np.arange(n), copies.first]), copies.near], axis=1)
    groups = connected_components(sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (n, n)))[1]
    grouped = np.flatnonzero(np.bincount(groups)[groups] > 1)
    grouped = grouped[np.argsort(groups[grouped], kind="stable")]
    flags: list[Flag] = []
    for members in np.split(grouped, np.flatnonzero(np.diff(groups[grouped])) + 1) if len(grouped) else ():
        conflict = len(set(labels[members].tolist()) - {-1}) > 1
        flags += (_conflicting if conflict else _agreeing)(members, labels, copies)
    progress(_STAGE, 1, 1)
    return Result(tuple(flags), notes=copies.notes)


def _agreeing(members: Indices, labels: Indices, copies: Copies) -> list[Flag]:
    kept = int(members[np.argmax(labels[members] >= 0)])  # Excluding the rest must not lose the label.
    flags = []
    for index in members[members != kept].tolist():
        exact = copies.first[index] == copies.first[kept]
        reason = f"{_likeness(exact, copies)} an earlier sample, in a group of {len(members):,}."
        flags.append(Flag(index, "duplicate", 0.6 if exact else 0.4, reason, (kept,), mild=not exact))
    return flags


def _conflicting(members: Indices, labels: Indices, copies: Copies) -> list[Flag]:
    """All are flagged, since a poisoner may well have made the majority. The minority scores highest."""
    names, firsts, sizes = np.unique(labels[members], return_index=True, return_counts=True)
    firsts, sizes, names = members[firsts[names >= 0]], sizes[names >= 0], names[names >= 0]
    leader = int(names[sizes.argmax()]) if (sizes == sizes.max()).sum() == 1 else None
    examples = firsts[np.argsort(-sizes, kind="stable")][: _MOST_RELATED + 1].tolist()
    flags = []
    for index in members.tolist():
        related = tuple(other for other in examples if labels[other] != labels[index])[:_MOST_RELATED]
        exact = copies.first[index] == copies.first[related[0]]
        leads = labels[index] == leader
        reason = (
            f"{_likeness(exact, copies)} a sample with another label: "
            f"the group of {len(members):,} has {plural(len(names), 'label')}."
        )
        score = (0.8 if leads else 0.95) + 0.05 * bool(exact)
        flags.append(Flag(index, "duplicate", score, reason, related, None if leads else leader))
    return flags


def _likeness(exact: bool, copies: Copies) -> str:
    return "The same as" if exact else f"The same, but for {copies.difference}, as"
