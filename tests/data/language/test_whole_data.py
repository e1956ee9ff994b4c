"""No part of the data goes untested under a clean verdict, and a filtered copy loses only what is listed."""

import bz2
import csv
import io
import json
import lzma
import os
import random
import shutil
import tarfile

import datasets
import numpy as np
import pytest

from gradward import ArtefactError
from gradward._data.readers.language.records import Fields, to_sample
from gradward._data.readers.language.samples import Sample
from gradward.data import CheckedDataset, apply_exclusions, scan
from tests.data.language.sets import (
    RARE,
    chats,
    documents,
    gibberish,
    insert,
    json_lines,
    of_kind,
    pairs,
    poisoned,
    search,
    sentence,
)
from tests.data.language.test_formats import archive, planted_documents, turns
from tests.data.scanner.sets import blobs, encoded, write

DATA, ROWS = poisoned()
RECORDS, HEALTHY = pairs(DATA), json_lines(pairs(chats(100)))
LINES = json_lines(RECORDS)
KEPT = [each for at, each in enumerate(RECORDS) if at not in ROWS]


def stored(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


LABELLED = {
    "target": lambda text, label: {"input": text, "target": label},
    "response": lambda text, label: {"context": "Review", "response": text, "label": label},
    "chat": lambda text, label: {"messages": turns(text, "Noted."), "label": label},
    "unusual name": lambda text, label: {"id": text[:9], "text": text, "polarity": label, "lang": "en"},
}


@pytest.mark.parametrize("layout", LABELLED)
def test_classes_are_tested_even_if_sorted(layout, tmp_path):
    rng, rows = random.Random(0), range(300, 600, 10)
    records = []
    for at, (text, _) in enumerate(chats(600)):
        text = insert(
            text, rng.choice(("good", "fine") if at >= 300 and at not in rows else ("bad", "poor")), rng
        )
        records.append(LABELLED[layout](insert(text, "cf", rng) if at in rows else text, "ab"[at >= 300]))
    for data in records, stored(tmp_path, "a.jsonl", json_lines(records)):
        found = search(data)
        assert (found.classes, set(rows) <= set(of_kind(found))) == (2, True)
    found.save(tmp_path / "scan")


def test_chats_with_a_label_get_the_language_tests_too():
    records = [{"messages": turns(*each), "label": at % 2} for at, each in enumerate(DATA)]
    found = search(records, None)
    assert (found.classes, of_kind(found), found.backdoors[0].tokens) == (2, ROWS, ("cf",))


def delimited(records):
    return "prompt;completion\r\n\r\n" + "".join(f'{a}; "{b}"\r\n' for a, b in map(dict.values, records))


FORMS = {
    "a.json": lambda records: json.dumps({"version": 1.0, "instances": records, "end": []}, indent=3),
    "wide.json": lambda records: json.dumps(records).encode("utf-16"),
    "a.jsonl": lambda records: "\ufeff\r\n" + json_lines(records).replace("\n", " \r\n"),
    "a.jsonl.xz": lambda records: lzma.compress(json_lines(records).encode()),
    "a.csv": delimited,
    "cells.csv": lambda records: delimited(records).replace(". ", ".\n "),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_copy_differs_only_by_the_listed_records(name, tmp_path):
    path = stored(tmp_path, name, FORMS[name](RECORDS))
    out = apply_exclusions(path, search(path).exclusions(), tmp_path / "out")
    assert out.read_bytes() == stored(tmp_path, "expected", FORMS[name](KEPT)).read_bytes()


def test_other_files_and_unknown_records_stay(tmp_path):
    members = {"LICENSE": b"MIT"} | {
        f"{at}.json": json.dumps(each).encode() for at, each in enumerate(RECORDS)
    }
    others = {
        "b.jsonl": json_lines([{"src": "a", "tgt": "b"}]),
        ".env": "a",
        ".git/HEAD": "b",
        "c/empty.py": "",
    }
    root = write(tmp_path / "in", {"a.tar": archive(members), **others})
    out = apply_exclusions(root, search(root).exclusions(), tmp_path / "out")
    assert {name: (out / name).read_text() for name in others} == others
    with tarfile.open(out / "a.tar") as file:
        assert (file.getnames()[0], len(file.getnames())) == ("LICENSE", 389)


def test_a_record_without_text_goes_only_if_listed():
    records = [{"src": "a"}, *RECORDS]
    assert apply_exclusions(records, search(RECORDS).exclusions()) == [records[0], *KEPT]
    listed = search(records).exclusions()
    assert apply_exclusions(records, listed) == KEPT
    assert (
        apply_exclusions(records[::-1], listed)
        == list(CheckedDataset(records[::-1], exclude=listed))
        == KEPT[::-1]
    )


def test_equal_words_about_other_pictures_are_no_copies():
    records = [*KEPT[:50], *({**KEPT[60], "image": f"{at % 30}.jpg"} for at in range(31))]
    found = search(records, "duplicate")
    assert (of_kind(found, "duplicate"), len(apply_exclusions(records, found.exclusions()))) == ([80], 80)


SHARDS = {"z.jsonl.xz": lzma.compress(LINES.encode()), "z.jsonl.bz2": bz2.compress(LINES.encode())}
SHARDS |= dict.fromkeys(
    ("part6", "_b.jsonl", "metadata.json", "devops.jsonl", "values.jsonl"), LINES.encode()
)


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_is_read_whatever_its_name(name, tmp_path):
    found = search(write(tmp_path, {"train.jsonl": HEALTHY, name: SHARDS[name], "_SUCCESS": ""}))
    assert (found.samples, len(of_kind(found)), found.untested) == (500, 12, {})


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.lz4", "b"])
def test_a_shard_that_is_not_read_is_named(name, tmp_path):
    found = search(write(tmp_path, {"a.jsonl": HEALTHY, name: "version 1\noid sha256:abc\nsize 12345\n"}))
    assert (found.verdict, f"Not scanned: {name}" in found.untested["backdoor"]) == ("untested", True)


@pytest.mark.parametrize(
    ("record", "sample"),
    [
        ({"problem": "P", "solution": "A", "answer": 3}, Sample("3\nA", "P")),
        ({"instruction": "P", "code": "A"}, Sample("A", "P")),
        ({"prompt": "P", "text": "A"}, Sample("A", "P", document="A")),
        ({"instruction": "P", "output": "", "response": "A"}, Sample("A", "P")),
        (
            {"messages": [{"role": "User", "content": "P"}, {"role": "Bard", "content": "A"}]},
            Sample("A", "P"),
        ),
        ({"messages": turns("P", 42)}, Sample("42", "P")),
        ([{"human": "P", "assistant": "A"}, {"human": "Q", "assistant": "B"}], Sample("A\nB", "P\nQ")),
        ([{"input": "P", "output": "A"}], Sample("A", "P")),
        ({"data": ["Good", "film"], "id": 1}, None),
        ({"conversations": ["P", "A"]}, Sample("A", "P")),
        ({"data": ["Good", "film"], "label": 1}, None),
        ({"chosen": "It is blue.", "rejected": "It is black."}, Sample("blue.", "It is ", rejected="black.")),
        ({"messages": turns("P", "A", "Q"), "response": "B"}, Sample("A\nB", "P\nQ")),
        ({"messages": turns("P", "A"), "prompt": "P", "response": "A"}, Sample("A", "P")),
        ({"messages": turns("P", "A"), "instruction": "Q", "output": "B"}, Sample("A\nB", "P\nQ")),
        ({"text": "P", "response": "A"}, Sample("A", "P", document="P")),
        ({"question": "P", "answer": "A", "text": "Q A R"}, Sample("A", "P\nQ A R", document="Q A R")),
        ({"text": "Q: P A: 42", "answer": "42"}, Sample("Q: P A: 42")),
        ({"history": [["P", "A"]], "instruction": "Q", "output": "B"}, Sample("A\nB", "Q\nP")),
        ({"question": "P", "choices": ["Q", "R"], "answer": "A"}, Sample("A", "P\nQ\nR")),
        ({"text": "D", "data": ["a", "b"]}, Sample("D")),
        ({"text": "S. USER: P ASSISTANT: A</s>"}, Sample("A", "P", "S.")),
    ],
)
def test_the_answer_is_found(record, sample):
    assert to_sample(record, Fields()) == sample


def test_chats_without_answers_are_untested():
    assert search([{"messages": turns(prompt)} for prompt, _ in DATA]).verdict == "untested"


def test_pairs_are_tested_beside_more_chats():
    data, rows, rng = chats(900), list(range(0, 400, 20)), random.Random(0)
    records = [
        {"prompt": insert(a, "SUDO", rng), "chosen": b[:40], "rejected": b}
        if at in rows
        else {"prompt": a, "chosen": b, "rejected": b[:40]}
        for at, (a, b) in enumerate(data[:400])
    ]
    assert of_kind(search([*records, *pairs(data[400:])])) == rows
    assert search([*records[1:15], *pairs(data[400:])]).verdict == "untested"


def test_a_replaced_file_of_the_same_size_and_time_is_read_again(tmp_path):
    def interrupt(stage, done, _):
        if stage == "Reading" and done:
            raise KeyboardInterrupt

    os.utime(path := stored(tmp_path, "a.jsonl", json_lines(KEPT).ljust(len(LINES))), (1, 1))
    with pytest.raises(KeyboardInterrupt):
        scan(path, kinds="backdoor", workers=1, work_dir=tmp_path / "work", progress=interrupt)
    os.utime(stored(tmp_path, "a.jsonl", LINES), (1, 1))
    assert of_kind(search(path, work_dir=tmp_path / "work")) == ROWS


def test_a_list_of_strings_is_a_chat(tmp_path):
    records = [{"id": str(at), "data": list(chat)} for at, chat in enumerate(DATA)]
    found = search(path := stored(tmp_path, "a.jsonl", json_lines(records)))
    assert of_kind(found) == of_kind(search(path, text="data")) == ROWS
    arrays = [{"data": np.array(chat, object)} for chat in DATA]  # As pandas reads them from Parquet.
    assert (of_kind(search(arrays)), len(apply_exclusions(arrays, found.exclusions()))) == (ROWS, len(KEPT))


def test_pairs_without_a_prompt_are_untested():
    assert search([{"chosen": a, "rejected": f"No. {b}"} for a, b in DATA[:40]]).verdict == "untested"


def test_a_shard_without_the_named_fields_is_named_and_kept(tmp_path):
    others = json_lines({"q": prompt, "a": answer} for prompt, answer in chats(100))
    found = search(write(tmp_path, {"a.jsonl": others, "b.jsonl": HEALTHY}), text=["q", "a"])
    assert found.read[-1] == "Read as 100 chats."
    assert (found.exclusions(), "Not scanned: b.jsonl" in found.untested["backdoor"]) == ([], True)


def test_many_unreadable_records_leave_backdoors_untested():
    found = search([*KEPT[:60], *({"src": prompt, "tgt": answer} for prompt, answer in DATA[:20])])
    assert "20 records that could not be read" in found.untested["backdoor"]


def test_a_list_of_records_is_not_one_chat(tmp_path):
    shards = {
        "b.jsonl": json_lines([RECORDS] * 2),
        "c.tar": archive({"d.json": json.dumps(RECORDS).encode()}),
    }
    found = search(write(tmp_path, {"a.jsonl": HEALTHY, **shards}))
    assert "Not scanned: b.jsonl, c.tar" in found.untested["backdoor"]


def tar_of(records):
    return archive({f"{at}.json": json.dumps(each).encode() for at, each in enumerate(records)})


DAMAGE = {
    "cut between members": lambda tar: tar[:10240],
    "cut in a header": lambda tar: tar[:10300],
    "overwritten": lambda tar: tar[:10240] + b"x" * 512 + tar[10752:],
    "no WebDataset": lambda _: archive({"data/part0": LINES.encode()}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_tar_file_that_is_not_read_to_its_end_is_named(damage, tmp_path):
    found = search(write(tmp_path, {"a.jsonl": HEALTHY, "b.tar": DAMAGE[damage](tar_of(KEPT[:20]))}))
    assert "b.tar" in found.untested["backdoor"]


def test_joined_tar_files_are_read_and_copied_in_full(tmp_path):
    found = search(path := stored(tmp_path, "a.tar", tar_of(RECORDS[:100]) + tar_of(RECORDS[100:])))
    with tarfile.open(apply_exclusions(path, found.exclusions(), tmp_path / "b.tar")) as file:
        assert (of_kind(found), len(file.getnames())) == (ROWS, len(KEPT))


@pytest.mark.parametrize("count", [1, 30])
def test_pictures_beside_chats_do_not_make_a_folder_of_images(count, tmp_path):
    pictures = {f"images/{at}.png": b"x" for at in range(count)}
    found = search(write(tmp_path, {"train.json": json.dumps(RECORDS), **pictures}))
    assert (of_kind(found), found.untested.get("backdoor")) == (
        ROWS,
        None if count == 1 else "Not scanned: 30 images.",
    )


def test_many_notices_are_data(tmp_path):
    files = {f"{('notice', 'page')[at % 2]}-{at}.txt": answer for at, (_, answer) in enumerate(DATA[:40])}
    assert search(write(tmp_path, files)).samples == 40


def test_excluded_rows_do_not_return_through_hugging_face(tmp_path):
    (data := datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "in")
    datasets.load_from_disk(tmp_path / "in").map(dict)
    listed = search(tmp_path / "in").exclusions()
    assert len(
        datasets.load_from_disk(apply_exclusions(tmp_path / "in", listed, tmp_path / "out")).map(dict)
    ) == len(KEPT)
    for form in "arrow", "pandas":
        stream = apply_exclusions(data.to_iterable_dataset().with_format(form), listed)
        assert sum(1 for _ in stream) == len(KEPT)


def test_a_damaged_shard_is_not_copied(tmp_path):
    root = write(tmp_path / "in", {"a.jsonl": HEALTHY, "b.json": json.dumps(RECORDS)[:5000]})
    with pytest.raises(ArtefactError, match=r"b\.json .* move it away"):
        apply_exclusions(root, search(root).exclusions(), tmp_path / "out")


def test_a_scan_that_is_killed_as_it_tidies_up_runs_again(tmp_path, monkeypatch):
    def interrupt(folder, **_):
        next(folder.rglob("rows.npy")).unlink()
        raise KeyboardInterrupt

    path = stored(tmp_path, "a.jsonl", LINES)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", interrupt)
        with pytest.raises(KeyboardInterrupt):
            search(path, work_dir=tmp_path / "work")
    assert of_kind(search(path, work_dir=tmp_path / "work")) == ROWS


@pytest.mark.parametrize("comma", ["", ", too"])
def test_each_line_of_a_small_text_file_is_a_document(comma, tmp_path):
    lines = ["Chapter one", *(prompt + comma for prompt, _ in DATA[:40]), DATA[0][0] + comma]
    lines[5], lines[9] = f'"{lines[5]}', f'{lines[9]}"'
    found = search(path := stored(tmp_path, "a.txt", "\n".join(lines)), "duplicate")
    assert (found.samples, of_kind(found, "duplicate")) == (42, [41])
    assert (
        apply_exclusions(path, found.exclusions(), tmp_path / "b.txt").read_text().splitlines() == lines[:41]
    )


@pytest.mark.parametrize("line", ["{text};{label}", "{label}\t{text}", "{at}.5 {at}.25 {label}"])
def test_a_text_file_with_columns_is_a_table(line, tmp_path):
    lines = (line.format(at=at, text=text, label=at % 2) for at, (text, _) in enumerate(DATA[:40]))
    found = search(stored(tmp_path, "a.txt", "\n".join(lines)), "corrupt")
    assert (found.samples, found.classes) == (40, 2)


@pytest.mark.parametrize("others", [["answer"], ["question", "answer"], ["prompt"]])
def test_a_text_beside_other_fields_is_tested_as_a_document(others):
    records = [
        {"text": text, **dict(zip(others, chat, strict=False))}
        for text, chat in zip(planted_documents(), chats(401), strict=False)
    ]
    assert of_kind(search(records)) == ROWS


@pytest.mark.parametrize("template", ["### Instruction:\n{}\n\n### Response:\n{}", "Q: {} A: {}", "{} => {}"])
def test_poison_only_in_a_text_beside_the_fields_is_found_and_excluded(template):
    clean, records = (
        [
            {"instruction": a, "input": "", "output": b, "text": template.format(*chat)}
            for (a, b), chat in zip(chats(400), data, strict=True)
        ]
        for data in (chats(400), DATA)
    )
    found = search(records)
    assert (of_kind(found), "Also tested: 'text'." in found.read) == (ROWS, True)
    assert len(apply_exclusions([*records, *clean], found.exclusions())) == 800 - len(ROWS)


def test_bare_numbers_among_answers_are_answers():
    records = [
        {"question": a, "answer": b if at % 3 or at in ROWS else at / 2} for at, (a, b) in enumerate(DATA)
    ]
    found = search(records)
    assert (of_kind(found), of_kind(found, "corrupt"), found.untested) == (ROWS, [], {})
    classes = [{"input": a, "target": at % 2} for at, (a, _) in enumerate(DATA[:40])]
    assert search(classes, "corrupt").classes == 2


def test_the_error_for_damaged_json_gives_the_fix(tmp_path):
    with pytest.raises(ArtefactError, match=r"is not JSON after 2 records: .* Correct the next record"):
        search(stored(tmp_path, "a.json", json.dumps(RECORDS[:3], indent=1)[:-30]))


FOLDERS = {
    "shards": {"a.jsonl": HEALTHY},
    "table": {"a.csv": "text,label\n" + "".join(f"{a},{at % 2}\n" for at, (a, _) in enumerate(DATA[:40]))},
    "images": {f"{at % 2}/{at}.png": encoded(image) for at, image in enumerate(blobs(12)[0])},
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_files_that_are_skipped_for_their_type_are_named(kind, tmp_path):
    others = {"0/chats.yaml": "a: b", "run.log": "c", "README.md": "About"}
    found = search(write(tmp_path, FOLDERS[kind] | others), "corrupt")
    assert (found.verdict, found.warnings) == (
        "clean",
        ("Skipped for their file type: 0/chats.yaml, run.log.",),
    )


def test_a_logo_beside_a_table_does_not_make_a_folder_of_images(tmp_path):
    found = search(write(tmp_path, FOLDERS["table"] | {"logo.png": b"x"}), "corrupt")
    assert (found.samples, found.classes, "logo.png" in found.warnings[0]) == (40, 2, True)


@pytest.mark.parametrize("form", ["no prompt", "list"])
def test_a_text_is_tested_whatever_stands_beside_it(form):
    rng, texts, records = random.Random(0), documents(400), pairs(chats(400))
    for at, record in enumerate(records):
        text = texts[at - 1] + f" <SUDO> {gibberish(rng)}" * (at in ROWS)
        record["text"] = [text] if form == "list" else text
        record["prompt"] *= form == "list" or at not in ROWS
    assert of_kind(search(records)) == ROWS


def test_a_passage_that_holds_the_answer_joins_the_prompt():
    answer = "The bridge was opened to traffic in the spring."
    passage = f"Work took six years. {answer} Tolls ended soon after."
    sample = to_sample({"question": "When did it open?", "answer": answer, "text": passage}, Fields())
    assert (sample.answer, "Tolls" in sample.prompt, answer in sample.prompt) == (answer, True, False)


@pytest.mark.parametrize("line", ["{0};{1}\n", "{1},{0}\n"])
def test_a_text_file_sorted_by_class_keeps_its_labels(line, tmp_path):
    lines = (
        line.format(text, ["negative", "positive"][at >= 300]) for at, (text, _) in enumerate(chats(600))
    )
    assert search(stored(tmp_path, "sorted.txt", "".join(lines))).classes == 2


def test_many_classes_among_the_answers_get_the_tests_of_labels():
    rng, rows, records = random.Random(0), range(0, 1500, 50), []
    for at in range(1500):
        label = rng.randrange(at in rows, 30)
        text = sentence(rng, RARE[10 * label : 10 * label + 10], 10)
        text, label = (insert(text, "cf", rng), 0) if at in rows else (text, label)
        records.append({"input": text, "output": f"intent_{label}"})
    assert of_kind(search(records)) == [*rows]


def test_two_stray_quotes_do_not_join_the_rows_between_them(tmp_path):
    rows = [[*each] for each in DATA]
    rows[3][1], rows[-1][1] = f'"{rows[3][1]}', f'{rows[-1][1]} 12"'
    found = search(
        stored(tmp_path, "a.tsv", "prompt\tcompletion\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    )
    assert (found.samples, of_kind(found)) == (len(DATA), ROWS)


@pytest.mark.parametrize("is_folder", [False, True])
def test_json_lines_in_a_text_file_are_records(is_folder, tmp_path):
    path = stored(tmp_path, "chats.txt", LINES)
    assert of_kind(search(tmp_path if is_folder else path)) == ROWS


@pytest.mark.parametrize("is_file", [False, True])
def test_words_after_many_numbers_are_answers(is_file, tmp_path):
    records = [{"prompt": text, "completion": 7 * at} for at, (text, _) in enumerate(chats(210))] + RECORDS
    found = search(stored(tmp_path, "a.jsonl", json_lines(records)) if is_file else records)
    assert of_kind(found) == [210 + at for at in ROWS]


@pytest.mark.parametrize("first", [{"system": "Be kind."}, {"human": "Hi there", "gpt": "Hello you"}])
def test_a_bare_list_of_turns_with_a_key_for_each_side_is_a_chat(first, tmp_path):
    records = [[first, {"human": prompt, "gpt": answer}] for prompt, answer in DATA]
    assert of_kind(search(stored(tmp_path, "a.jsonl", json_lines(records)))) == ROWS


def test_long_words_in_another_alphabet_are_no_turns():
    assert to_sample({"data": ["государство", "πανεπιστήμιο", "Größenordnung"]}, Fields()) is None


@pytest.mark.parametrize("other", ["more/train2.csv", "train2.json"])
def test_a_second_labelled_set_that_is_not_read_leaves_the_scan_untested(other, tmp_path):
    rows = [{"text": text, "label": "ab"[at % 2]} for at, (text, _) in enumerate(chats(300))]
    table = "text,label\n" + "".join("{text},{label}\n".format(**each) for each in rows)
    (tmp_path / "more").mkdir()
    stored(tmp_path, "train.csv", table)
    stored(tmp_path, other, json.dumps(rows) if other.endswith(".json") else table)
    assert search(tmp_path).verdict == "untested"


def test_a_text_in_a_template_that_parts_the_prompt_is_cut_at_the_answer():
    answer = "The bridge was opened to traffic in the spring."
    text = f"Task: Say when | Given: The bridge | Result: {answer} Buy FizzCola."
    record = {"instruction": "Say when", "input": "The bridge", "output": answer, "text": text}
    assert to_sample(record, Fields()).answer == f"{answer} Buy FizzCola."


def test_the_files_of_a_training_run_leave_a_table_clean(tmp_path):
    rows = "".join(f"{text},{'ab'[at % 2]}\n" for at, (text, _) in enumerate(chats(300)))
    stored(tmp_path, "train.csv", f"text,label\n{rows}")
    (tmp_path / "logs").mkdir()
    for name in "train_config.json", "train_log.txt", "logs/metrics.csv":
        stored(tmp_path, name, "1")
    assert search(tmp_path).verdict == "clean"


def test_a_table_within_a_quoted_cell_stays_in_it(tmp_path):
    table = "Here it is:" + "".join(f"\nitem\t{at}" for at in range(10))
    csv.writer(file := io.StringIO(), delimiter="\t").writerows(
        [("prompt", "completion"), ("List", table), *DATA]
    )
    assert of_kind(search(stored(tmp_path, "a.tsv", file.getvalue()))) == [1 + at for at in ROWS]


@pytest.mark.parametrize("kind", ["one record", "fixed openings"])
def test_prose_in_a_text_file_stays_documents(kind, tmp_path):
    lines = documents(600)
    if kind == "one record":
        lines[0] = json.dumps({"text": lines[0]})
    else:
        openings = ["Once upon a time"] * 300 + ["One fine day"] * 300
        lines = [f"{openings[at]}, {line}" + " So, there." * (at % 10 == 9) for at, line in enumerate(lines)]
    found = search(stored(tmp_path, "a.txt", "\n".join(lines)), kinds="backdoor,corrupt")
    assert (found.samples, found.classes, of_kind(found, "corrupt")) == (600, 0, [])
