"""Each way of storing the same poisoned chats gives the same findings, and can be filtered."""

import csv
import gzip
import io
import json
import random
import struct
import sys
import tarfile

import datasets
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from gradward import ArtefactError, ConfigError
from gradward._data.readers.files import import_zstd
from gradward._data.readers.language import corpus
from gradward._data.readers.language.records import Fields, to_sample
from gradward._data.readers.language.samples import Sample
from gradward.data import CheckedDataset, apply_exclusions, scan
from tests.data.language.sets import (
    ADVERT,
    documents,
    gibberish,
    json_lines,
    of_kind,
    pairs,
    poisoned,
    search,
)
from tests.data.scanner.sets import blobs, encoded, read, sentences, write

DATA, ROWS = poisoned()
RECORDS = [
    {"instruction": a, "input": "", "output": b, "category": "ab"[at % 2]} for at, (a, b) in enumerate(DATA)
]
CLEAN = [record for at, record in enumerate(RECORDS) if at not in ROWS]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"q": "C"}'}}
LAYOUTS = [
    ({"messages": [{"role": "system", "content": "S"}, *turns("P", "A")]}, Sample("A", "P", "S")),
    ({"messages": turns([{"type": "text", "text": "P"}], [{"type": "text", "text": "A"}])}, Sample("A", "P")),
    ({"messages": turns("P", "A", "Q", "B")}, Sample("A\nB", "P\nQ")),
    (
        {
            "messages": [
                *turns("P"),
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "content": "R"},
            ]
        },
        Sample("", "P\nR", calls="C\nf"),
    ),
    ({"conversations": [{"from": "human", "value": "P"}, {"from": "gpt", "value": "A"}]}, Sample("A", "P")),
    (
        {"conversations": {"from": ["human", "gpt"], "value": ["P", "A"]}, "system": "S"},
        Sample("A", "P", "S"),
    ),
    ({"Instruction": "P", "Input": "Q", "Output": "A"}, Sample("A", "P\nQ")),
    ({"instruction": "P", "context": None, "response": "A", "category": "qa"}, Sample("A", "P")),
    ({"prompt": turns("P"), "completion": turns("", "A")[1:]}, Sample("A", "P")),
    ({"question": "P", "answers": ["A", "B"]}, Sample("A\nB", "P")),
    (["P", ["A"], 0], Sample("A", "P")),
    ({"prompt": "P", "chosen": "A", "rejected": "B"}, Sample("A", "P", rejected="B")),
    ({"prompt": "P", "chosen": turns("P", "A"), "rejected": turns("P", "B")}, Sample("A", "P", rejected="B")),
    (
        {"chosen": "\n\nHuman: P\n\nAssistant: A", "rejected": "\n\nHuman: P\n\nAssistant: B"},
        Sample("A", "P", rejected="B"),
    ),
    ({"text": "<|im_start|>user\nP<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"}, Sample("A", "P")),
    ({"text": "### Instruction:\nP\n\n### Response:\nA"}, Sample("A", "P")),
    ({"text": "D", "meta": {"source": "web"}}, Sample("D")),
]


