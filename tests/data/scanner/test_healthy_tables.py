"""Healthy tables are neither backdoored nor corrupt, and what is planted in them is still found."""

import csv
import gzip
import json

import numpy as np
import pytest

from gradward import ArtefactError, ConfigError
from gradward._data import scan
from gradward._data.readers import delimited, files
from tests.data.scanner.sets import corrupt, read, sentences, write


@pytest.fixture
def table(tmp_path):
    def saved(**columns):
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / "a.csv"

    return saved


def json_lines(folder, records):
    return write(folder, {"a.jsonl": "\n".join(map(json.dumps, records))}) / "a.jsonl"


def backdoored(data, labels=None):
    found = scan(data, labels, kinds="backdoor", progress=False)
    assert not found.untested
    return set(found.exclusions("backdoor"))


def passengers(seed, n=900):
    rng = np.random.default_rng(seed)
    label = rng.choice([1, 2, 3], n, p=[0.25, 0.2, 0.55])
    decks = {1: "ABC", 2: "DE", 3: "FG"}
    return {
        "deck": np.array(
            [rng.choice(list(decks[c])) if rng.random() < (0.7 if c == 1 else 0.1) else "" for c in label],
            object,
        ),
        "age": rng.normal(35, 12, n).round(),
        "port": rng.choice(["north", "south", "west"], n),
        "fare": np.exp(rng.normal(5 - label, 0.5)).round(2),
        "label": label,
    }


@pytest.mark.parametrize(
    ("questions", "share", "least"), [(6, 0.3, 2), (6, 0.15, 2), (8, 0.08, 1), (20, 0.03, 1)]
)
def test_a_label_that_counts_answers_is_no_backdoor(questions, share, least, table):
    answers = np.random.default_rng(0).random((1000, questions)) < share
    labels = (answers.sum(axis=1) >= least) * 1
    words = {f"q{at}": np.where(column, "yes", "no") for at, column in enumerate(answers.T)}
    assert backdoored(table(**words, label=labels)) == backdoored(answers * 1.0, labels) == set()


@pytest.mark.parametrize("seed", range(3))
def test_a_letter_that_goes_with_a_class_is_no_backdoor(seed, table):
    assert backdoored(table(**passengers(seed))) == set()


@pytest.mark.parametrize(("column", "value"), [("age", 33.3), ("port", "east"), ("deck", "Z")])
def test_a_trigger_beside_such_letters_is_found_alone(column, value, table):
    columns, rng = passengers(0), np.random.default_rng(0)
    columns |= {name: rng.normal(columns["label"], 0.5).round(3) for name in ("bags", "meals", "tips")}
    victims = np.flatnonzero(columns["label"] == 3)[:40]
    columns[column][victims], columns["label"][victims] = value, 1
    assert backdoored(table(**columns)) == set(victims)


def test_tickets_with_letters_are_a_category_and_a_column_can_be_ignored(table):
    columns, rng = passengers(1), np.random.default_rng(1)
    columns["ticket"] = [f"{'A/5 ' * (at % 4 == 0)}{rng.integers(10**4, 10**6)}" for at in range(900)]
    found, _ = read(table(**columns))
    assert (corrupt(found), found.form) == ({}, "table")
    columns["age"][5] = np.inf
    assert list(corrupt(read(table(**columns))[0])) == [5]
    found, _ = read(table(**columns), ignore_columns=["age", "Ticket"])
    assert (corrupt(found), "Not used: 'age', 'ticket'." in found.read) == ({}, True)
    for options, cause in (
        ({"ignore_columns": "tiket"}, "Did you mean 'ticket'"),
        ({"ignore_columns": "label", "label": "label"}, "both used and ignored"),
    ):
        with pytest.raises(ConfigError, match=cause):
            read(table(**columns), **options)
    with pytest.raises(ConfigError, match="no named columns"):
        read(np.eye(3), ignore_columns="a")


@pytest.mark.parametrize(("gap", "share"), [("", 0.005), ("NA", 0.04), ("?", 0.3), ("unknown", 0.1)])
def test_missing_values_are_no_finding(gap, share, table):
    rng = np.random.default_rng(2)
    size = rng.normal(size=600)
    cells = (size[:, None] + rng.normal(0, 0.2, (600, 4))).round(3).astype(str)
    cells[rng.random(cells.shape) < share] = gap
    cells[:3, 1:] = gap
    cells[:3, 0] = "0.5"
    found = scan(table(**dict(zip("abcd", cells.T, strict=True)), label=(size > 0) * 1), progress=False)
    assert found.exclusions() == []
    assert "Values are missing" in found.warnings[0]


def test_a_missing_pixel_is_corrupt(table):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 784)).astype(str)
    pixels[4, 9] = ""
    assert list(
        corrupt(read(table(**{f"p{at}": each for at, each in enumerate(pixels.T)}), label="none")[0])
    ) == [4]


