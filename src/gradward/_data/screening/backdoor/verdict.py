"""Tells a trigger from a natural sub-cluster, from flipped labels and from copies.

All four make some samples of a class alike. Only a trigger is carried by samples that are otherwise
unrelated, and missing from the samples that look most like them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import rel_entr

from gradward._data.screening.backdoor.looks import FEWEST, Floats, Indices, Looks, Mask, nearest, some

SecondLook = Callable[[Looks, Indices], Iterable[tuple[Floats, bool]]]  # See `without_trigger`.

_ASKED = 150
_NEAR = 5
_NATS = 30  # A search tries some millions of marks, which is 15 nats.


@dataclass(frozen=True)
class Mark:
    """Something that a search found in part of a class: a direction, exact values or a patch."""

    label: int | None  # None for a mark across all classes.
    scores: Floats  # For every sample: near 1 with the mark, and near 0 without.
    telling: bool  # Whether being separate is evidence enough, where the labels look right.
    exact: bool = False  # Whether the scores count matches, and so cannot be sharpened.
    pattern: Floats | None = None


@dataclass(frozen=True)
class Evidence:
    mark: Mark
    members: Indices
    purity: float  # The share of all carriers that are in the class.
    blur: float  # Samples halfway between carrying the mark and not, for each member.
    clump: float = 1.0  # How far the members' neighbours are members too: 0 at chance, and at most 1.
    agreement: float = 1.0  # The share of the members' unmarked neighbours that bear the same label.
    usual: float = 1.0  # The same share for the rest of the class.
    relabelled: bool = False


def leaves_a_class(members: int, rest: int, looks: Looks) -> bool:
    """Poison swells a class. If little is left without the carriers, they are simply what the class is."""
    return members >= FEWEST and rest >= max(2, min(members, 0.3 * looks.usual_size))


def weigh(mark: Mark, looks: Looks, second_look: SecondLook, rng: np.random.Generator) -> Evidence | None:
    """The evidence that the mark is a trigger, if it suffices."""
    carries = (mark.scores > 0.5) & looks.distinct
    own = looks.distinct if mark.label is None else looks.distinct & (looks.labels == mark.label)
    members, rest = np.flatnonzero(carries & own), np.flatnonzero(own & ~carries)
    if not leaves_a_class(len(members), len(rest), looks) or carries.sum() > 0.4 * looks.distinct.sum():
        return None
    blur = (own & (np.abs(mark.scores - 0.5) < 0.2)).sum() / len(members)
    found = Evidence(mark, members, len(members) / carries.sum(), blur)
    if blur > (0.3 if mark.label is None else 0.9) or found.purity < (0.3 if blur < 0.25 else 0.6):
        return None
    separate = blur <= 0.12 and found.purity >= 0.9
    if separate or looks.strange[members].mean() > looks.strange[rest].mean():
        found = _among_neighbours(found, looks.points, looks, carries, rest, rng)
    if found.relabelled or (separate and mark.telling and _scattered(found)):
        return found
    if blur > 0.5 or found.purity < 0.8:
        return None
    for points, stamped in second_look(looks, members):
        found = _among_neighbours(found, points, looks, carries, rest, rng)
        if found.relabelled or (stamped and separate and mark.telling and _scattered(found)):
            return found
    return None


def _scattered(found: Evidence) -> bool:
    enough = len(found.members) >= 2 * FEWEST and found.purity >= 0.96
    return found.mark.label is not None and enough and found.clump <= 0.25


def _among_neighbours(
    found: Evidence, points: Floats, looks: Looks, carries: Mask, rest: Indices, rng: np.random.Generator
) -> Evidence:
    labels, count = looks.labels, len(found.members)
    asked, peers = some(found.members, _ASKED, rng), some(rest, _ASKED, rng)
    near = nearest(points, asked, np.flatnonzero(looks.distinct), min(_NEAR, count // 3))[0]
    chance = count / (count + len(rest)) * (labels[near] == labels[asked, None]).mean()
    both = np.concatenate([asked, peers])
    alike = nearest(points, both, np.flatnonzero(looks.distinct & ~carries), _NEAR)[0]
    ours, theirs = np.split((labels[alike] == labels[both, None]).mean(axis=1), [len(asked)])
    clump = (carries[near].mean() - chance) / (1 - chance)
    found = replace(found, clump=clump, agreement=ours.mean(), usual=theirs.mean())
    doubt = np.sqrt(max(theirs.var(), 0.02) * (1 / len(asked) + 1 / len(peers)))
    return replace(found, relabelled=_relabelled(found, doubt, len(looks.classes)))


def _relabelled(found: Evidence, doubt: float, classes: int) -> bool:
    """Whether the mark, and not their looks, explains the members' label. `doubt` is a standard error."""
    expected = np.clip(found.agreement, 1 / max(classes, 2), 0.99)
    carriers = len(found.members) / found.purity
    surprise = carriers * rel_entr([found.purity, 1 - found.purity], [expected, 1 - expected]).sum()
    # A mark that is blurred, or common elsewhere, has only the labels to speak for it.
    weak = found.mark.label is None or found.purity < 0.8 or found.blur > 0.25
    # Where thumbnails hardly tell the classes apart, a mark on wholly unrelated samples needs less of them.
    plain = found.purity >= 0.95 and found.clump <= 0.1
    return bool(
        found.clump <= (0.3 if weak else 0.5)
        and found.agreement <= (0.35 if weak else 0.6) * found.usual
        and found.usual - found.agreement >= (2 if plain else 4) * doubt
        and found.purity >= expected + 0.2
        and surprise >= (_NATS if weak else _NATS / 2)
    )
