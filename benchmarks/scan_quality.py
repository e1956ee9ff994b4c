"""The scan's `label`, `outlier` and `duplicate` findings beside cleanlab, and the cost of the whole command.

    python benchmarks/scan_quality.py           # accuracy; needs cleanlab, and the sets in scan_sets.py
    python benchmarks/scan_quality.py --cost    # time and memory, on a quiet machine

gradward's average precision counts only its flags: the rest score 0. cleanlab's is over its whole ranking.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from scan_sets import fashion, texts
from sklearn.datasets import load_digits, load_sample_image
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

from gradward._data.screening.quality import find_faults
from gradward._data.screening.samples import Samples

KINDS = ("duplicate", "outlier", "label")


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def flags_of(labels, kinds, **content):
    return find_faults(Samples(labels, **content), kinds=kinds, seed=0, progress=lambda *_: None).flags


def flipped(labels: np.ndarray, share: float, pairwise: bool = False) -> np.ndarray:
    rng, classes, noisy = np.random.default_rng(1), labels.max() + 1, labels.copy()
    chosen = rng.choice(len(labels), round(share * len(labels)), replace=False)
    noisy[chosen] = (labels[chosen] + (1 if pairwise else rng.integers(1, classes, len(chosen)))) % classes
    return noisy


def by_cleanlab(inputs, labels: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    """Its scores and its flags, over 5-fold logistic regression."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        chances = cross_val_predict(LogisticRegression(C=strength), inputs, labels, method="predict_proba")
    return 1 - get_label_quality_scores(labels, chances), find_label_issues(labels, chances, n_jobs=1)


def judged(wrong: np.ndarray, scores: np.ndarray, flagged: np.ndarray) -> list[str]:
    if not wrong.any():
        return ["", f"{flagged.sum():,}", "", ""]
    precision = f"{wrong[flagged].mean():.2f}" if flagged.any() else ""
    average = f"{average_precision_score(wrong, scores):.3f}"
    return [average, f"{flagged.sum():,}", precision, f"{flagged[wrong].mean():.2f}"]


def label_rows() -> None:
    parts = "average precision", "flags", "precision", "recall"
    heading("Flipped labels", "Set", "Flipped", *parts, *(f"cleanlab: {part}" for part in parts))
    (images, classes), (sentences, sides) = fashion(), texts()
    pixels = PCA(100, random_state=0).fit_transform(images.reshape(len(images), -1) / np.float32(255))
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit_transform(sentences)
    even = [(share, False) for share in (0, 0.01, 0.05, 0.2)]
    for name, content, labels, inputs, strength, cases in (
        ("20,000 images", {"images": images}, classes, pixels, 1, [*even, (0.05, True)]),
        (f"{len(sides):,} sentences", {"texts": sentences}, sides, terms, 3, even),
    ):
        for share, pairwise in cases:
            noisy, scores = flipped(labels, share, pairwise), np.zeros(len(labels))
            for flag in flags_of(noisy, ["label"], **content):
                scores[flag.index] = flag.score
            ours = judged(noisy != labels, scores, scores > 0)
            theirs = judged(noisy != labels, *by_cleanlab(inputs, noisy, strength))
            row(name, f"{share:.0%}{', to the next class' * pairwise}", *ours, *theirs)


def clean_rows() -> None:
    heading("Clean data", "Set", "Subsets", "With no finding", *(f"`{kind}`, in all" for kind in KINDS))
    digits, (sentences, sides) = load_digits(), texts()
    sets = {"1,797 digits": [(digits.target, {"images": (digits.images[..., None] * 15).astype(np.uint8)})]}
    for n, count in ((500, 10), (2000, 5), (5000, 2), (20_000, 1)):
        subsets = (fashion(n, seed) for seed in range(1, count + 1))
        sets[f"{n:,} images"] = [(labels, {"images": images}) for images, labels in subsets]
    sets[f"{len(sides):,} sentences"] = [(sides, {"texts": sentences})]
    for name, subsets in sets.items():
        found = [flags_of(labels, KINDS, **content) for labels, content in subsets]
        counts = Counter(flag.kind for flags in found for flag in flags)
        row(name, len(found), found.count(()), *(counts[kind] for kind in KINDS))


