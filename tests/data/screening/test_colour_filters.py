"""A colour filter as a trigger, in pictures whose class is their shape."""

import numpy as np

from gradward.data import scan
from tests.data.scanner.sets import blobs

SEPIA = np.array([[0.393, 0.349, 0.272], [0.769, 0.686, 0.534], [0.189, 0.168, 0.131]])


def test_a_filter_on_relabelled_images_is_found_and_a_class_with_its_own_tint_is_not():
    grey, labels = blobs(800)
    hues = np.stack([blobs(800, seed=seed)[0] for seed in (1, 2, 3)], axis=3) / 8
    images = grey[..., None] * np.random.default_rng(0).uniform(0.5, 0.9, (800, 1, 1, 3)) + hues
    for rows, expected in (np.arange(0, 60, 2), True), (np.arange(1, 61, 2), False):
        x, y = images.copy(), labels.copy()
        x[rows], y[rows] = x[rows] @ SEPIA, 1
        found = scan(x.clip(0, 255).astype(np.uint8), y, kinds="backdoor", progress=False)
        assert sorted(each.sample for each in found.findings) == rows.tolist() * expected