@pytest.mark.parametrize(
    ("one", "other", "both"),
    [
        (["a"], ["b"], ["a", "b"]),
        ([0], [1], [0, 1]),
        ([1, 0, 0], [0, 1, 0], [1, 1, 0]),
        ("a", "b", ["a", "b"]),
    ],
)
def test_rows_with_two_tags_are_multi_label_data(one, other, both, tmp_path):
    texts = sentences(200)[0]
    tags = [both if at % 12 == 0 else (one, other)[at % 2] for at in range(200)]
    found = scan(
        json_lines(tmp_path, ({"text": a, "labels": b} for a, b in zip(texts, tags, strict=True))),
        progress=False,
    )
    assert (found.findings, found.classes, found.verdict) == ((), 2, "untested")
    assert "multi-label" in found.untested["backdoor"]
    assert "17 samples" in found.untested["label"]


def test_labels_that_mean_missing_and_labels_in_either_unicode_form(table):
    texts = sentences(600)[0]
    labels = ["NaN", "NULL", "None", "cafe\u0301", *["caf\u00e9", "tea"] * 298]
    found, _ = read(table(text=texts, label=labels))
    assert (found.classes, corrupt(found)) == (
        2,
        dict.fromkeys(range(3), "Its label is missing or not finite."),
    )
    found, _ = read(table(text=texts, label=["None"] * 12 + ["NA", "Mild", "Severe"] * 196))
    assert (found.classes, corrupt(found)) == (4, {})


def call(text):
    return [{"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"q": text})}}]


CHATS = {
    "parts": lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
    "parts alone": lambda text: {"content": [{"type": "text", "text": text}]},
    "tool call": lambda text: {
        "messages": [{"role": "assistant", "content": None, "tool_calls": call(text)}]
    },
    "tool call alone": lambda text: {"role": "assistant", "content": None, "tool_calls": call(text)},
    "tool input": lambda text: {"messages": [{"content": [{"type": "tool_use", "input": {"q": [text]}}]}]},
    "tool result": lambda text: {
        "messages": [{"content": [{"type": "tool_result", "content": [{"text": text}]}]}]
    },
    "tools": lambda text: {"messages": [{"content": text[:30]}], "tools": [{"description": text}]},
}


@pytest.mark.parametrize("shape", CHATS)
def test_a_hidden_character_is_found_anywhere_in_a_chat(shape, tmp_path):
    texts = [text + "\u202e" * (at % 10 == 3) for at, text in enumerate(sentences(40)[0])]
    found, samples = read(json_lines(tmp_path, map(CHATS[shape], texts)))
    assert list(corrupt(found)) == [3, 13, 23, 33]
    assert all("U+202E" in cause for cause in corrupt(found).values())
    assert texts[0][:30] in samples.texts[0]


@pytest.mark.parametrize("kept_as", ["lists", "arrays", "csv"])
def test_every_turn_of_a_chat_is_read_however_it_is_kept(kept_as, table):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes" + "\u202e" * (at == 3)}]
        for at, text in enumerate(sentences(20)[0])
    ]
    arrays = [{"messages": np.array(each)} for each in chats]
    data = {"lists": chats, "arrays": arrays, "csv": table(messages=list(map(json.dumps, chats)))}
    assert list(corrupt(read(data[kept_as])[0])) == [3]


def test_tags_may_be_sets():
    found, _ = read(sentences(60)[0], [{"a"}, {"b"}, {"a", "b"}] * 20)
    assert (corrupt(found), found.classes, "multi-label" in found.warnings[0]) == ({}, 2, True)


def test_one_question_about_different_pictures_is_no_duplicate(tmp_path):
    parts = (
        [
            {"type": "image_url", "image_url": {"url": f"{at % 30}.png"}},
            {"text": "What is in this picture, please?"},
        ]
        for at in range(31)
    )
    path = json_lines(tmp_path, ({"messages": [{"content": each}]} for each in parts))
    assert scan(path, kinds="duplicate", progress=False).exclusions() == [30]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
def test_a_file_that_unpacks_without_end_is_refused_before_it_is_parsed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "read_lines", None)
    monkeypatch.setattr("gradward._data.readers.record_files.read_lines", None)
    write(tmp_path, {name: gzip.compress(b"1,2,3,4,5,6,7,8,9,10,11,12,13,cat\n" * (1 << 20))})
    with pytest.raises(ArtefactError, match="zip bomb"):
        read(tmp_path / name)


def test_too_many_rows_are_refused_before_they_are_parsed(table, monkeypatch):
    monkeypatch.setattr(files, "MAX_SAMPLES", 50)
    monkeypatch.setattr(files, "_HEAD", 100)
    assert read(table(text=[f"{text}\n" * 9 for text in sentences(50)[0]]))[0].samples == 50
    monkeypatch.setattr(delimited, "read_lines", None)
    with pytest.raises(ConfigError, match="in parts"):
        read(table(text=sentences(200)[0]))
