import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score

from gradward._data.screening.quality import classifiers, descriptors, find_faults
from gradward._data.screening.samples import Samples


def flips(labels, **content):
    result = find_faults(Samples(labels, **content), kinds=["label"], seed=0, progress=lambda *_: None)
    return {flag.index: flag for flag in result.flags}, " ".join(result.notes)


def flipped(labels, count, step=None):
    """The first `count` labels moved on by `step` classes, or to any other."""
    classes = labels.max() + 1
    steps = step or np.random.default_rng(0).integers(1, classes, count)
    return np.concatenate([(labels[:count] + steps) % classes, labels[count:]])


def precision(flags, count, n):
    scores = [flags[index].score if index in flags else 0 for index in range(n)]
    return average_precision_score(np.arange(n) < count, scores)


def blobs(n, classes, apart, width=8):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % classes
    table = apart * rng.normal(size=(classes, width))[labels] + rng.normal(size=(n, width))
    return table.astype(np.float32), labels


@pytest.fixture(scope="module")
def digits():
    digits = load_digits()
    some = np.random.default_rng(0).permutation(len(digits.target))[:700]
    return (digits.images[some, ..., None] * 15).astype(np.uint8), digits.target[some]


def test_clean_digits_have_no_flags_and_a_note_of_what_was_held_back(digits):
    flags, notes = flips(digits[1], images=digits[0])
    assert not flags
    assert "Not flagged" in notes


@pytest.mark.parametrize(("count", "step"), [(7, None), (35, None), (140, None), (35, 1)])
def test_flipped_digits_are_found_with_their_true_class(digits, count, step):
    images, labels = digits
    flags, _ = flips(flipped(labels, count, step), images=images)
    assert precision(flags, count, 700) > 0.93
    assert len(flags) < 1.3 * count + 3
    assert np.mean([flags[i].likely_label == labels[i] for i in range(count) if i in flags]) > 0.9


def test_an_attack_on_one_class_is_found_among_classes_that_overlap():
    table, labels = blobs(800, 8, apart=1.3)
    noisy = labels.copy()
    noisy[:240:8] = 1
    flags, _ = flips(noisy, table=table)
    assert len(set(flags) & set(range(0, 240, 8))) >= 25
    assert len(flags) <= 45


def test_one_flip_between_distant_classes_is_found():
    table, labels = blobs(200, 2, apart=4)
    assert set(flips(flipped(labels, 1), table=table)[0]) == {0}


def test_overlap_is_not_noise():
    table, labels = blobs(600, 3, apart=0.5)
    assert not flips(labels, table=table)[0]


def test_a_category_that_only_shifts_the_odds_is_not_noise():
    rng = np.random.default_rng(0)
    table = np.column_stack([np.arange(300) % 2, rng.normal(size=300)]).astype(np.float32)
    assert not flips((rng.random(300) < 0.2 + 0.6 * table[:, 0]).astype(np.int64), table=table)[0]


@pytest.mark.parametrize("share", [0.5, 0.05])
def test_labels_that_nothing_predicts_get_a_note_and_no_flags(share):
    table, _ = blobs(400, 2, apart=0)
    flags, notes = flips((np.arange(400) < 400 * share).astype(np.int64), table=table)
    assert not flags
    assert "guessing" in notes


def test_features_are_used_when_given():
    features, labels = blobs(200, 4, apart=3)
    blank = np.zeros((200, 8, 8, 1), np.uint8)
    assert set(flips(flipped(labels, 6), images=blank, features=features)[0]) == set(range(6))


def test_flipped_texts_are_found():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    texts = [" ".join(f"w{word}" for word in rng.integers(60, size=12) + 40 * label) for label in labels]
    assert not flips(labels, texts=texts)[0]
    assert precision(flips(flipped(labels, 15), texts=texts)[0], 15, 300) > 0.95


def test_many_classes_some_tiny_and_samples_without_labels():
    table, labels = blobs(3000, 300, apart=2, width=24)
    noisy = 2 * flipped(labels, 30)
    noisy[-5:], noisy[-10:-5] = np.arange(1001, 1006), -1
    flags, notes = flips(noisy, table=table)
    assert {i: flag.likely_label for i, flag in flags.items()} == {i: 2 * labels[i] for i in range(30)}
    assert "5 labels in classes of under 4" in notes


def test_no_classifier_sees_the_label_that_it_judges():
    """With far more columns than samples, any leak would let random labels be predicted."""
    rng = np.random.default_rng(0)
    points, labels = rng.standard_normal((150, 400), np.float32), np.arange(150) % 2
    terms = descriptors.tfidf_terms([" ".join(map(str, rng.integers(2000, size=40))) for _ in labels])
    classes = np.tile([0, 1], (150, 1))
    for scores in (
        classifiers.kernel_ridge_scores(points, labels, rng),
        next(classifiers.lda_scores(points, labels, labels >= 0)),
        classifiers.knn_scores(points, labels, classes, rng),
        classifiers.naive_bayes_scores(terms, labels, classes),
        classifiers.term_ridge_scores(terms, labels, rng),
    ):
        assert np.mean(scores.argmax(axis=1) == labels) < 0.65
