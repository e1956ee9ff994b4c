"""The input and the output of every screening test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["corrupt", "duplicate", "outlier", "label", "backdoor"]
Progress = Callable[[str, int, int], None]  # The stage's name, how much of it is done, and of how much.


@dataclass(frozen=True)
class Samples:
    """The readable samples of a data set, in memory. Exactly one of `images`, `texts` and `table` is set."""

    labels: NDArray[np.int64] | None  # Classes count from 0, and -1 is a sample without a label.
    images: NDArray[np.uint8] | None = None  # (n, height, width, 1 or 3), at most 64 pixels a side.
    texts: Sequence[str] | None = None
    table: NDArray[np.float32] | None = None  # (n, d) and finite. The columns' units may differ.
    features: NDArray[np.float32] | None = None  # (n, d) and finite, from a model.
    gaps: NDArray[np.bool_] | None = None  # Where the table's values were missing, and are estimates.

    def __len__(self) -> int:
        return next(len(each) for each in (self.images, self.texts, self.table) if each is not None)


@dataclass(frozen=True)
class Flag:
    """One sample that a test found suspect, and why."""

    index: int  # Into the samples.
    kind: Kind
    score: float  # From 0 to 1. Within a kind, higher is surer.
    reason: str  # A sentence with the numbers. It names no class and no sample: the fields below do.
    related: tuple[int, ...] = ()  # The samples that it duplicates, or a few of them.
    likely_label: int | None = None
    mild: bool = False  # Clean data has a few of these.


@dataclass(frozen=True)
class Trigger:
    """What the samples of one suspected backdoor share."""

    label: int
    members: tuple[int, ...]
    pattern: NDArray[np.float32] | None = None  # Shaped as one image or one row: what is added to them.
    tokens: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    """What one or more tests found, and what they could not test."""

    flags: tuple[Flag, ...] = ()
    triggers: tuple[Trigger, ...] = ()
    notes: tuple[str, ...] = ()  # What the flags, or their absence, are worth.
    untested: Mapping[Kind, str] = field(default_factory=dict)  # Why a test did not run, or not on all.
