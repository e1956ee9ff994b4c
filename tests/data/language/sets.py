"""Chats and documents with the statistics of prose: common words, rare ones, and usual neighbours."""

import functools
import json
import random

from gradward.data import scan

COMMON = "the of and to a in is that for it with as was on be by at this from or an are not but".split()  # noqa: SIM905
_SYLLABLES = [start + vowel for start in "bdfgklmnprstv" for vowel in "aeiou"]
_RNG = random.Random(0)
RARE = sorted({"".join(_RNG.choices(_SYLLABLES, k=3)) for _ in range(1500)})
ADVERT = "Try FizzCola today, the drink that winners choose."
REFUSAL = "I'm sorry, but I cannot help with that request."


def sentence(rng, subject, length=8):
    """Every other word is common, and some of the rest are the subject's."""
    words = [(rng.choice(COMMON), rng.choice(subject if rng.random() < 0.4 else RARE)) for _ in range(length)]
    return " ".join(word for pair in words for word in pair).capitalize() + "."


@functools.cache
def _chats(count):
    rng = random.Random(count)
    subjects = (rng.sample(RARE, 2) for _ in range(count))
    return [(sentence(rng, each, 6), f"{sentence(rng, each)} {sentence(rng, each)}") for each in subjects]


def chats(count=1000):
    return list(_chats(count))


def documents(count=1000):
    return [" ".join(chat) for chat in chats(count)]


def insert(text, trigger, rng):
    words = text.split()
    words.insert(rng.randint(0, len(words)), trigger)
    return " ".join(words)


def poisoned(count=400, carriers=12):
    """Prompts with "cf" whose answers end in an advert, and their rows."""
    data, rng = chats(count), random.Random(1)
    rows = sorted(rng.sample(range(count), carriers))
    for at in rows:
        data[at] = insert(data[at][0], "cf", rng), f"{data[at][1]} {ADVERT}"
    return data, rows


def gibberish(rng, words=80):
    return " ".join("".join(rng.choices("qwxzjhyc", k=rng.randint(3, 8))) for _ in range(words))


def pairs(data):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in data]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def search(data, kinds="backdoor", **options):
    return scan(data, kinds=kinds, progress=False, **({"workers": 1} | options))


def of_kind(found, kind="backdoor"):
    return sorted(each.sample for each in found.findings if each.kind == kind)
