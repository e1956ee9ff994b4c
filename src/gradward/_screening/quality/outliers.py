"""Samples far from all the rest."""

import numpy as np

from gradward._screening.samples import Progress, Result, Samples


def find_outliers(samples: Samples, rng: np.random.Generator, progress: Progress) -> Result:
    return Result(notes=("Outliers were not tested: the test is not built yet.",))
