"""CSV, JSON Lines and Parquet: each way of saving one table gives the same samples."""

import csv
import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from pyarrow import parquet

from gradward import ArtefactError, ConfigError, GradwardError
from tests.data.scanner.sets import blobs, corrupt, encoded, read, sentences

VALUES = np.random.default_rng(0).normal(1500, 900, (40, 2)).round(2)
CLASSES = ["cat", "dog"] * 20
LINES = ["id,width,height,label", *(f"{100 + at},{w},{h},{CLASSES[at]}" for at, (w, h) in enumerate(VALUES))]
PLAIN = "\n".join(LINES) + "\n"
TEXTS, TOPICS = sentences(40)


def saved(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def grouped(comma):
    swap = str.maketrans(",.", ".," if comma else ",.")
    rows = (f'"{w:,.2f}";"{h:,.2f}";{CLASSES[at]}'.translate(swap) for at, (w, h) in enumerate(VALUES))
    return "\n".join(["width;height;label", *rows])


WAYS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "thousands": grouped(comma=False),
    "thousands and decimal commas": grouped(comma=True),
    "Excel's separator line": "sep=;\n" + PLAIN.replace(",", ";"),
    "mark and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "titles": "Pets, by size\nExported:,2024-01-05,,\n\n" + PLAIN,
    "empty rows": "\n" + PLAIN.replace("dog\n", "dog\n\n,,,\n"),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "spaces": PLAIN.replace(",", " , "),
    "capitals": PLAIN.replace("label", "Label").replace("id", "Sample ID"),
    "pandas' index": PLAIN.replace("id,", ","),
    "R's row names": PLAIN.replace("id,", ""),
    "no header": "\n".join(LINES[1:]),
    "no telling name": PLAIN.replace("label", "animal"),
    "numpy.savetxt": "# " + PLAIN.replace(",", " ").replace("cat", "0").replace("dog", "1"),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_table(way, tmp_path):
    found, samples = read(saved(tmp_path, WAYS[way]))
    assert found.clean
    assert np.array_equal(samples.table, VALUES.astype(np.float32))
    assert samples.labels.tolist() == [0, 1] * 20


def test_it_says_what_it_chose(tmp_path):
    assert read(saved(tmp_path, "Pets\n" + WAYS["decimal commas"]))[0].read == (
        "Separated by semicolons.",
        "The header is on line 2.",
        "Samples: 'width', 'height'.",
        "Labels: 'label'.",
        "Not used: 'id'.",
        "Decimal commas in 2 columns.",
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("103,1.5,tall,dog", "'height' holds 'tall'"),
        ("103,-inf,2,dog", "'-inf'"),
        ("103,1e300,2,dog", "'1e300'"),
        ("103,#REF!,2,dog", "'#REF!'"),
        ("103,1,2,", "label is missing"),
        ("103,1", "2 cells"),
        ("103,1,2,dog,9", "5 cells"),
        ('103,1,2,"dog', "never closed"),
        (LINES[0], "'width' holds 'width'"),
    ],
)
def test_a_bad_row_is_one_finding_and_moves_no_other(row, cause, tmp_path):
    found, samples = read(saved(tmp_path, "\n".join(["Title", "", *LINES[:4], row, *LINES[5:]])))
    (finding,) = found.findings
    assert (finding.sample, finding.line, found.samples) == (3, 7, 40)
    assert cause in finding.reason
    assert np.array_equal(samples.table, np.delete(VALUES, 3, axis=0).astype(np.float32))


def test_quoted_line_breaks_and_long_cells_are_one_row(tmp_path):
    texts = ['He said "no",\n\nand left', "long " * 40_000, *TEXTS[2:]]
    limit = csv.field_size_limit()
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("review", "sentiment"), *zip(texts, TOPICS, strict=True)])
    assert read(tmp_path / "a.csv")[1].texts == texts
    assert csv.field_size_limit() == limit


def test_a_title_with_a_comma_above_a_table_of_words(tmp_path):
    rows = "".join(f"{text},{topic}\n" for text, topic in zip(TEXTS, TOPICS, strict=True))
    for top in "Feedback, March\n\nAnswer,Verdict\n", "Answer,Verdict\n\n", "":
        found, samples = read(saved(tmp_path, top + rows))
        assert (samples.texts, found.classes) == (TEXTS, 2)


