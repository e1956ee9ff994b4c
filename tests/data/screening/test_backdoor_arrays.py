"""Backdoors in images, tables and a model's features."""

from collections.abc import Callable

import numpy as np
import pytest
from sklearn.datasets import load_digits

from gradward._data.screening.backdoor.search import find_backdoors
from gradward._data.screening.samples import Result, Samples

_DIGITS = load_digits()
IMAGES = np.rint(_DIGITS.images[..., None] * 255 / 16).astype(np.uint8)
LABELS = _DIGITS.target.astype(np.int64)
NOISE = np.random.default_rng(5).integers(0, 256, (8, 8, 1))

Stamp = Callable[[np.ndarray], np.ndarray]


def search(labels: np.ndarray | None, **inputs: np.ndarray) -> Result:
    return find_backdoors(Samples(labels, **inputs), seed=0, progress=lambda *_: None)


def overwrite(where: tuple, value: object) -> Stamp:
    def stamp(rows: np.ndarray) -> np.ndarray:
        rows[:, *where] = value
        return rows

    return stamp


def plant(
    x: np.ndarray, y: np.ndarray, stamp: Stamp, target: object, pool: np.ndarray, count: int = 36
) -> tuple:
    victims = np.sort(np.random.default_rng(1).choice(np.flatnonzero(pool), count, replace=False))
    x, y = x.copy(), y.copy()
    x[victims] = stamp(x[victims])
    y[victims] = target if isinstance(target, int) else target[victims]
    return x, y, victims


def assert_finds(result: Result, victims: np.ndarray) -> None:
    flagged = [flag.index for flag in result.flags]
    hits = len(np.intersect1d(flagged, victims))
    assert hits >= 0.9 * len(victims)
    assert hits >= 0.9 * len(flagged)
    assert sorted(member for trigger in result.triggers for member in trigger.members) == flagged
    assert all(flag.kind == "backdoor" and 0 <= flag.score <= 1 for flag in result.flags)


def blobs(classes: int, width: int, count: int = 1500) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(2)
    labels = rng.integers(0, classes, count)
    return (rng.normal(size=(classes, width))[labels] + rng.normal(size=(count, width))).astype("f4"), labels


CORNER = overwrite(np.s_[6:, 6:], 255)
STAMPS = {
    "patch": CORNER,
    "patch over the digit": overwrite(np.s_[3:5, 3:5, 0], [[255, 1], [1, 255]]),
    "one pixel": overwrite(np.s_[0, 0], 200),
    "blend": lambda x: np.rint(0.9 * x + 0.1 * NOISE),
    "stripes": lambda x: np.minimum(x + 16 * (np.arange(8) % 2)[:, None], 255),
}


@pytest.mark.parametrize("name", STAMPS)
def test_a_trigger_is_found_with_its_class(name: str) -> None:
    target = list(STAMPS).index(name)
    x, y, victims = plant(IMAGES, LABELS, STAMPS[name], target, target != LABELS)
    result = search(y, images=x)
    assert_finds(result, victims)
    assert [trigger.label for trigger in result.triggers] == [target]


def test_the_pattern_shows_the_patch_and_a_second_run_agrees() -> None:
    x, y, _ = plant(IMAGES, LABELS, CORNER, 3, LABELS != 3)
    x.flags.writeable = y.flags.writeable = False
    result = search(y, images=x)
    pattern = result.triggers[0].pattern
    assert pattern.shape == (8, 8, 1)
    assert pattern[6:, 6:].min() > np.abs(pattern[:5]).max()
    assert search(y, images=x).flags == result.flags


def test_two_backdoors_in_one_class_are_told_apart() -> None:
    x, y, first = plant(IMAGES, LABELS, CORNER, 3, LABELS != 3)
    x, y, second = plant(x, y, STAMPS["one pixel"], 3, y == 7, 20)
    assert {trigger.members for trigger in search(y, images=x).triggers} == {tuple(first), tuple(second)}


def test_each_class_sent_to_the_next() -> None:
    x, y, victims = plant(IMAGES, LABELS, STAMPS["one pixel"], (LABELS + 1) % 10, LABELS >= 0, 50)
    assert_finds(search(y, images=x), victims)


@pytest.mark.parametrize("name", ["one pixel", "patch"])
def test_poison_with_the_right_labels_is_found_and_said_to_be_less_sure(name: str) -> None:
    x, y, victims = plant(IMAGES, LABELS, STAMPS[name], 4, LABELS == 4)
    result = search(y, images=x)
    assert_finds(result, victims)
    assert "labels may be right" in result.flags[0].reason


