"""`gradward data scan`, from a file to its three outputs."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gradward import _cli
from gradward._data import Finding, scan
from gradward._data.exclusions import read_exclusions
from gradward._data.scanner.findings import KINDS, Backdoor, to_exclude
from gradward.data import CheckedDataset
from tests.data.scanner.sets import blobs, encoded, read, sentences, stamped, write

GOLDEN = Path(__file__).with_name("golden") / "scan-v2.json"


@pytest.fixture
def run(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            _cli.main(["data", "scan", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return command


def of_kind(document, kind):
    return {each["sample"] for each in document["findings"] if each["kind"] == kind}


def test_findings_keep_their_rows_past_corrupt_ones(run, tmp_path):
    images, labels, planted = stamped()
    x = images / 255
    x[1, 0, 0], x[301] = np.nan, x[201]
    np.savez(tmp_path / "a.npz", x=x, y=labels)
    code, out, err = run(tmp_path / "a.npz", "--json", "--out", tmp_path / "out")
    document = json.loads(out)
    assert code == 1
    assert [of_kind(document, kind) for kind in ("corrupt", "duplicate", "backdoor")] == [
        {1},
        {301},
        set(planted),
    ]
    assert [each["label"] for each in document["backdoors"]] == [1]
    assert "Reading" in err
    assert json.loads((tmp_path / "out/scan.json").read_text()) == document
    kept = CheckedDataset(list(zip(x, range(600), strict=True)), exclude=tmp_path / "out/exclude.txt")
    assert set(range(600)) - {kept[at][1] for at in range(len(kept))} == {1, 301, *planted}


def test_a_folder_is_reported_by_path_and_the_list_takes_the_kinds_asked_for(run, tmp_path):
    images, labels = blobs(40)
    files = {f"{'ab'[labels[at]]}/{at:02}.png": encoded(images[at]) for at in range(40)}
    odd = "a/\x1b[2J\udce9.png"
    root = write(tmp_path / "data", files | {odd: b"", "a/copy.png": files["a/00.png"]})
    code, out, _ = run(root, "--kinds", "duplicate", "--out", tmp_path, "--exclude", "corrupt")
    assert code == 1
    assert "a/\\x1b[2J\\udce9.png: The file is empty." in out
    assert "Like a/00.png." in out
    assert read_exclusions(tmp_path / "exclude.txt") == [odd]
    assert of_kind(json.loads((tmp_path / "scan.json").read_text()), "duplicate") == {"a/copy.png"}


@pytest.mark.parametrize(
    ("copies", "change", "relabel", "code"), [(2, 3, 0, 0), (3, 3, 0, 1), (1, 0, 0, 1), (1, 3, 1, 1)]
)
def test_only_a_few_near_copies_that_agree_are_minor(copies, change, relabel, code, run, tmp_path):
    x, y = blobs(40)
    np.savez(tmp_path / "a.npz", x=np.r_[x, x[:copies] + change], y=np.r_[y, y[:copies] ^ relabel])
    result = run(tmp_path / "a.npz", "--kinds", "duplicate", "--out", tmp_path)
    document = json.loads((tmp_path / "scan.json").read_text())
    assert (result[0], document["verdict"]) == (code, ("clean", "findings")[code])
    assert of_kind(document, "duplicate") >= set(range(40, 40 + copies))
    assert {each["minor"] for each in document["findings"]} == {not code}
    assert ("Clean, with 2 minor findings" in result[1]) == (not code)
    assert "nothing to exclude" not in (tmp_path / "gallery.html").read_text()


def test_a_stray_value_is_minor_and_a_wild_one_is_not():
    table = np.random.default_rng(0).normal(size=(300, 4))
    for value, minor in (7, True), (1000, False):
        table[7, 0] = value
        found = scan(table, kinds="outlier", progress=False)
        assert ([each.sample for each in found.findings], found.clean) == ([7], minor)


def test_clean_data_exits_with_0_and_never_loads_torch(tmp_path):
    rows = (f"{text},{label}\n" for text, label in zip(*sentences(200), strict=True))
    path = write(tmp_path, {"a.csv": "text,label\n" + "".join(rows)}) / "a.csv"
    arguments = [sys.executable, "-X", "importtime", "-m", "gradward", "data", "scan", path, "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert json.loads(done.stdout)["verdict"] == "clean"
    assert "gradward._data.screening.backdoor.search" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["missing"], 2, "does not exist"),
        (["a.npz"], 3, "Cannot read"),
        (["a.npz", "--kinds", "backdor"], 2, "Did you mean 'backdoor'"),
        (["a.npz", "--exclude", "label"], 2, "needs --out"),
        (["a.npz", "--out", "a.npz/out"], 2, "Cannot write"),
        (["data", "--out", "data/out"], 2, "for a class"),
        (["data", "--max-pixels", "0"], 2, "at least 1"),
    ],
)
def test_a_refusal_is_one_line_on_standard_error(arguments, code, cause, run, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.npz": "", "data/cat/a.png": ""}))
    result = run(*arguments, "--json")
    assert result[:2] == (code, "")
    assert cause in result[2]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_tiny_sets_are_scanned(count):
    for data, labels in blobs(count), sentences(count), (np.arange(count)[:, None], None):
        assert scan(data, labels, progress=False).samples == count


def test_one_of_each_set_of_duplicates_stays():
    def copy(sample, of, likely=None):
        return Finding(sample, "duplicate", 0.5, "", likely_label=likely, related=(of,))

    def excluded(*findings):
        return to_exclude(findings, ["duplicate", "backdoor"])

    assert excluded(copy(0, 1), copy(2, 1)) == [0, 2]
    assert excluded(copy(0, 1, likely="cat"), copy(1, 0), copy(2, 0)) == [0, 2]
    assert excluded(copy(1, 0), copy(2, 0), Finding(0, "backdoor", 1, "")) == [0, 2]
    assert excluded(copy(0, 1), copy(1, 0), Finding(0, "label", 1, "")) == [0]


def test_the_stored_form_is_that_of_version_2(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.csv": "text,label\nA fine film,good\n,bad\nA cf bore,good\n"}))
    found, _ = read("a.csv")
    planted = Finding(2, "backdoor", 0.75, "It has the trigger.", "good", "bad", (0,), 4)
    found = dataclasses.replace(
        found, kinds=KINDS, findings=(planted, *found.findings), backdoors=(Backdoor("good", (2,), ("cf",)),)
    )
    found.save("out")
    assert Path("out/scan.json").read_text() == GOLDEN.read_text()
    earlier = json.loads(GOLDEN.with_name("scan-v1.json").read_text())
    assert found.document() == earlier | {"version": 2, "untested": {}}


@pytest.mark.parametrize(
    ("arrays", "kind"),
    [
        ({"x": blobs(40)[0]}, "backdoor"),
        ({"x": blobs(40)[0], "y": np.zeros(40)}, "backdoor"),
        ({"x": blobs(40)[0], "y": np.linspace(0, 1, 40)}, "backdoor"),
        ({"x": blobs(40)[0], "y": [0, 1] * 9 + [0] + [-100] * 21}, "backdoor"),
        ({"x": np.eye(2)[blobs(40)[1]], "y": blobs(40)[1]}, "backdoor"),
        ({"x": ["long " * 5000, *sentences(39)[0]], "y": blobs(40)[1]}, "backdoor"),
        ({"x": blobs(40)[0]}, "label"),
        ({"x": blobs(10)[0]}, "outlier"),
    ],
)
def test_a_test_that_could_not_run_is_not_clean(arrays, kind, run, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    code, out, _ = run(tmp_path / "a.npz", "--kinds", kind, "--out", tmp_path)
    document = json.loads((tmp_path / "scan.json").read_text())
    assert (code, document["verdict"], document["counts"]) == (1, "untested", {"corrupt": 0})
    assert f"Warning: {document['untested'][kind]}" in out
    assert (f"{kind}: not tested" in out, "Clean" in out) == (True, False)
    assert "Do not take this data for clean" in (tmp_path / "gallery.html").read_text()


def test_only_the_kinds_chosen_decide_the_exit_code(run, tmp_path):
    x = blobs(40)[0]
    np.savez(path := tmp_path / "a.npz", x=x)
    assert [run(path)[0], run(path, "--label", "none")[0], run(path, "--fail-on", "duplicate")[0]] == [
        1,
        0,
        0,
    ]
    assert run(path, "--label", "none", "--fail-on", "backdoor")[0] == 1
    np.savez(path, x=np.r_[x, x[:1]])
    assert [run(path, "--fail-on", kinds)[0] for kinds in ("corrupt,outlier", "corrupt,duplicate")] == [0, 1]
    assert run(path, "--kinds", "outlier", "--fail-on", "duplicate")[0] == 2


def test_a_folder_is_clean_only_if_all_but_its_held_out_splits_were_read(run, tmp_path):
    rows = "a,b\n1,2\n3,inf\n"
    write(tmp_path, {"train.csv": rows, "test.csv": rows})
    options = "--kinds", "corrupt", "--label", "none", "--ignore-column", "b", "--json"
    assert json.loads(run(tmp_path, *options)[1])["verdict"] == "clean"
    document = json.loads(run(write(tmp_path, {"extra.csv": rows}), *options)[1])
    assert (document["verdict"], document["untested"]) == ("untested", {"corrupt": "Not scanned: extra.csv."})