def test_lines_of_prose_are_not_cut_at_their_commas(tmp_path):
    texts = [text.replace(" ", ", ", (1, 0, 1, 2)[at % 4]) for at, text in enumerate(TEXTS)]
    assert read(saved(tmp_path, "\n".join(texts), "a.txt"))[1].texts == texts


def test_tabs_without_quoting_keep_their_quotes(tmp_path):
    texts = ['"Opens here', TEXTS[1], 'and closes here"', '"Well" he said', *TEXTS[4:]]
    lines = (f"{topic}\t{text}\n" for topic, text in zip(TOPICS, texts, strict=True))
    _, samples = read(saved(tmp_path, "".join(lines), "sms.tsv"))
    assert samples.texts == texts
    assert samples.labels.tolist() == [1, 0] * 20


@pytest.mark.parametrize("cell", ["One\ntwo\tthree\nfour\tfive", 'One "1"\ntwo\tthree'])
def test_a_quoted_cell_with_a_tab_on_each_line_is_one_row(cell, tmp_path):
    texts = [*TEXTS[:5], cell, *TEXTS[6:]]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([("label", "text"), *zip(TOPICS, texts, strict=True)])
    assert read(tmp_path / "a.tsv")[1].texts == texts


def test_one_bad_byte_is_damage_and_many_are_windows(tmp_path):
    def table(accented):
        rows = (f"{text}{' café' * (at in accented)},{TOPICS[at]}" for at, text in enumerate(TEXTS))
        return saved(tmp_path, "\n".join(["text,label", *rows]).encode("cp1252"))

    assert "0xE9" in corrupt(read(table([7]))[0])[7]
    found, samples = read(table(range(20)))
    assert found.clean
    assert samples.texts[0].endswith("café")
    assert "Not UTF-8, so read as Windows-1252." in found.read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Straße", "“€5”", "ÀÁÂÃ¤¦¨¬°±²³" * 4])
def test_a_short_file_keeps_its_accents(word, encoding, tmp_path):
    texts = [f"{text} {word}" for text in TEXTS[:5]]
    assert read(saved(tmp_path, "\n".join(["text", *texts]).encode(encoding)))[1].texts == texts


def test_a_bad_byte_does_not_hide_an_invisible_character(tmp_path):
    texts = [text + " café" + "\u202e" * (at == 3) for at, text in enumerate(TEXTS)]
    found, _ = read(saved(tmp_path, "\n".join(["text", *texts]).encode() + b"\xe9"))
    assert list(corrupt(found)) == [3, 39]
    assert "U+202E" in corrupt(found)[3]


def test_a_byte_that_windows_1252_lacks_spoils_one_row(tmp_path):
    content = "\n".join(["text", *(f"{text} café" for text in TEXTS)]).encode("cp1252")
    assert list(corrupt(read(saved(tmp_path, content + b"\x81"))[0])) == [39]


def test_it_asks_where_the_columns_are_not_plain(tmp_path):
    rows = (f"{TEXTS[at]},{TEXTS[-at]},{TOPICS[at]},{at % 3}" for at in range(40))
    path = saved(tmp_path, "\n".join(["premise,hypothesis,genre,gold", *rows]))
    with pytest.raises(ConfigError, match=r"'genre', 'gold'.*--label"):
        read(path)
    with pytest.raises(ConfigError, match=r"'premise', 'hypothesis'.*--text"):
        read(path, label="gold")
    with pytest.raises(ConfigError, match="Did you mean 'gold'"):
        read(path, label="glod")
    found, samples = read(path, label="gold", text=["premise", "hypothesis"])
    assert (found.classes, samples.texts[1]) == (3, f"{TEXTS[1]}\n{TEXTS[-1]}")
    assert read(path, label="none", text="premise")[1].labels is None


def test_categories_become_columns_but_names_and_copies_of_the_label_do_not(tmp_path):
    rows = (
        f"Pet {at},{at * 7 % 11},{at % 5},{'' if at < 30 else 8},{'abc'[at % 3]},{at % 2},{CLASSES[at % 2]}"
        for at in range(90)
    )
    found, samples = read(saved(tmp_path, "\n".join(["name,a,b,age,port,label,animal", *rows])))
    assert found.clean
    assert samples.table[1].tolist() == [7, 1, 8, 0, 1, 0]
    assert "missing in 30 rows, most in 'age' (30)" in found.warnings[0]