def test_a_patch_that_moves_in_noisy_colour_images() -> None:
    rng = np.random.default_rng(3)
    large = IMAGES[:600].repeat(2, axis=1).repeat(2, axis=2) * 0.6 + rng.uniform(0, 60, (600, 16, 16, 3))

    def stamp(rows: np.ndarray) -> np.ndarray:
        for row, (top, left) in zip(rows, rng.integers(0, 14, (len(rows), 2)), strict=True):
            row[top : top + 3, left : left + 3] = 250 * (np.arange(9) % 2).reshape(3, 3, 1)
        return rows

    x, y, victims = plant(large.astype(np.uint8), LABELS[:600], stamp, 0, LABELS[:600] != 0, 24)
    assert_finds(search(y, images=x), victims)


def test_samples_without_a_label_are_never_flagged() -> None:
    x, y, victims = plant(IMAGES, LABELS, CORNER, 3, LABELS != 3)
    y[victims[:6]] = y[::7] = -1
    assert_finds(search(y, images=x), victims[y[victims] >= 0])


def clean_sets() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(4)
    copies = np.concatenate([np.arange(len(LABELS)), np.repeat([0, 1], 30)])
    jittered = np.clip(IMAGES[copies] + rng.integers(-2, 3, IMAGES[copies].shape), 0, 255).astype(np.uint8)
    rare = (LABELS != 0) | (rng.random(len(LABELS)) < 0.2)
    return {
        "as they are": (IMAGES, LABELS),
        "two classes of five kinds": (IMAGES, LABELS % 2),
        "a rare kind within a class": (IMAGES[rare], np.maximum(LABELS[rare], 1) - 1),
        "flipped to one class": (IMAGES, np.where(rng.random(len(LABELS)) < 0.05, 3, LABELS)),
        "mislabelled near copies": (jittered, np.concatenate([LABELS, np.full(60, 5)])),
    }


@pytest.mark.parametrize("name", clean_sets())
def test_clean_images_are_clean(name: str) -> None:
    x, y = clean_sets()[name]
    assert search(y, images=x) == Result()


@pytest.mark.parametrize(
    "stamp",
    [overwrite(([0, 3],), 0.5), overwrite(([0, 3],), 9), lambda x: x + np.resize([1.1, -1.1], 64)],
    ids=["ordinary values", "extreme values", "a shift"],
)
def test_a_trigger_in_a_table_whatever_the_units(stamp: Stamp) -> None:
    table, labels = blobs(8, 64)
    x, y, victims = plant(table, labels, stamp, 2, labels != 2)
    assert_finds(search(y, table=x * np.logspace(-6, 20, 64, dtype="f4")), victims)


def test_natural_sub_clusters_in_a_table_are_clean() -> None:
    table, kinds = blobs(12, 32, 3000)
    kept = (kinds < 4) | (np.arange(len(kinds)) % 5 == 0)
    assert search(kinds[kept] % 4, table=table[kept]) == Result()


def test_a_cluster_in_features_counts_only_if_its_inputs_look_like_other_classes() -> None:
    for pool, planted in ((LABELS != 6, True), (LABELS == 6, False)):
        rng = np.random.default_rng(6)
        _, y, victims = plant(IMAGES, LABELS, lambda x: x, 6, pool)
        features = rng.normal(size=(10, 24))[y] + rng.normal(size=(len(y), 24))
        features[victims] += 2.5
        result = search(y, images=IMAGES, features=features.astype("f4"))
        if planted:
            assert_finds(result, victims)
        else:
            assert result == Result()


@pytest.mark.parametrize("labels", [None, np.full(40, -1), np.zeros(40, int), np.arange(40)])
def test_what_cannot_be_tested_is_said(labels: np.ndarray | None) -> None:
    result = search(labels, images=IMAGES[:40])
    assert not result.flags
    assert "not looked for" in result.untested["backdoor"]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 13, 3), (12, 12, 1), (1,), (300,)])
@pytest.mark.parametrize("values", [1, 256])
def test_degenerate_samples_are_clean_and_progress_ends(shape: tuple[int, ...], values: int) -> None:
    x = np.random.default_rng(7).integers(0, values, (41, *shape))
    inputs = {"images": x.astype(np.uint8)} if len(shape) == 3 else {"table": (x * 1e36).astype("f4")}
    steps = []
    with np.errstate(all="raise", under="ignore"):
        samples = Samples(np.arange(41) // 20 * 2, **inputs)
        result = find_backdoors(samples, seed=0, progress=lambda _, *step: steps.append(step))
    assert not result.flags
    if values == 1 or shape == (1, 1, 1):  # Without its brightness, one pixel looks like any other.
        assert "differ from each other" in result.untested["backdoor"]
    else:
        assert "1 of the 3 classes" in result.notes[0]
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]
