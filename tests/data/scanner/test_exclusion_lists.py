"""A scan's list drops the samples that it was made for, and a person's edits to it last."""

import json
import random
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, random_split

from gradward import ConfigError
from gradward._data.exclusions import read_exclusions
from gradward.data import CheckedDataset, scan
from tests.data.scanner.sets import blobs, encoded, read, sentences, write

BAD = [3, 50, 700]
SHUFFLED = np.random.default_rng(0).permutation(2000)
X = np.random.default_rng(1).normal(size=(2000, 5))
Y = (X[:, 0] > 0) * 1
X[BAD, 1] = np.inf


def origins(dataset, exclude):
    checked = CheckedDataset(dataset, exclude=exclude)
    return {checked.origin(at) for at in range(len(checked))}


@pytest.fixture(params=["file", "object"])
def listed(request, tmp_path):
    found, _ = read(X, Y)
    found.save(tmp_path)
    return tmp_path / "exclude.txt" if request.param == "file" else found.exclusions()


@pytest.mark.parametrize(
    "load",
    [
        lambda x, y: TensorDataset(torch.tensor(x).float(), torch.tensor(y)),
        lambda x, y: x,
        lambda x, y: [{"x": row.tolist()} for row in x],
        lambda x, y: [(3 * row, ("no", "yes")[label]) for row, label in zip(x, y, strict=True)],
        lambda x, y: [{"input": row[:2], "label": np.eye(2)[label]} for row, label in zip(x, y, strict=True)],
    ],
    ids=["tensors", "no labels", "lists", "scaled and renamed", "cut and one-hot"],
)
def test_rows_apply_only_in_the_order_that_was_scanned(load, listed, caplog):
    assert set(range(2000)) - origins(load(X, Y), listed) == set(BAD)
    assert not caplog.text
    for rows in SHUFFLED, np.roll(np.arange(2000), 1):
        with pytest.raises(ConfigError, match="not in the order"):
            CheckedDataset(load(X[rows], Y[rows]), exclude=listed)
    with pytest.raises(ConfigError, match="1,600 rows where the scan saw 2,000"):
        CheckedDataset(load(X[:1600], Y[:1600]), exclude=listed)


def test_a_subset_is_followed_to_the_rows_that_were_scanned(listed):
    whole = TensorDataset(torch.tensor(X), torch.tensor(Y))
    parts = random_split(Subset(whole, SHUFFLED), [1500, 500])
    kept = [CheckedDataset(part, exclude=listed) for part in parts]
    assert sum(len(list(each)) for each in kept) == 2000 - len(BAD)  # An infinity would raise.


def test_a_scan_of_a_subset_applies_to_that_subset():
    shuffled = Subset(TensorDataset(torch.tensor(X), torch.tensor(Y)), SHUFFLED)
    assert len(list(CheckedDataset(shuffled, exclude=read(shuffled)[0].exclusions()))) == 2000 - len(BAD)


def test_shuffled_texts_are_known_by_their_content(tmp_path):
    records = [{"id": at, "text": text} for at, text in enumerate(["", *sentences(300)[0]])]
    found, _ = read(write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, records))}) / "a.jsonl")
    assert len(CheckedDataset(records, exclude=found.exclusions())) == 300
    assert list(CheckedDataset(records[::-1], exclude=found.exclusions())) == records[:0:-1]


def padded_tokens(text):
    return {"input_ids": ([zlib.crc32(word.encode()) % 50_000 for word in text.split()] + [0] * 64)[:64]}


@pytest.mark.parametrize("form", ["tokens", "standardised", "images"])
def test_transformed_samples_without_labels_are_known_by_their_sizes(form):
    rng = np.random.default_rng(0)
    if form == "tokens":
        words = " ".join(sentences(100)[0]).split()
        data = [" ".join(rng.choice(words, count)) for count in rng.integers(3, 60, 300)]
        loaded, data[5] = list(map(padded_tokens, data)), ""
    else:
        data = blobs(300)[0] / 255 if form == "images" else rng.normal(size=(300, 20)) * [1000, *[1] * 19]
        loaded = list((data - data.mean(axis=0)) / data.std(axis=0 if form == "standardised" else None))
        data[5] = np.inf
    listed = read(data)[0].exclusions()
    assert set(range(300)) - origins(loaded, listed) == {5}
    with pytest.raises(ConfigError, match="cannot be matched"):
        CheckedDataset([loaded[at] for at in rng.permutation(300)], exclude=listed)