def resized(planes, side: int) -> np.ndarray:
    return np.array([Image.fromarray(each).resize((side, side), Image.BILINEAR) for each in planes])[
        ..., None
    ]


def as_jpeg(image: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image[..., 0]).save(file, "JPEG", quality=75)
    return np.array(Image.open(file))[..., None]


def planted_rows(count: int = 25, n: int = 5000) -> None:
    heading(f"{count} planted among {n:,}", "Planted", "Kind", "Found", "Others flagged")
    rng, images, sentences = np.random.default_rng(0), fashion(n)[0], texts()[0][:n]
    some, photo = images[:count], load_sample_image("china.jpg").mean(axis=2).astype(np.uint8)
    crops = [photo[y : y + 90, x : x + 90] for y, x in rng.integers(330, size=(count, 2))]
    letters = list("abcdefghijklmnopqrstuvwxyz     ")
    for name, kind, extra in (
        ("noise", "outlier", rng.integers(256, size=some.shape)),
        ("inverted images", "outlier", 255 - some),
        ("blank images", "outlier", 0 * some),
        ("parts of a photograph", "outlier", resized(crops, 28)),
        ("enlarged digits", "outlier", resized((load_digits().images[:count] * 15).astype(np.uint8), 28)),
        ("gibberish", "outlier", ["".join(rng.choice(letters, 80)) for _ in range(count)]),
        ("JPEG at quality 75", "duplicate", np.array([as_jpeg(image) for image in some])),
        ("noise of 8 levels", "duplicate", some + rng.normal(0, 8, some.shape)),
        ("brighter by 25 levels", "duplicate", some + 25.0),
        ("upper case", "duplicate", [text.upper() for text in sentences[:count]]),
        (
            "first word changed",
            "duplicate",
            [f"zebra {text.split(' ', 1)[-1]}" for text in sentences[:count]],
        ),
    ):
        if isinstance(extra, list):
            flags = flags_of(None, [kind], texts=sentences + extra)
        else:
            flags = flags_of(
                None, [kind], images=np.concatenate([images, extra.clip(0, 255).astype(np.uint8)])
            )
        found = sum(flag.index >= n for flag in flags)
        row(name, f"`{kind}`", found, len(flags) - found)


def many_classes(n: int) -> tuple[np.ndarray, np.ndarray]:
    """128 features in 5,000 classes, 200 of which have one sample."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.concatenate([np.arange(5000), rng.integers(4800, size=n - 5000)]))
    centres = rng.standard_normal((5000, 128), np.float32)
    return centres[labels] + rng.standard_normal((n, 128), np.float32), labels


# A child's peak memory starts at that of its parent, so a bare interpreter stands between.
_METER = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(code, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def cost(path: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU and peak gigabytes of one scan. Linux only."""
    command = [sys.executable, "-c", _METER, sys.executable, "-m", "gradward", "data", "scan", path, "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=1800)
    code, seconds, kilobytes = done.stdout.split()
    if code not in ("0", "1"):
        raise SystemExit(f"The scan failed with exit code {code}:\n{done.stderr}")
    return time.perf_counter() - start, float(seconds), int(kilobytes) * 1024 / 1e9


def cost_rows(scale: float) -> None:
    columns = "Wall, s", "CPU, s", "Peak, GB", "CPU over half the rows"
    heading(f"The whole of `gradward data scan`, on {os.cpu_count()} cores", "Input", *columns)
    for name, make, sizes in (
        ("images", fashion, (15_000, 30_000, 60_000)),
        ("x 128 features, 5,000 classes", many_classes, (50_000, 100_000)),
    ):
        before = None
        for n in (round(size * scale) for size in sizes):
            with tempfile.TemporaryDirectory() as folder:
                x, y = make(n)
                np.savez(path := Path(folder) / "set.npz", x=x, y=y)
                wall, seconds, peak = cost(path)
            growth = f"{seconds / before:.2f}" if before else ""
            row(f"{n:,} {name}", f"{wall:.0f}", f"{seconds:.0f}", f"{peak:.2f}", growth)
            before = seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cost", action="store_true", help="time the whole command instead")
    parser.add_argument("--scale", type=float, default=1, help="with --cost: a share of the rows, from 0.1")
    arguments = parser.parse_args()
    if arguments.cost:
        cost_rows(arguments.scale)
    else:
        label_rows()
        clean_rows()
        planted_rows()
