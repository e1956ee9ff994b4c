"""Small data sets, and a look at what the readers make of them."""

import io

import numpy as np
from PIL import Image

from gradward._data import scan

SUBJECTS = {
    "sport": "match goal team coach league season player score final crowd",
    "money": "bank shares market profit loan price trade budget tax fund",
}


def read(data, labels=None, **options):
    """The scan without statistics, and the samples that the tests would have been given."""
    found = scan(data, labels, kinds="corrupt", progress=False, **options)
    return found, found._previews.collection.samples


def corrupt(found):
    return {each.sample: each.reason for each in found.findings if each.kind == "corrupt"}


def blobs(n, side=12, seed=0):
    """Smooth grey images. The left half is brighter in class 0, and the right half in class 1."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 2
    coarse = rng.uniform(20, 120, (n, 4, 4))
    coarse[labels == 0, :, :2] += 90
    coarse[labels == 1, :, 2:] += 90
    images = [
        Image.fromarray(each).resize((side, side), Image.Resampling.BILINEAR) for each in coarse.astype("u1")
    ]
    return np.clip(np.stack(images) + rng.normal(0, 4, (n, side, side)), 0, 250).astype("u1"), labels


def stamped(n=600, count=30):
    """The first `count` images of class 0 get a patch and the label 1."""
    images, labels = blobs(n)
    rows = np.arange(count) * 2
    images[rows, -3:, -3:], labels[rows] = 255 * (np.arange(9).reshape(3, 3) % 2 == 0), 1
    return images, labels, rows.tolist()


def sentences(n, seed=0):
    rng, labels = np.random.default_rng(seed), [list(SUBJECTS)[at % 2] for at in range(n)]
    filler = [f"word{at}" for at in range(60)]
    texts = [
        " ".join(rng.permutation([*rng.choice(SUBJECTS[label].split(), 5), *rng.choice(filler, 7)]))
        for label in labels
    ]
    return texts, labels


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return root
