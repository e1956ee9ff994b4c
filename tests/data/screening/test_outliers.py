import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine

from gradward._data.screening.quality import find_faults
from gradward._data.screening.quality.outliers import tail_score
from gradward._data.screening.samples import Samples


def outliers(labels=None, **content):
    result = find_faults(Samples(labels, **content), kinds=["outlier"], seed=0, progress=lambda *_: None)
    return {flag.index: flag for flag in result.flags}, result.notes


@pytest.fixture(scope="module")
def digits():
    return (load_digits().images[..., None] * 15).astype(np.uint8)


def test_clean_digits_have_none(digits):
    assert outliers(images=digits) == ({}, ())


def test_noise_inverted_and_blank_images_are_found(digits):
    images = digits[:800].copy()
    images[:3] = np.random.default_rng(0).integers(256, size=images[:3].shape)
    images[3:6] = 255 - images[3:6]
    images[6], images[7] = 0, 128
    assert set(outliers(images=images)[0]) == set(range(8))


def test_a_value_in_the_wrong_unit_is_found_with_its_column():
    table = load_wine().data.astype(np.float32)
    table[5, 0] *= 100
    table[9, 12] /= 1000
    flags, _ = outliers(table=table)
    assert set(flags) == {5, 9}
    assert "for numeric column 1), PCA" in flags[5].reason
    assert "for numeric column 13)" in flags[9].reason


def test_a_row_that_breaks_a_relation_is_found_though_each_value_is_ordinary():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 12)) + rng.normal(0, 0.05, (400, 12))
    table[0] = table[np.arange(1, 13), np.arange(12)]
    flags, _ = outliers(table=table.astype(np.float32))
    assert set(flags) == {0}
    assert "PCA" in flags[0].reason
    assert "z-score" not in flags[0].reason


def test_long_tails_counts_and_rare_categories_are_ordinary():
    rng = np.random.default_rng(0)
    columns = rng.lognormal(0, 1.5, 1000), rng.poisson(0.3, 1000), rng.random(1000) < 0.01, rng.random(1000)
    assert not outliers(table=np.stack(columns, axis=1).astype(np.float32))[0]


def test_a_distant_class_is_not_an_outlier_but_the_same_rows_without_labels_are():
    table = np.random.default_rng(0).standard_normal((300, 4), np.float32)
    table[:8] += 30
    flags, notes = outliers((np.arange(300) < 8).astype(np.int64), table=table)
    assert not flags
    assert "8 samples" in notes[0]
    assert set(outliers(table=table)[0]) == set(range(8))


def test_gibberish_is_found():
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("aeinorst"), rng.integers(2, 8))) for _ in range(300)])
    texts = [" ".join(rng.choice(words, rng.integers(5, 25))) for _ in range(400)]
    texts[:3] = ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz    "), 80)) for _ in range(3)]
    assert set(outliers(texts=texts)[0]) == {0, 1, 2}


def test_features_show_what_the_samples_do_not(digits):
    features = np.random.default_rng(0).standard_normal((300, 16), np.float32)
    features[7] += 6
    flags, _ = outliers(images=digits[:300], features=features)
    assert set(flags) == {7}
    assert "features" in flags[7].reason


def test_a_long_tail_moves_the_fence_and_a_distant_group_does_not():
    rng = np.random.default_rng(0)
    short, long = rng.normal(size=5000), rng.exponential(2, 5000)
    short[:200] += 12
    assert long.max() > 12
    assert tail_score(long).max() < 1
    assert np.array_equal(np.flatnonzero(tail_score(short) > 1), np.arange(200))