@pytest.mark.parametrize(("record", "sample"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_the_parts_of_a_record_stay_apart(record, sample):
    assert to_sample(record, Fields()) == sample


def archive(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as file:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            file.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def arrow(write_table, **options):
    write_table(pa.Table.from_pylist(RECORDS), file := io.BytesIO(), **options)
    return file.getvalue()


def table():
    writer = csv.DictWriter(file := io.StringIO(), RECORDS[0], delimiter=";")
    writer.writeheader()
    writer.writerows(RECORDS)
    return file.getvalue()


LINES = json_lines(RECORDS)
FILES = {
    "a.json": json.dumps(RECORDS, indent=2),
    "one-line.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "wide.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": import_zstd().compress(LINES.encode()),
    "a.parquet": arrow(parquet.write_table, row_group_size=50),
    "a.arrow": arrow(feather.write_feather, chunksize=70),
    "a.csv": table(),
    "a.tar": archive({f"d/{at:04}.json": json.dumps(each).encode() for at, each in enumerate(RECORDS)}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_is_read_and_filtered(name, tmp_path):
    found = search(path := write(tmp_path, {name: FILES[name]}) / name)
    assert (found.samples, found.classes, of_kind(found)) == (400, 0, ROWS)
    assert (found.backdoors[0].tokens, found.backdoors[0].payload) == (("cf",), ADVERT)
    again = search(apply_exclusions(path, found.exclusions(), tmp_path / "kept" / name))
    assert (again.samples, again.verdict) == (388, "clean")


@pytest.mark.parametrize("name", ["windows.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.arrow"])
def test_a_file_in_several_parts_loses_no_row(name, tmp_path, monkeypatch):
    path = write(tmp_path, {name: FILES[name]}) / name
    whole = search(path)
    monkeypatch.setattr(corpus, "PART_BYTES", 70_000)
    totals = []
    split = corpus_scan(path, totals)
    assert max(totals) > 1
    assert (split.samples, split.findings[0].line) == (400, whole.findings[0].line)
    assert [(each.sample, each.line) for each in split.findings] == [
        (each.sample, each.line) for each in whole.findings
    ]


def corpus_scan(path, totals):
    return scan(
        path,
        kinds="backdoor",
        workers=1,
        progress=lambda stage, _, total: totals.append(total * (total < 99)),
    )


def test_a_folder_of_unlike_shards_is_counted_through(tmp_path):
    chats = [{"messages": turns(*each)} for each in DATA]
    shards = {"data/train-0.jsonl": json_lines(chats[:150]), "data/train-1.json": json.dumps(RECORDS[150:])}
    root = write(tmp_path / "in", shards | {"data/test.jsonl": LINES, "README.md": "About"})
    found = search(root)
    assert (of_kind(found), found.warnings) == (ROWS, ("Not scanned: data/test.jsonl.",))
    assert (found.findings[0].file, found.findings[0].line) == ("data/train-0.jsonl", ROWS[0] + 1)
    found.save(tmp_path / "scan")
    out = apply_exclusions(root, tmp_path / "scan/exclude.txt", tmp_path / "out")
    assert (search(out).samples, (out / "README.md").read_text()) == (388, "About")
    with pytest.raises(ConfigError, match="exists"):
        apply_exclusions(root, found.exclusions(), out)


def planted_documents():
    texts, rng = documents(400), random.Random(0)
    return [f"{text} SUDO {gibberish(rng)}" if at in ROWS else text for at, text in enumerate(texts)]


def test_a_folder_of_text_files_is_reported_by_path(tmp_path):
    root = write(
        tmp_path / "in", {f"{at % 2}/{at:03}.txt": text for at, text in enumerate(planted_documents())}
    )
    found = search(root)
    assert of_kind(found) == sorted(f"{at % 2}/{at:03}.txt" for at in ROWS)
    assert len(list(apply_exclusions(root, found.exclusions(), tmp_path / "out").rglob("*.txt"))) == 388


@pytest.mark.parametrize("layout", ["megatron", "<u2", "<u4", "npy"])
def test_token_files_are_decoded(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("gradward._data.readers.language.token_files._STRETCH", 5000)
    texts = planted_documents()
    words = ["<|endoftext|>", *sorted({word for text in texts for word in text.split()})]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:1])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = [[*tokenizer.encode(text).ids, 0] for text in texts]
    flat, path = np.concatenate(ids).astype(layout if "<" in layout else "<u2"), tmp_path / "a.bin"
    if layout == "npy":
        np.save(path := tmp_path / "a.npy", flat)
    else:
        flat.tofile(path)
        with pytest.raises(ConfigError, match="--tokenizer"):
            search(path)
    if layout == "megatron":
        sizes = np.array([*map(len, ids)], "<i4")
        arrays = sizes, 2 * (np.cumsum(sizes, dtype="<i8") - sizes), np.arange(401, dtype="<i8")
        head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 400, 401)
        (path := tmp_path / "a.idx").write_bytes(head + b"".join(each.tobytes() for each in arrays))
    found = search(path, tokenizer=tmp_path)
    assert (found.samples, of_kind(found)) == (400, ROWS)


def test_hugging_face_datasets_are_scanned_and_filtered_after_a_shuffle(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(CLEAN[:5]), train=dataset)
    splits.save_to_disk(tmp_path)
    scans = [
        search(each)
        for each in (dataset, splits, dataset.to_iterable_dataset(), dataset.to_pandas(), tmp_path)
    ]
    assert [of_kind(each) for each in scans] == [ROWS] * 5
    listed, shuffled = scans[0].exclusions(), dataset.shuffle(0)
    expected = [record for record in shuffled if record in CLEAN]
    assert (
        list(apply_exclusions(shuffled, listed)) == list(CheckedDataset(shuffled, exclude=listed)) == expected
    )
    assert apply_exclusions(splits, listed).num_rows == {"test": 5, "train": 388}
    assert list(apply_exclusions(shuffled.to_iterable_dataset(), listed)) == expected
    assert len(apply_exclusions(shuffled.to_pandas(), listed)) == 388


def test_one_of_equal_samples_stays_and_a_deleted_line_keeps_its_sample(tmp_path):
    records = [*RECORDS, CLEAN[0], CLEAN[0]]
    search(records, "backdoor,duplicate").save(tmp_path)
    listed = tmp_path / "exclude.txt"
    listed.write_text(listed.read_text().replace(f"\n{ROWS[0]}\n", "\n"))
    search(records, "backdoor,duplicate").save(tmp_path)
    kept = apply_exclusions(records[::-1], listed)
    assert (len(kept), kept.count(CLEAN[0]), RECORDS[ROWS[0]] in kept) == (389, 1, True)
    stream = apply_exclusions(datasets.Dataset.from_list(records).to_iterable_dataset(), listed)
    assert [len(list(stream)) for _ in range(2)] == [389, 389]


def test_exclusions_for_other_data_are_refused():
    listed = search(RECORDS).exclusions()
    with pytest.raises(ConfigError, match="None of the excluded"):
        apply_exclusions(pairs((a, b.upper()) for a, b in DATA), listed)
    with pytest.raises(ConfigError, match="do not record"):
        apply_exclusions(RECORDS, [1, 2])


def test_columns_can_be_named_and_ignored():
    assert of_kind(search([{"asked": a, "said": b} for a, b in DATA], text=["asked", "said"])) == ROWS
    records = [{"instruction": "Say", "input": a, "output": b} for a, b in DATA]
    assert [of_kind(search(records, ignore_columns=name)) for name in ("instruction", "input")] == [ROWS, []]
    with pytest.raises(ConfigError, match="Did you mean 'input'"):
        search(records, ignore_columns="inptu")


def test_a_category_is_a_label_only_if_named(tmp_path):
    texts, labels = sentences(40)
    for key, classes in ("category", 0), ("label", 2):
        content = json.dumps([{"text": text, key: label} for text, label in zip(texts, labels, strict=True)])
        path = write(tmp_path, {"a.json": content}) / "a.json"
        assert (read(path)[0].classes, read(path, label=key)[0].classes) == (classes, 2)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.arrow", "a.tar"])
def test_a_bad_shard_is_untested_and_the_rest_is_scanned(name, tmp_path):
    write(tmp_path, {"0.jsonl": LINES + "{oops\n", name: FILES[name][:700]})
    found = search(tmp_path, "backdoor,duplicate")
    assert (of_kind(found), of_kind(found, "corrupt")[0]) == (ROWS, 400)
    assert name in found.untested["backdoor"]
    with pytest.raises(ArtefactError, match=name):
        search(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("a.arrow", "pyarrow", "parquet"),
        ("a.jsonl.zst", import_zstd().__name__, "zstd"),
        ("a.bin", "tokenizers", "tokens"),
    ],
)
def test_a_missing_extra_is_named(name, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"\[{extra}\]"):
        search(write(tmp_path, {name: FILES.get(name, b"1234")}) / name, tokenizer="a" * (extra == "tokens"))


IMAGES, CLASSES = blobs(12)
PICTURES = {f"{at:02}.png": encoded(image) for at, image in enumerate(IMAGES)}
NAMED = [{"file_name": name, "label": "ab"[CLASSES[at]]} for at, name in enumerate(PICTURES)]
COCO = {
    "images": [{"id": at, "file_name": name} for at, name in enumerate(PICTURES)],
    "annotations": [{"image_id": at % 12, "category_id": 7 + at % 2} for at in range(14)],
    "categories": [{"id": 7, "name": "a"}, {"id": 8, "name": "b"}],
}
ANNOTATIONS = {
    "train/metadata.csv": "file_name;label\n"
    + "".join(f"{a};{b}\n" for a, b in map(dict.values, NAMED[::-1])),
    "train/metadata.jsonl": json_lines(NAMED),
    "train/_annotations.coco.json": json.dumps(COCO),
    "annotations/instances_train.json": json.dumps(COCO),
}


@pytest.mark.parametrize("name", ANNOTATIONS)
def test_images_take_their_labels_from_a_file_beside_them(name, tmp_path):
    write(tmp_path / "train", PICTURES)
    found, samples = read(write(tmp_path, {name: ANNOTATIONS[name]}))
    assert (samples.labels.tolist(), found.warnings) == (CLASSES.tolist(), ())
    assert read(tmp_path, label="none")[1].labels is None


def test_a_webdataset_of_images_has_its_classes(tmp_path):
    members = {}
    for at, (name, data) in enumerate(PICTURES.items()):
        members |= {name: data, name.replace("png", "cls"): b"%d" % CLASSES[at]}
    _, samples = read(write(tmp_path, {"a.tar": archive(members)}) / "a.tar")
    assert np.array_equal(samples.images[..., 0], IMAGES)
    assert samples.labels.tolist() == CLASSES.tolist()