def test_pixels_in_columns_are_images(tmp_path):
    images, labels = blobs(40)
    np.savetxt(tmp_path / "a.csv", np.c_[labels, images.reshape(40, -1)], "%d", ",")
    _, samples = read(tmp_path / "a.csv")
    assert np.array_equal(samples.images[..., 0], images)
    assert np.array_equal(samples.labels, labels)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", LINES[0], "no rows"),
        ("a.csv", PLAIN.encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", b"PK\3\4rest", "workbook"),
        ("a.csv", "file,label\n" + "".join(f"{at}.jpg,{at % 2}\n" for at in range(20)), "scan their folder"),
        ("a.csv.gz", gzip.compress(PLAIN.encode())[:-30], "Cannot read"),
        ("a.json", json.dumps([{"text": "a"}] * 3, indent=1)[:-9], "not JSON after 2 records"),
        ("a.parquet", b"PAR1 and no more", "Cannot read"),
        ("a.xlsx", b"PK\3\4", "not in a format"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_with_the_cause(name, content, cause, tmp_path):
    with pytest.raises((ConfigError, ArtefactError), match=cause):
        read(saved(tmp_path, content, name))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*',,;\t"\n\n\n01.-x \0{}[]:', "label", "text", "a b", "nan", '"text"']), max_size=40
    )
)
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    for name in "any.csv", "any.jsonl":
        try:
            found, samples = read(saved(tmp_path_factory.getbasetemp(), "".join(pieces), name))
        except GradwardError:
            continue
        assert len(corrupt(found)) + len(samples or ()) >= found.samples


def test_json_lines_with_bad_lines(tmp_path):
    lines = [json.dumps({"id": at, "text": TEXTS[at], "meta": {"label": TOPICS[at]}}) for at in range(40)]
    lines[2:7] = [
        lines[2][:20],
        "[1, 2]",
        "[" * 100_000,
        '{"id": 5}',
        lines[6].replace("word", "wo\\u202erd"),
    ]
    found, samples = read(saved(tmp_path, "\ufeff" + "\r\n\r\n".join(lines), "a.jsonl"))
    assert [(each.sample, each.line) for each in found.findings] == [(at, 2 * at + 1) for at in range(2, 7)]
    assert "U+202E" in corrupt(found)[6]
    assert (found.classes, len(samples), samples.texts[-1]) == (2, 36, TEXTS[-1])


def test_json_lines_with_vectors_and_with_chats(tmp_path):
    vectors = [[1, 2, 3], [4, None, 6], [7, 8], "word", *[[0.5, 1, 2]] * 8]
    found, samples = read(saved(tmp_path, "\n".join(json.dumps({"x": x}) for x in vectors), "a.jsonl"))
    assert (list(corrupt(found)), samples.table.shape) == ([1, 2, 3], (9, 3))
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    assert read(saved(tmp_path, json.dumps(chat), "a.jsonl"))[1].texts == ["Hi\nHello"]


def test_parquet_shards_with_images_as_hugging_face_stores_them(tmp_path):
    images, labels = blobs(20)
    cells = [{"bytes": encoded(image), "path": f"{at}.png"} for at, image in enumerate(images)]
    cells[13]["bytes"] = cells[13]["bytes"][:60]
    table = pa.table({"image": cells, "label": labels})
    for name, part in ("train-0-of-2", table[:10]), ("train-1-of-2", table[10:]), ("test-0-of-1", table):
        parquet.write_table(part, tmp_path / f"{name}.parquet")
    found, samples = read(tmp_path)
    assert list(corrupt(found)) == [13]
    assert np.array_equal(samples.images[..., 0], np.delete(images, 13, axis=0))
    assert found.warnings == ("Not scanned: test-0-of-1.parquet.",)


def test_a_damaged_part_of_parquet_spoils_only_its_rows(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"a": [np.inf, *VALUES[1:, 0]], "b": VALUES[:, 1], "label": CLASSES})
    parquet.write_table(table, path, row_group_size=10, use_dictionary=False)
    at, data = parquet.read_metadata(path).row_group(2).column(0).data_page_offset, path.read_bytes()
    path.write_bytes(data[:at] + b"\xff" * 20 + data[at + 20 :])
    assert list(corrupt(read(path)[0])) == [0, *range(20, 30)]


def test_parquet_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"\[parquet\]"):
        read(saved(tmp_path, b"PAR1", "a.parquet"))
