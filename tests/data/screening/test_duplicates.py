import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from gradward._data.screening.linalg import nearest_neighbours
from gradward._data.screening.quality import find_faults
from gradward._data.screening.samples import Samples

SENTENCE = "the harbour pilot guided a rusty tanker past nine quiet islands before dawn"


def duplicates(labels=None, **content):
    samples = Samples(None if labels is None else np.array(labels), **content)
    result = find_faults(samples, kinds=["duplicate"], seed=0, progress=lambda *_: None)
    return {flag.index: flag for flag in result.flags}, result.notes


def sentences(count):
    rng = np.random.default_rng(0)
    return [" ".join(f"w{word}" for word in rng.integers(500, size=12)) for _ in range(count)]


def as_jpeg(image, _rng):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=85)
    return np.array(Image.open(file))


@pytest.fixture(scope="module")
def photos():
    photo = load_sample_image("china.jpg")
    return np.array([photo[y : y + 24, x : x + 24] for y in range(200, 400, 24) for x in range(0, 360, 24)])


@pytest.mark.parametrize(
    "change",
    [
        lambda image, rng: image,
        lambda image, rng: image + rng.normal(0, 3, image.shape),
        lambda image, rng: image + 15.0,
        lambda image, rng: image * 0.8,
        as_jpeg,
    ],
    ids=["same", "noisy", "brighter", "dimmer", "jpeg"],
)
def test_a_changed_copy_of_an_image_points_to_the_first(photos, change):
    originals = np.argsort(photos.std(axis=(1, 2, 3)))[-30:-20]
    rng = np.random.default_rng(0)
    copies = np.clip([change(image, rng) for image in photos[originals]], 0, 255).astype(np.uint8)
    flags, _ = duplicates(images=np.concatenate([photos, copies]))
    assert {index: flag.related for index, flag in flags.items()} == {
        len(photos) + place: (original,) for place, original in enumerate(originals)
    }


def test_digits_that_only_look_alike_are_not_copies():
    digits = load_digits()
    assert not duplicates(images=(digits.images[..., None] * 15).astype(np.uint8))[0]
    assert not duplicates(table=digits.data.astype(np.float32))[0]


@pytest.mark.parametrize("grain", [0, 2])
def test_plain_pictures_are_copies_only_when_equal(photos, grain):
    rng = np.random.default_rng(0)
    sea = np.arange(60).reshape(60, 1, 1, 1) + np.array([20, 60, 140]) + rng.normal(0, grain, (60, 24, 24, 3))
    images = np.concatenate([photos, sea, sea[:1]]).astype(np.uint8)
    assert set(duplicates(images=images)[0]) == {len(images) - 1}


def test_conflicting_labels_score_highest_and_the_minority_above_all():
    texts = [*sentences(30), "a", "a", "b", "b", "b"]
    flags, _ = duplicates([0] * 30 + [0, 0, 1, 0, 1], texts=texts)
    assert set(flags) == {31, 32, 33, 34}
    assert flags[33].score > flags[32].score == flags[34].score > flags[31].score
    assert (flags[33].related, flags[33].likely_label) == ((32,), 1)
    assert (flags[32].related, flags[32].likely_label) == ((33,), None)


def test_the_copy_that_has_a_label_is_kept():
    flags, _ = duplicates([-1, 3, 3], texts=["a", "a", "a"])
    assert {index: flag.related for index, flag in flags.items()} == {0: (1,), 2: (1,)}


@pytest.mark.parametrize(
    ("other", "is_copy"),
    [
        (SENTENCE.upper(), True),
        (SENTENCE.replace(" ", " \t") + "!", True),
        (SENTENCE.replace("rusty", "ru\u200bsty").replace("a", "\uff41"), True),
        (SENTENCE.replace("rusty", "red"), True),
        (SENTENCE.replace("rusty ", ""), True),
        (SENTENCE.replace("guided a rusty tanker", "took his small boat"), False),
        (" ".join(sorted(SENTENCE.split())), False),
    ],
)
def test_texts_may_differ_in_form_or_in_a_word(other, is_copy):
    flags, _ = duplicates(texts=[SENTENCE, *sentences(50), other])
    assert set(flags) == ({51} if is_copy else set())


def test_short_texts_signs_and_templates_are_not_copies():
    template = [f"please send {n} crates of {fruit} to our shop" for n in range(20) for fruit in "abcde"]
    flags, notes = duplicates(texts=["a good film", "a bad film", ":-)", ":-(", *template])
    assert not flags
    assert "100 texts" in notes[0]


def test_rows_are_copies_in_any_units():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(300, 10)) * 10.0 ** np.arange(-4, 6)
    table = np.concatenate([table, table[:1], table[1:2] * 1.001]).astype(np.float32)
    assert {i: flag.related for i, flag in duplicates(table=table)[0].items()} == {300: (0,), 301: (1,)}


def test_rows_that_meet_by_chance_are_not_copies():
    rng = np.random.default_rng(0)
    flags, notes = duplicates(table=rng.integers(3, size=(500, 5)).astype(np.float32))
    assert not flags
    assert "by chance" in notes[0]
    assert not duplicates(table=rng.random((1000, 2), np.float32))[0]


def test_thousands_of_copies_make_one_group():
    texts = sentences(100) + [f"{SENTENCE} {n}" for n in range(2000)]
    rng = np.random.default_rng(0)
    table = rng.standard_normal((4000, 12), np.float32)
    table[2100:] *= 3
    table[100:2100] = table[100] + 1e-4 * table[100:2100]
    for content in ({"texts": texts}, {"table": table}):
        flags, _ = duplicates(**content)
        assert set(flags) == set(range(101, 2100))
        assert {flag.related for flag in flags.values()} == {(100,)}


def test_the_trees_find_most_true_neighbours_and_none_twice():
    rng = np.random.default_rng(0)
    points = rng.standard_normal((4000, 6), np.float32)
    found, distances = nearest_neighbours(points, 5, rng)
    exact = np.sort(np.linalg.norm(points[:100, None] - points, axis=2), axis=1)[:, 1:6]
    assert np.isclose(distances[:100], exact).mean() > 0.95
    assert all(len({index, *row}) == 6 for index, row in enumerate(found))
