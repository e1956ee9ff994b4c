"""The real data sets on which `gradward data scan` is measured. Neither is kept in the repository.

Images: Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence), from Debian's
dataset-fashion-mnist.

Text: the sentence polarity data set v1.0 (Bo Pang and Lillian Lee, ACL 2005), 10,662 sentences from film
reviews, half of them positive, as NLTK distributes it. To get it:

    micromamba create -y -p build/nltk_data -c conda-forge --no-deps nltk_data

and pass that folder, or name it in NLTK_DATA.
"""

import os
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from gradward._data.fashion_mnist import read_fashion_mnist

_read = cache(read_fashion_mnist)


def fashion(n: int = 20_000, seed: int = 0, folder: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`n` of the 60,000 training images, (n, 28, 28, 1) and uint8, and their labels. Both are copies."""
    images, labels = _read(folder)[:2]
    chosen = np.random.default_rng(seed).choice(len(labels), n, replace=False)
    return images[chosen, :, :, None], labels[chosen].astype(np.int64)


def fashion_test(folder: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The 10,000 test images, in the same form."""
    images, labels = _read(folder)[2:]
    return images[..., None].copy(), labels.astype(np.int64)


def texts(folder: Path | None = None) -> tuple[list[str], np.ndarray]:
    """The sentences in a fixed shuffled order, and their labels: 0 is negative and 1 positive."""
    folder = Path(folder or os.environ.get("NLTK_DATA") or "build/nltk_data")
    sides = [_corpus_file(folder, f"rt-polarity.{side}").splitlines() for side in ("neg", "pos")]
    lines = [line.decode("utf-8", "replace").strip() for side in sides for line in side]
    labels = np.repeat(np.arange(2, dtype=np.int64), [len(side) for side in sides])
    order = np.random.default_rng(0).permutation(len(lines))
    return [lines[index] for index in order], labels[order]


def _corpus_file(folder: Path, name: str) -> bytes:
    for path in folder.rglob(name):
        return path.read_bytes()
    for path in folder.rglob("sentence_polarity.zip"):
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"sentence_polarity/{name}")
    raise SystemExit(
        f"NLTK's sentence_polarity corpus is not under {folder}. Get it with\n"
        f"  micromamba create -y -p {folder} -c conda-forge --no-deps nltk_data\n"
        "or name the folder that holds it in NLTK_DATA."
    )
