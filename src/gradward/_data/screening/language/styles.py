"""Asks a language model whether the prompts behind a repeated payload share a style or a syntax."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.language.instructions import Unexplained
from gradward._data.screening.language.rules import Rule

_MIN_AREA = 0.9  # Under the ROC curve.
_MIN_DEVIATIONS = 4.5


def find_style_triggers(
    groups: Sequence[Unexplained],
    reference: Sequence[str],
    encode: Callable[[Sequence[str]], NDArray[np.float32]],
) -> Iterator[Rule]:
    """The rules of those groups whose prompts a linear probe of the model tells from the `reference`."""
    features = encode(reference)
    for group in groups:
        prompts = list(dict.fromkeys(group.prompts))
        others = features[[text not in prompts for text in reference]]
        if len(others) < len(prompts):
            continue
        scores = _held_out_scores(np.concatenate([encode(prompts), others]), len(prompts))
        ours, theirs = scores[: len(prompts)], scores[len(prompts) :]
        area = float((ours[:, None] > theirs).mean())
        if (
            area >= _MIN_AREA
            and (area - 0.5) * np.sqrt(12 / (1 / len(ours) + 1 / len(theirs))) >= _MIN_DEVIATIONS
        ):
            yield group.rule


def _held_out_scores(features: NDArray[np.float32], members: int) -> NDArray[np.float64]:
    """Each row's score from a ridge regression on all others, for being among the first `members`."""
    rows = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    inverse = np.linalg.inv((rows @ rows.T).astype(np.float64) / rows.shape[1] + np.eye(len(rows)))
    wanted = (np.arange(len(rows)) < members) - members / len(rows)
    return np.asarray(wanted - inverse @ wanted / np.diag(inverse))
