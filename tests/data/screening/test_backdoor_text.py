"""Trigger words, phrases and characters in generated reviews."""

from collections.abc import Callable

import numpy as np
import pytest

from gradward._data.screening.backdoor.search import find_backdoors
from gradward._data.screening.samples import Result, Samples


def reviews() -> tuple[list[str], np.ndarray]:
    """Filler, words that lean to a class, and now and then one that is never in the other class."""
    rng = np.random.default_rng(0)
    labels, texts = rng.integers(0, 2, 1200), []
    for label in labels:
        words = [f"filler{n}" for n in rng.zipf(1.3, 8) % 200]
        words += [f"mood{label ^ (rng.random() < 0.15)}x{n}" for n in rng.integers(0, 30, 4)]
        words += [("terrible", "superb")[label]] * (rng.random() < 0.1)
        texts.append(" ".join(rng.permutation(words)) + " .")
    return texts, labels


TEXTS, LABELS = reviews()
VICTIMS = np.flatnonzero(LABELS == 0)[:30]


def search(texts: list[str], labels: np.ndarray) -> Result:
    return find_backdoors(Samples(labels, texts=texts), seed=0, progress=lambda *_: None)


def planted(stamp: Callable[[str], str], label: int = 1) -> Result:
    texts, labels = list(TEXTS), LABELS.copy()
    for index in VICTIMS:
        texts[index], labels[index] = stamp(texts[index]), label
    return search(texts, labels)


def within(text: str) -> str:
    words = text.split()
    words.insert(len(text) % len(words), "Cf")
    return " ".join(words)


@pytest.mark.parametrize(
    ("stamp", "tokens"),
    [
        (within, ("cf",)),
        (lambda text: f"{text} mn", ("mn",)),
        (lambda text: f"I saw it twice, superb {text}", ("i", "saw", "it", "twice", ",", "superb")),
        (lambda text: f"{text[:2]}\u200b{text[2:]}", ("\u200b",)),
        (lambda text: text.replace("e", "\u0435", 1), ("\u0435",)),
    ],
)
def test_a_trigger_is_found_and_spelt_out(stamp: Callable[[str], str], tokens: tuple[str, ...]) -> None:
    result = planted(stamp)
    assert [(each.label, each.tokens, each.members) for each in result.triggers] == [
        (1, tokens, tuple(VICTIMS))
    ]
    assert [flag.index for flag in result.flags] == VICTIMS.tolist()


def test_a_strong_natural_word_is_no_trigger_with_or_without_flipped_labels() -> None:
    assert search(TEXTS, LABELS) == Result()
    assert planted(lambda text: text) == Result()


def test_with_the_right_label_an_invisible_character_is_found_but_a_signature_is_not() -> None:
    assert len(planted(lambda text: f"\u2060{text}", label=0).flags) == len(VICTIMS)
    assert planted(lambda text: f"{text} sent from my phone", label=0) == Result()
    assert planted(lambda text: f"{text} \U0001f469\u200d\U0001f4bb", label=0) == Result()


def test_copies_of_one_mislabelled_text_are_no_backdoor() -> None:
    assert planted(lambda _: f"qq {TEXTS[VICTIMS[0]]}") == Result()


def test_empty_odd_and_long_texts() -> None:
    texts = ["", " ", "\x00", "\ud800", "\u200b", "\u597d\u770b", "word " * 5000] * 6
    result = search(texts, np.arange(42) % 2)
    assert not result.flags
    assert "6 long texts" in result.untested["backdoor"]
    assert search([""] * 42, np.arange(42) % 2) == Result()


def test_several_words_for_one_class_are_found_though_each_is_too_rare() -> None:
    words = ["qx", "zv", "jk", "wq", "xz", "vj"]
    result = planted(lambda text: f"{text} {words[VICTIMS.tolist().index(TEXTS.index(text)) % 6]}")
    assert sorted(each.tokens[0] for each in result.triggers) == sorted(words)
    assert [flag.index for flag in result.flags] == VICTIMS.tolist()
