"""Tells a table's ordinary features from triggers.

One answer or category can decide the label of rows that are otherwise unrelated, just as a trigger does.
But such a value is common, or one of several like it, or confirmed by the other columns. A trigger is
rare, has no such peers, and overrules the other columns.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradward._data.screening.backdoor.embedding import MIN_GROUP
from gradward._data.screening.backdoor.evidence import Evidence
from gradward._data.screening.backdoor.repeats import Codes, encode_values, one_hot_groups
from gradward._data.screening.linalg import Floats, Indices, Labels, Mask, bernoulli_kl, subsample

_COMMON = 0.15  # Of all rows.
_FEW_VALUES = 40
_FITTED = 3000


@dataclass(frozen=True)
class _Variable:
    """One variable of a table: a single column, or the one-hot columns of a category."""

    columns: range
    codes: Codes  # 0 for a value that is too rare to count.

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.codes, minlength=256)

    @property
    def values(self) -> int:
        return int(np.count_nonzero(self.sizes[1:]))

    @property
    def measured(self) -> bool:
        return len(self.columns) == 1 and not (self.values <= 10 and self.discrete)

    @property
    def discrete(self) -> bool:
        return self.values <= _FEW_VALUES and self.sizes[0] < 0.1 * len(self.codes)


class _SharedValue(NamedTuple):
    """A value of one variable that most rows of a suspect group have."""

    variable: _Variable
    rows: Mask  # All that have the value.


class OrdinaryFeatures:
    """Decides whether a suspect group of rows is explained by the table's ordinary features."""

    def __init__(self, table: Floats, labels: Labels) -> None:
        self._table, self._labels = table, labels

    def explains(self, found: Evidence) -> bool:
        """Whether a clean table could have this group."""
        labels, label = self._labels, found.candidate.label
        own = found.candidate.in_class(labels)
        group = own & found.candidate.carried
        shared = self._shared_by(group)
        carriers = np.logical_and.reduce([labels >= 0, *(each.rows for each in shared)])
        if not shared or (carriers & own).sum() > 2 * group.sum():
            parts = self._parts_of(group, found.candidate.carried)
            fitting = (label is not None and self._fits(rows, [each], label) for each, rows in parts[:3])
            if parts and all(fitting):
                return True
            # No value is shared. Half of a class that blends into the other half is a natural sub-cluster.
            return bool(group.sum() > 0.4 * own.sum() and found.ambiguity > 0.15)
        rarest = min(shared, key=lambda each: each.rows.sum())
        if rarest.rows.sum() > 1.25 * carriers.sum():
            # Writing several values into rows makes them meet more often than they would by chance.
            by_chance = np.prod([each.rows.mean() for each in shared])
            return bool(carriers.mean() < 1.5 * by_chance) or self._common(shared, carriers)
        if self._common(shared, carriers):
            return True
        rare = [each for each in shared if each.rows.sum() < 3 * carriers.sum()]
        # Two measurements do not repeat together naturally, unlike a town and its postcode.
        if label is None or sum(each.variable.measured for each in rare) >= 2:
            return False
        return self._fits(rarest.rows, [each.variable for each in rare], label)

    def _common(self, shared: list[_SharedValue], carriers: Mask) -> bool:
        return bool(carriers.mean() > _COMMON) and all(each.variable.discrete for each in shared)

    def _fits(self, carriers: Mask, variables: list[_Variable], label: int) -> bool:
        """Whether one value that goes with the label fits in. Several variables may each spell it."""
        has_peers = all(
            any(self._has_peer(other, carriers, label, other is each) for other in self._peer_variables(each))
            for each in variables
        )
        if not (has_peers or all(each.discrete for each in variables)):
            return False
        hidden = [at for each in variables for at in each.columns]
        confirmed, overruled = self._by_the_other_columns(carriers, label, hidden)
        return confirmed or (not overruled and (has_peers or (self._labels[carriers] == label).mean() < 0.7))

    def _peer_variables(self, variable: _Variable) -> list[_Variable]:
        """A category has peers among its own values, and an answer or a count among the other columns."""
        if variable.discrete and (variable.values == 2 or len(variable.columns) == 1):
            return [each for each in self._variables if each.discrete]
        return [variable]

    def _has_peer(self, variable: _Variable, carriers: Mask, label: int, any_class: bool) -> bool:
        """Whether in other rows another value goes with the class about as closely.

        With `any_class`, it also counts if most of the values each go with a class of their own.
        """
        purity = (self._labels[carriers] == label).mean()
        rest = ~carriers & (self._labels >= 0)
        labels, codes = self._labels[rest], variable.codes[rest]
        classes = np.bincount(labels) / len(labels)
        values, predicted = np.flatnonzero(np.bincount(codes)[1:] >= MIN_GROUP) + 1, []
        # Among hundreds of values, some come near by chance.
        nearly, sure = (0.7, 6) if variable.discrete else (0.95, 12)
        for code in values:
            theirs = np.bincount(labels[codes == code])
            share, usual = theirs.max() / theirs.sum(), classes[theirs.argmax()]
            surprise = theirs.sum() * bernoulli_kl(share, usual)
            if share >= usual + nearly * max(purity - usual, 0) and surprise >= sure:
                predicted.append(int(theirs.argmax()))
        return label in predicted or (any_class and len(predicted) >= max(2, 0.6 * len(values)))

    def _parts_of(self, group: Mask, marked: Mask) -> list[_SharedValue]:
        """The values that make up a group whose rows have one or another, as of several rare answers."""
        parts = []
        for variable in (each for each in self._variables if each.discrete):
            inside = np.bincount(variable.codes[marked], minlength=256)
            whole = np.flatnonzero((inside >= 0.8 * variable.sizes) & (inside >= MIN_GROUP))
            parts += [_SharedValue(variable, variable.codes == code) for code in whole if code]
        covered = np.logical_or.reduce([np.zeros_like(group), *(each.rows for each in parts)])
        return sorted(parts, key=lambda each: -each.rows.sum()) if covered[group].mean() >= 0.8 else []

    def _by_the_other_columns(self, carriers: Mask, label: int, hidden: list[int]) -> tuple[bool, bool]:
        """Whether the other columns confirm the carriers' label, and whether they contradict it."""
        from sklearn.ensemble import RandomForestRegressor

        rng, columns = np.random.default_rng(0), np.setdiff1d(np.arange(self._table.shape[1]), hidden)
        is_own, rest = self._labels == label, ~carriers & (self._labels >= 0)
        parts = [np.flatnonzero(rest & side) for side in (is_own, ~is_own)]
        if not len(columns) or min(map(len, parts)) < MIN_GROUP:
            return False, False
        prior = len(parts[0]) / rest.sum()
        parts = [subsample(each, _FITTED // 2, rng) for each in parts]
        fitted, queries = np.concatenate(parts), subsample(np.flatnonzero(carriers & is_own), _FITTED, rng)
        known, unknown = (
            np.clip(self._table[np.ix_(rows, columns)], -1e30, 1e30) for rows in (fitted, queries)
        )
        forest = RandomForestRegressor(
            40, min_samples_leaf=3, max_features="sqrt", oob_score=True, random_state=0
        )
        scores = forest.fit(known, is_own[fitted]).oob_prediction_
        like_own, like_others = (each.mean() for each in np.split(scores, [len(parts[0])]))
        ours, doubt = forest.predict(unknown).mean(), scores.std() / np.sqrt(len(queries))
        anyone = prior * like_own + (1 - prior) * like_others
        confirmed = ours > max(like_others + 0.6 * (like_own - like_others), anyone + 3 * doubt)
        return bool(confirmed), bool(ours < anyone - 3 * doubt)

    def _shared_by(self, group: Mask) -> list[_SharedValue]:
        shared = []
        for variable in self._variables:
            counts = np.bincount(variable.codes[group], minlength=256)
            code = int(counts[1:].argmax()) + 1
            share = counts[code] / group.sum()
            if share >= 0.85 and share >= 1.5 * variable.sizes[code] / len(group):
                shared.append(_SharedValue(variable, variable.codes == code))
        return shared

    @cached_property
    def _variables(self) -> list[_Variable]:
        variables = []
        for columns in one_hot_groups(self._table):
            block = self._table[:, columns.start : columns.stop]
            if np.isin(block, (0, 1)).all():
                codes = (1 + block @ np.arange(1, len(columns) + 1)).astype(np.uint8)
            else:
                codes = encode_values(block)[:, 0]
            variables.append(_Variable(columns, codes))
        return variables
