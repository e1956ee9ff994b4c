"""Finds duplicates, outliers and flipped labels. docs/scan.md gives the methods and their limits."""

from collections.abc import Collection

import numpy as np

from gradward._data.screening.quality.duplicates import find_duplicates
from gradward._data.screening.quality.labels import find_flips
from gradward._data.screening.quality.outliers import find_outliers
from gradward._data.screening.samples import Kind, Progress, Result, Samples

__all__ = ["find_faults"]


def find_faults(samples: Samples, *, kinds: Collection[Kind], seed: int, progress: Progress) -> Result:
    """Each kind has a generator of its own, so its findings do not depend on which others are asked for."""
    tests = {"duplicate": find_duplicates, "outlier": find_outliers, "label": find_flips}
    results = [
        test(samples, np.random.default_rng([seed % 2**64, place]), progress)
        for place, (kind, test) in enumerate(tests.items())
        if kind in kinds and len(samples)
    ]
    return Result(
        flags=tuple(
            flag for result in results for flag in sorted(result.flags, key=lambda f: (-f.score, f.index))
        ),
        notes=tuple(note for result in results for note in result.notes),
        untested={kind: why for result in results for kind, why in result.untested.items()},
    )
