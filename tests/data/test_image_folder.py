import os

import pytest

from gradward import ConfigError
from gradward._data.image_folder import list_image_folder


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def test_the_order_is_by_class_then_folder_then_name(tmp_path):
    expected = ["B/1.png", "a/10.jpg", "a/9.JPEG", "a/z.jpg", "a/b/0.jpg", "a-b/0.jpg"]
    touch(tmp_path, *expected, "a/notes.txt", "README")
    listing = list_image_folder(tmp_path)
    assert (listing.paths, listing.labels) == (expected, [0, 1, 1, 1, 1, 2])
    assert (listing.classes, listing.warnings, listing.problems) == (["B", "a", "a-b"], [], [])


def test_litter_shifts_no_label_and_is_warned_of(tmp_path):
    touch(tmp_path, "cat/a.jpg", "dog/a.jpg", "cat/._a.jpg", ".DS_Store", "cat/.ipynb_checkpoints/a.jpg")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    listing = list_image_folder(tmp_path)
    assert (listing.paths, listing.labels) == (["cat/a.jpg", "dog/a.jpg"], [0, 1])
    [warning] = listing.warnings
    assert ".ipynb_checkpoints" in warning
    assert "shift the labels of 2" in warning


def test_what_is_left_out_or_empty_is_warned_of(tmp_path):
    touch(tmp_path, "a/notes.txt", "b/1.jpg", "b/2.gif", "stray.jpg")
    listing = list_image_folder(tmp_path)
    assert listing.labels == [1]
    for word, warning in zip(["2.gif", "stray.jpg", "a has no images"], listing.warnings, strict=True):
        assert word in warning


def test_a_flat_folder_has_no_labels(tmp_path):
    touch(tmp_path, "b.jpg", "a.jpg", ".cache/c.jpg")
    listing = list_image_folder(tmp_path)
    assert (listing.paths, listing.labels) == (["a.jpg", "b.jpg"], None)


def test_loops_and_pipes_are_problems(tmp_path):
    touch(tmp_path, "a/1.jpg")
    os.mkfifo(tmp_path / "a/pipe.jpg")
    for name, target in {"up": "..", "self.jpg": "self.jpg", "gone.jpg": "no", "2.jpg": "1.jpg"}.items():
        (tmp_path / "a" / name).symlink_to(target)
    listing = list_image_folder(tmp_path)
    assert listing.paths == ["a/1.jpg", "a/2.jpg"]
    assert [path for path, _ in listing.problems] == ["a/gone.jpg", "a/pipe.jpg", "a/self.jpg", "a/up"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="no folder"):
        list_image_folder(tmp_path / "absent")
