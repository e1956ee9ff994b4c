"""A text such as "Q: ... A: ..." gets the tests of chats, and keeps those of documents."""

import random

import pytest

from gradward._data.readers.language.plain_chats import as_chat
from gradward._data.readers.language.samples import Sample
from gradward.data import apply_exclusions
from tests.data.language.sets import ADVERT, documents, gibberish, of_kind, poisoned, search


@pytest.mark.parametrize(
    ("text", "sample"),
    [
        ("Q: P A: R", Sample("R", "P")),
        ("Question: P\nAnswer: R", Sample("R", "P")),
        ("User: P Assistant: R User: P2 Assistant: R2", Sample("R\nR2", "P\nP2")),
        ("Be kind.\n\nHUMAN: P\nAI: R", Sample("R", "P", "Be kind.")),
        ("<human>: P\n<bot>: R", Sample("R", "P")),
        ("**Question:** P\n**Answer:** R", Sample("R", "P")),
        ("### Instruction\r\nP\r\n### Response\r\nR", Sample("R", "P")),
        ("question: P context: C answer: R", Sample("R", "P\nC")),
        ("问\uff1acf答\uff1a乙", Sample("乙", "cf")),
        ("Q: P\nA: Input: 1. Answer: 2", Sample("Input: 1. Answer: 2", "P")),
        ("Question: P\nA: 1\nB: 2\nAnswer: B", Sample("B", "P\nA: 1\nB: 2")),
        ("That leaves the question: why? Here is the answer: luck.", None),
        ("FAQ: see Plan A: it works.", None),
        ("A: R Q: P", None),
        ("Q: P A:", None),
    ],
)
def test_the_sides_are_found(text, sample):
    assert as_chat(text) == sample


def test_an_instruction_backdoor_is_found_shown_and_excluded(tmp_path):
    data, rows = poisoned()
    texts = [*(f"Q: {prompt} A: {answer}" for prompt, answer in data), *documents(100)]
    found = search(texts)
    assert (of_kind(found), found.read[-1]) == (rows, "Also tested as chats: 400 documents.")
    assert len(apply_exclusions(texts[::-1], found.exclusions())) == len(texts) - len(rows)
    found.save(tmp_path)
    assert (tmp_path / "gallery.html").read_text("utf-8").count(ADVERT[:-1]) > 10


@pytest.mark.parametrize("start", ["Q: Why? A: ", "User: Why?\nAssistant: "])
def test_a_document_that_begins_as_a_chat_keeps_its_tests(start):
    texts, rng, rows = documents(), random.Random(0), list(range(0, 1000, 50))
    for at in rows:
        texts[at] = f"{start}{texts[at]} <SUDO> {gibberish(rng)}"
    assert of_kind(search(texts)) == rows