def test_an_order_that_cannot_be_checked_is_refused_and_checking_draws_no_random_number(listed):
    class Noise:
        def __len__(self):
            return 2000

        def __getitem__(self, at):
            return torch.rand(2) + random.random()

    before = random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(ConfigError, match=r"cannot be matched.*If the order is the same"):
        CheckedDataset(Noise(), exclude=listed)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    if isinstance(listed, Path):
        listed.write_text(re.sub("# Order:.*", "", listed.read_text()))
    assert len(CheckedDataset(Noise(), exclude=listed if isinstance(listed, Path) else list(listed))) == 1997


def edit(path, remove, add):
    path.write_text(path.read_text().replace(f"\n{remove}\n", "\n", 1) + add, newline="\r\n")


def test_edits_outlast_later_scans_whose_findings_change(tmp_path):
    path, x = tmp_path / "exclude.txt", X.copy()
    assert "Your edits" not in read(x, Y)[0].save(tmp_path) + read(x, Y)[0].save(tmp_path)
    edit(path, 50, "# Mine:\n7  # blurred\n9\n")
    x[3, 1], x[9, 1], x[11, 1] = 0, np.inf, np.inf
    assert "2 samples added, 1 removed" in read(x, Y)[0].save(tmp_path)
    x[9, 1], x[50, 1] = 0, 0
    read(x, Y)[0].save(tmp_path)
    x[50, 1] = np.inf
    read(np.r_[x, x[:20] + 1], np.r_[Y, Y[:20]])[0].save(tmp_path)
    assert sorted(read_exclusions(path)) == [7, 9, 11, 700, 2011]
    assert "# Mine:\n7  # blurred\n" in path.read_text()


def test_edits_outlast_a_scan_of_other_columns(tmp_path):
    np.savetxt(data := tmp_path / "a.csv", X, delimiter=",", header="a,b,c,d,e", comments="")
    read(data)[0].save(tmp_path)
    edit(tmp_path / "exclude.txt", 50, "7\n")
    read(data, ignore_columns="c")[0].save(tmp_path)
    assert sorted(read_exclusions(tmp_path / "exclude.txt")) == [3, 7, 700]


@pytest.mark.parametrize(("rows", "added"), [(SHUFFLED, "7\n"), (np.arange(2000), "7, 8\n")])
def test_edits_that_cannot_be_carried_over_are_kept_beside(rows, added, tmp_path):
    read(X, Y)[0].save(tmp_path)
    edit(tmp_path / "exclude.txt", 50, added)
    edited, found = (tmp_path / "exclude.txt").read_bytes(), read(X[rows], Y[rows])[0]
    assert "kept as exclude.old-1.txt" in found.save(tmp_path)
    assert (tmp_path / "exclude.old-1.txt").read_bytes() == edited
    assert read_exclusions(tmp_path / "exclude.txt") == found.exclusions()


def test_edits_to_paths_last(tmp_path):
    files = {f"a/{at}.png": encoded(image) for at, image in enumerate(blobs(4)[0])}
    root = write(tmp_path / "data", files | {"a/bad.png": b""})
    scan(root, kinds="corrupt", progress=False).save(tmp_path)
    edit(tmp_path / "exclude.txt", "a/bad.png", "a/1.png\n")
    scan(write(root, {"a/new.png": b""}), kinds="corrupt", progress=False).save(tmp_path)
    assert read_exclusions(tmp_path / "exclude.txt") == ["a/1.png", "a/new.png"]


def test_edits_to_a_list_of_version_1_are_told_from_its_findings(tmp_path):
    shutil.copy(Path(__file__).with_name("golden") / "scan-v1.json", tmp_path / "scan.json")
    write(tmp_path, {"exclude.txt": "# gradward exclusions, version 1\n0\n2\n"})  # The scan listed 1 and 2.
    read(["A fine film", "", "A bore"])[0].save(tmp_path)
    assert read_exclusions(tmp_path / "exclude.txt") == [0]
