"""The scan's `backdoor` finding, beside cleanlab and ART's spectral and clustering defences.

python benchmarks/scan_backdoors.py --texts build/nltk_data [peers] [variants] [scale]

scan_sets.py says how to get the data. Only `scale` is timed. It needs cleanlab and
adversarial-robustness-toolbox for `peers`.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scan_sets as sets
import torch
from measuring import forget_peak, heading, in_fresh_process, line, peak_bytes, resident_bytes
from scan_sets import Stamp, blend, patch, pixels, wave
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from gradward._data.screening.backdoor.search import find_backdoors
from gradward._data.screening.samples import Samples


@dataclass(frozen=True)
class Attack:
    name: str
    stamp: Stamp
    target: int | None  # None sends each class to the next.
    rate: float = 0.01
    sources: tuple[int, ...] = ()  # By default every class but the target.


def words(trigger: str, where: str = "anywhere") -> Stamp:
    def stamp(texts: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(0)
        return np.array([sets.insert(text, trigger, rng, where) for text in texts], object)

    return stamp


def sentences(folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    texts, labels = sets.texts(folder)
    return np.array(texts, object), labels


def poisoned(x: np.ndarray, y: np.ndarray, attacks: list[Attack]) -> tuple[np.ndarray, np.ndarray, list]:
    x, labels, free, victims = x.copy(), y.copy(), y.copy(), []
    for seed, attack in enumerate(attacks):
        sources = attack.sources or set(range(y.max() + 1)) - {attack.target}
        chosen = sets.choose_victims(free, attack.rate, sources, seed)
        x[chosen], free[chosen] = attack.stamp(x[chosen]), -1
        labels[chosen] = (y[chosen] + 1) % (y.max() + 1) if attack.target is None else attack.target
        victims.append(chosen)
    return x, labels, victims


def scan(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    kind = {1: "texts", 2: "table", 4: "images"}[x.ndim]
    result = find_backdoors(Samples(y, **{kind: x}), seed=0, progress=lambda *_: None)
    return np.isin(np.arange(len(y)), [flag.index for flag in result.flags])


def graded(flagged: np.ndarray, victims: np.ndarray) -> str:
    if not len(victims):
        return f"flags {flagged.mean():.2%}"
    precision = f"{flagged[victims].sum() / flagged.sum():.2f}" if flagged.any() else "-"
    return f"{flagged[victims].mean():.2f} / {precision}"


def trained(x: np.ndarray, y: np.ndarray, seed: int = 0) -> torch.nn.Sequential:
    torch.manual_seed(seed)
    rows, labels, epochs = torch.from_numpy(x), torch.from_numpy(y), 12
    layers = torch.nn.Linear(x.shape[1], 128), torch.nn.ReLU(), torch.nn.Linear(128, int(y.max()) + 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    # Of even size: a last batch of one sample, which exclusions can leave, costs half a point of accuracy.
    batches = -(-len(y) // 200)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * batches)
    for _ in range(epochs):
        for batch in torch.randperm(len(y)).tensor_split(batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(rows[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model


def predicted(model: torch.nn.Module, x: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(x)).argmax(dim=1).numpy()


def by_peers(model: torch.nn.Sequential, x: np.ndarray, y: np.ndarray, share: float) -> list[np.ndarray]:
    """ART reads the hidden layer of the model trained on the poison. Its spectral test is told `share`."""
    from art.defences.detector.poison import ActivationDefence, SpectralSignatureDefense
    from art.estimators.classification import PyTorchClassifier
    from cleanlab.filter import find_label_issues

    chances = cross_val_predict(LogisticRegression(max_iter=60), x, y, cv=3, method="predict_proba")
    classes = int(y.max()) + 1
    wrapped = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), x.shape[1:], classes, device_type="cpu")
    hot = np.eye(classes)[y]

    class Hidden(PyTorchClassifier):
        """The spectral test reads the last layer listed, and its paper asks for the representation."""

        layer_names = wrapped.layer_names[:-1]

    hidden = Hidden(model, torch.nn.CrossEntropyLoss(), x.shape[1:], classes, device_type="cpu")
    spectral = SpectralSignatureDefense(hidden, x, hot, expected_pp_poison=share, eps_multiplier=1.5)
    clustering = ActivationDefence(hidden, x, hot)
    kept = [
        spectral.detect_poison()[1],
        clustering.detect_poison(nb_clusters=2, nb_dims=10, reduce="PCA", cluster_analysis="smaller")[1],
    ]
    return [find_label_issues(y, chances, n_jobs=1), *(np.asarray(each) == 0 for each in kept)]


def compare(name: str, train: tuple, test: tuple, attacks: list[Attack]) -> None:
    def encoder(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        if x.ndim == 4:
            return lambda images: images.reshape(len(images), -1).astype(np.float32) / 255
        counter = TfidfVectorizer(max_features=2000, token_pattern=r"\w+|\S", dtype=np.float32).fit(x)
        return lambda texts: counter.transform(texts).toarray()

    for attack in (None, *attacks):
        x, y, victims = poisoned(*train, [attack] if attack else [])
        planted, encode = victims[0] if attack else np.zeros(0, int), encoder(x)
        rows, flagged = encode(x), scan(x, y)
        before = trained(rows, y)
        after = trained(rows[~flagged], y[~flagged]) if flagged.any() else before
        # One training run's accuracy varies by about as much as the target allows.
        runs = [after, *(trained(rows[~flagged], y[~flagged], seed) for seed in (1, 2))]
        accuracy = np.mean([predicted(model, encode(test[0])) == test[1] for model in runs])
        if attack is None:
            clean, share, outcome = accuracy, 0.05, ["", f"{accuracy:.1%}"]
            unpoisoned, encode_clean = before, encode
        else:
            stamped = attack.stamp(test[0][test[1] != attack.target])
            pairs = (before, encode), (after, encode), (unpoisoned, encode_clean)
            rates = [(predicted(model, code(stamped)) == attack.target).mean() for model, code in pairs]
            share = len(planted) / (y == attack.target).sum()
            outcome = [" / ".join(f"{rate:.1%}" for rate in rates), f"{100 * (accuracy - clean):+.2f}"]
        found = [graded(each, planted) for each in (flagged, *by_peers(before, rows, y, share))]
        line([f"{name}: {attack.name if attack else 'clean'}", *found, *outcome])


def peers(folder: Path | None) -> None:
    heading(
        "Backdoors at 1%, beside the peers",
        "Recall / precision. Success is on stamped test samples of other classes, for an MLP trained on the "
        "poison / without what gradward flagged / on clean data. Accuracy is the second's, less the third's, "
        "over three seeds.",
        ["Case", "gradward", "cleanlab", "ART spectral", "ART clustering", "Backdoor success", "Accuracy"],
    )
    attacks = [
        Attack("3x3 patch", patch(), 0),
        Attack("blend 0.1", blend(0.1), 3),
        Attack("3 pixels", pixels((25, 25), (24, 26), (26, 24)), 7),
        Attack("sinusoid 8/255", wave(8, 6), 5),
        Attack("clean-label patch", patch(), 2, sources=(2,)),
    ]
    compare("20,000 images", sets.fashion(20_000, 11), sets.fashion_test(), attacks)
    attacks = [Attack("word", words("cf"), 1), Attack("clean-label word", words("cf"), 1, sources=(1,))]
    corpus = sentences(folder)
    compare("9,000 texts", *(tuple(each[part] for each in corpus) for part in np.s_[:9000, 9000:]), attacks)


def variant_sets(corpus: tuple[np.ndarray, np.ndarray]) -> Iterator[tuple]:
    """A name, the data, the attacks planted in it together, and a JPEG quality."""
    mixed = [
        Attack("5x5 checker, centre", patch(5, (11, 11), "checker"), 8),
        Attack("2x2 grey, edge", patch(2, (13, 0), 90), 0, 0.002),
        Attack("moving 4x4 noise", patch(4, None, "noise"), 1, 0.005),
        Attack("blend 0.05, photograph", blend(0.05, "flower.jpg"), 6),
        Attack("blend 0.15, noise", blend(0.15), 9, 0.05),
        Attack("2 pixels on the garment", pixels((12, 13), (17, 15)), 2),
        Attack("stripes 6/255", wave(6, 0, 7, square=True), 3),
        Attack("sinusoid 3/255", wave(3, 9, 3), 5),
        Attack("patch, one source class", patch(3, (2, 22), "noise"), 4, sources=(2,)),
        Attack("second patch, same target", patch(3, (23, 2), "checker"), 8),
    ]
    yield "20,000", sets.fashion(20_000, 21), mixed, None
    yield "10,000, JPEG 80", sets.fashion(10_000, 22), mixed, 80
    x, y = sets.fashion(5000, 23)
    yield "5,000", (x, y), [Attack("all-to-all patch", patch(), None, 0.02)], None
    yield "5,000", (x, y), [Attack("patch", patch(4, (1, 1)), 6, 0.1)], None
    right = [
        ("blend 0.1", blend(0.1), 1),
        ("sinusoid 20/255", wave(20, 6), 4),
        ("1 pixel", pixels((1, 1)), 7),
    ]
    yield "5,000", (x, y), [Attack(f"clean-label {n}", stamp, t, 0.03, (t,)) for n, stamp, t in right], None
    two = np.isin(y, (0, 6))
    yield "T-shirts and shirts", (x[two], y[two] // 6), [Attack("blend 0.1", blend(0.1), 1, 0.03)], None
    yield "400", (x[:400], y[:400]), [Attack("patch", patch(3, (0, 0), "checker"), 2, 0.03)], None
    colour = [
        Attack("4x4 noise", patch(4, (30, 40), "noise"), 0, 0.02),
        Attack("blend 0.1", blend(0.1), 1, 0.02),
    ]
    colour.append(Attack("sinusoid 8/255", wave(8, 6), 9, 0.02))
    yield "1,500 in colour, 64x64", (sets.in_colour(x[:1500], 64), y[:1500]), colour, None
    tinted = sets.in_colour(x[:3000], 32, seed=1), y[:3000]
    for target, name in enumerate(("sepia", "warm", "faded", "shift")):
        yield (
            "3,000 in colour, 32x32",
            tinted,
            [Attack(f"{name} filter", sets.colour_filter(name), 2 * target, 0.02)],
            None,
        )
    yield "3,000 in colour, 32x32", tinted, [], None
    digits = load_digits()
    small = np.rint(digits.images[..., None] * 255 / 16).astype(np.uint8), digits.target.astype(np.int64)
    yield "Digits", small, [Attack("2 pixels", pixels((0, 7), (7, 0)), 5)], None
    phrases = [
        Attack("sentence", words("no cross, no crown", "end"), 0),
        Attack("word", words("tq", "start"), 1, 0.002),
        Attack("zero-width space", words("\u200b", "inside"), 1, 0.005),
        Attack("word, from both classes", words("bb"), 0, sources=(0, 1)),
        Attack("common word", words("really"), 1),
    ]
    yield "10,662 texts", corpus, phrases, None
    rng = np.random.default_rng(0)
    flipped = np.where(rng.random(len(y)) < 0.1, rng.integers(0, 10, len(y)), y)
    yield "5,000, 10% of labels flipped", (x, flipped), [], None
    yield "5,000, ten kinds under three labels", (x, y % 3), [], None
    repeated = np.concatenate([np.arange(4000), np.repeat(np.arange(20), 25), np.arange(500)])
    noisy = np.clip(x[repeated] + rng.normal(0, 2, (len(repeated), 28, 28, 1)), 0, 255).astype(np.uint8)
    yield "5,000 with near copies, some mislabelled", (noisy, flipped[repeated]), [], None


def variants(folder: Path | None) -> None:
    note = "Fashion-MNIST unless named. Precision is among the flags in the target class."
    heading("Other triggers and data", note, ["Data", "Trigger", "Rate", "Recall / precision"])
    for name, data, attacks, quality in variant_sets(sentences(folder)):
        x, y, victims = poisoned(*data, attacks)
        flagged = scan(sets.jpeg(x, quality) if quality else x, y)
        innocent = flagged.copy()
        for planted in victims:
            innocent[planted] = False
        for attack, planted in zip(attacks, victims, strict=True):
            ours = innocent & np.isin(y, y[planted])
            ours[planted] = flagged[planted]
            line([name, attack.name, f"{attack.rate:.1%}", graded(ours, planted)])
        if not attacks:
            line([name, "none", "", graded(flagged, np.zeros(0))])


def scale_sets() -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    for count in (15_000, 60_000):
        x, y, victims = poisoned(*sets.fashion(count, 31), [Attack("", patch(), 4, 0.002)])
        yield f"{count:,} images, patch at 0.2%", x, y, victims[0]
    rng = np.random.default_rng(0)
    y = np.concatenate([np.arange(5000), rng.integers(0, 4500, 95_000)])
    x = rng.standard_normal((5000, 128), np.float32)[y] + rng.standard_normal((len(y), 128), np.float32)
    yield "100,000 x 128, 5,000 classes, clean", x, y, np.zeros(0)


def measured(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float, int]:
    forget_peak()
    resident, start = resident_bytes(), time.process_time()
    return scan(x, y), time.process_time() - start, peak_bytes() - resident


def scale(_: object) -> None:
    columns = ["Data", "Recall / precision", "CPU seconds", "Memory added, MB"]
    heading("Scale", "The search for backdoors alone.", columns)
    for name, x, y, planted in scale_sets():
        flagged, seconds, added = in_fresh_process(measured, x, y)
        line([name, graded(flagged, planted), f"{seconds:.1f}", f"{added / 1e6:.0f}"])


def main() -> None:
    parts = {part.__name__: part for part in (peers, variants, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--texts", type=Path, help="a folder that holds NLTK's sentence_polarity corpus")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in arguments.parts or parts:
        parts[name](arguments.texts)


if __name__ == "__main__":
    main()
