"""Masks and fixed point, without a job."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy import stats

from gradward._server.secure_aggregation.fixed_point import BLOCK, Ranges, decode, encode, quantum
from gradward._server.secure_aggregation.keys import MaskKey

GOLDEN = Path(__file__).parent / "golden" / "masks-v1.json"


def keys_for(count):
    return {
        f"w{at}": MaskKey(X25519PrivateKey.from_private_bytes(bytes([at + 1]) * 32)) for at in range(count)
    }


def masked(values, exponent=0, context=0, losses=None):
    keys, rows = keys_for(len(values)), []
    group = {name: key.public for name, key in keys.items()}
    for at, (name, key) in enumerate(keys.items()):
        rows.append(encode([values[at]], [exponent], len(values), losses and losses[at]).words)
        key.mask(rows[-1], name, group, context)
    return rows


def mean_of(rows, width, exponent=0):
    return decode(rows, [width], [exponent]) and rows[0].view(np.float32)[:width]


def looks_uniform(words, level=1e-4):
    """Each byte of a word, and each pair of neighbours' top halves of a byte."""
    lanes = [
        *words.view(np.uint8).reshape(-1, 4).T,
        (words[::2][: len(words) // 2] >> 28 << 4) | words[1::2] >> 28,
    ]
    counts = [np.bincount(lane, minlength=256) for lane in lanes]
    return min(stats.chisquare(each).pvalue for each in counts) > level


@pytest.mark.parametrize("members", [2, 3, 4, 7, 8, 33])
@pytest.mark.parametrize(("exponent", "dtype"), [(-80, np.float32), (0, np.float64), (80, np.float32)])
def test_sums_are_right_to_the_quantum(members, exponent, dtype):
    width = BLOCK + 7 if members < 5 else 50
    values = (np.random.default_rng(members).normal(size=(members, width)) * 2.0 ** (exponent - 14)).astype(
        dtype
    )
    step, exact = quantum(exponent, members), values.astype(np.float64)
    rows = masked(values, exponent)
    total = np.sum(rows, 0, np.uint32).view(np.int32)[:width]
    assert np.array_equal(total, np.rint(exact / step).sum(0))
    assert np.abs(mean_of(rows, width, exponent) - exact.mean(0)).max() <= 0.6 * step


@pytest.mark.parametrize("members", [2, 3, 4, 63])
def test_values_beyond_the_range_are_clipped_and_never_wrap(members):
    values = np.tile(np.float32([3e38, -3e38, 1, -1, 0.5]), (members, 1))
    assert encode([values[0]], [0], members, None).clipped
    assert not encode([values[0, 2:]], [0], members, None).clipped
    rows = [encode([row], [0], members, None).words for row in values]
    assert mean_of(rows, 5).tolist() == pytest.approx([1, -1, 1, -1, 0.5])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_gives_no_row(bad):
    assert encode([np.ones(3), np.float32([0] * BLOCK + [bad])], [0, 0], 3, 1.0) is None


@pytest.mark.parametrize("value", [0.0, 0.37])
def test_anything_short_of_a_whole_group_looks_uniform(value):
    values = np.full((3, 3 * BLOCK), value, np.float32)
    (a, b, c), (later, _, _) = masked(values), masked(values, context=1)
    assert all(
        map(looks_uniform, [a, b, c, a + b, a + c, b + c, a - b, a - later, a[:BLOCK] - a[BLOCK : 2 * BLOCK]])
    )
    assert not looks_uniform(a + b + c)


def test_masks_that_do_not_cancel_are_noticed():
    values = np.zeros((3, 4), np.float32)
    assert mean_of(masked(values)[:2], 4) is None
    assert mean_of([*masked(values)[:2], masked(values, context=1)[2]], 4) is None


def test_the_loss_comes_out_only_if_all_gave_one():
    def loss(*given):
        return decode(masked(np.zeros((3, 1)), losses=given), [1], [0]).loss

    assert loss(1e7 + 0.25, -3e-6, 2.0) == pytest.approx((1e7 + 2.25 - 3e-6) / 3, abs=1e-8)
    assert loss(1.5, None, None) is loss(1.0, 1.0, math.nan) is loss(1.0, 1.0, 1e30) is None
    assert len({int(np.sum(masked(np.zeros((3, 1)), losses=[7, None, None]), 0)[-2]) for _ in range(3)}) == 3


def test_a_minority_of_groups_cannot_move_the_range():
    for lie in 0.0, 1e20:
        ranges = Ranges.first(1)
        for _ in range(20):
            ranges.follow([[1.0], [lie], [0.9], [lie], [0.8]], [])
            assert ranges.exponents == [8]


def test_ranges_rise_at_once_and_fall_slowly():
    ranges = Ranges.first(3)
    ranges.follow([[0, 0, 0]], [0])
    assert ranges.exponents == [-8, -8, 8]
    ranges.follow([[2.0**-20, 0, 0]], [4])
    assert ranges.exponents == [-12, -20, 2]
    ranges.follow([[2.0**-12, 0, 0]], [4])
    for _ in range(8):
        ranges.follow([[2.0**-30, 0, 0]], [4])
    assert ranges.exponents == [-6, -14, 2]


def test_version_1_of_the_masks_is_unchanged():
    golden = json.loads(GOLDEN.read_text())
    rows = masked(np.float32(golden["values"]), golden["exponent"], golden["context"], golden["losses"])
    assert [row.tobytes().hex() for row in rows] == golden["rows"]
