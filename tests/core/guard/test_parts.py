"""A verdict on a worker of several ranks singles one out only if no other could have caused the fault."""

from math import inf, nan

import numpy as np
import pytest

from gradward._core import Parts


@pytest.mark.parametrize(
    ("first", "second", "rank"),
    [
        ([1, 1, 1], [1, inf, 1], 3),
        ([30, 1, 1], [1, 1, nan], 1),
        ([30, 1, 1], [1, 30, 1], None),
        ([inf, inf, nan], [1, 1, 1], None),  # An unused tensor shows nothing.
        ([9, 5, 3], [1, 1, 1], None),
        ([1, 1, 1], [1, 1, 1], None),
    ],
)
def test_which_rank(first, second, rank):
    parts = Parts(np.repeat([0, 1], 3), np.array([[0, 2], [1, 3]]), ())
    assert parts.alone_with(1, np.array(first + second, float)) == rank
