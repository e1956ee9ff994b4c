import collections
import io
import math
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset

from gradward import ArtefactError, ConfigError
from gradward._data.exclusions import read_exclusions
from gradward.data import CheckedDataset, ImageSpec, LabelSpec, TensorSpec, TextSpec
from tests.data.pictures import cut, encoded, noise

NAN, UNIT = math.nan, TensorSpec(dtype=torch.float32, shape=(None, 2), low=0, high=0.1)
SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    ("sample", "expect"),
    [
        (torch.full((3, 2), 0.1), UNIT),
        (np.full((3, 2), 0.1, np.float32), UNIT),
        (torch.zeros(0, 2), UNIT),
        (torch.full((9,), 3e38), None),
        (torch.full((9,), 60000, dtype=torch.float16), None),
        (torch.eye(2).to_sparse(), TensorSpec(high=1)),
        (torch.ones(2, dtype=torch.uint16), TensorSpec(dtype="uint16", low=1)),
        (torch.ones(2, dtype=torch.bool), TensorSpec(high=1)),
        (2.5, TensorSpec(low=0)),
        ((noise(), np.int64(9)), (ImageSpec(mode="RGB", size=(24, None)), LabelSpec(10))),
        ({"y": torch.tensor([-100]), "more": None}, {"y": LabelSpec([0, 1, -100])}),
        (["cat", 4], (LabelSpec({"cat"}), lambda n: n % 2 == 0)),
        ("tabs\tand\r\nlines, caf\u00e9, \u4e2d\u6587".encode(), TextSpec()),
        (f"\U0001f468\u200d\U0001f469 \u2764\ufe0f\u200d\U0001f525 1\ufe0f\u20e3 {SCOTLAND}", TextSpec()),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645 \u200e(1)", TextSpec()),
        ("soft\u00adhyphen", TextSpec(allow="\u00ad")),
    ],
)
def test_good_samples_pass_untouched(sample, expect):
    assert CheckedDataset([sample], expect)[0] is sample


@pytest.mark.parametrize(
    ("sample", "expect", "cause"),
    [
        (torch.zeros(3, 2).double(), UNIT, "dtype float64, not float32"),
        (torch.zeros(2), UNIT, r"shape \(2,\)"),
        (torch.ones(1, 2), UNIT, "holds 1, over"),
        (-torch.ones(1, 2), UNIT, "holds -1, under"),
        (torch.tensor([[0, NAN]]), UNIT, "NaN"),
        ([0, 0], UNIT, "type list"),
        (np.array(["a"]), TensorSpec(), "not a tensor of numbers"),
        (torch.tensor([[0, NAN], [1, 2]]).T.bfloat16(), None, "NaN"),
        (torch.tensor([complex(0, math.inf)]), None, "infinity"),
        ({"a": [1, (np.array([NAN]),)]}, None, r"sample\['a'\]\[1\]\[0\] holds"),
        ({"y": 1, "weight": NAN}, {"y": LabelSpec(2)}, "is nan"),
        (None, None, "is None"),
        (10, LabelSpec(10), "is 10, which is not among"),
        (-1, LabelSpec(10), "is -1"),
        (1.0, LabelSpec(10), "type float"),
        (True, LabelSpec(10), "type bool"),
        (torch.zeros(2).long(), LabelSpec(10), "not one label"),
        (noise().convert("L"), ImageSpec(mode="RGB"), "mode L"),
        (noise(), ImageSpec(size=(16, 24)), "size"),
        (noise(), ImageSpec(min_side=17), "side under"),
        (Image.open(io.BytesIO(cut(encoded(noise(size=(64, 64)))))), None, "truncated"),
        ((1, 2, 3), (None, None), "3 parts"),
        ({}, {"x": None}, "no 'x'"),
        ("1", int, "type str"),
        (3, lambda n: n % 2 == 0, "fails"),
        (b"caf\xe9", TextSpec(), "not UTF-8, at byte 3"),
        ("caf\ufffd", TextSpec(), "wrong encoding"),
        ("half \udce9", TextSpec(), "wrong encoding"),
        ("", TextSpec(), "0 characters"),
        ("abc", TextSpec(max_length=2), "3 characters"),
        ("a\x1b[0m", TextSpec(), "control character, U.001B, at position 1"),
        ("a\u202eb", TextSpec(), "direction character, U.202E RIGHT-TO-LEFT OVERRIDE"),
        ("a\u200fb", TextSpec(), "direction"),
        *[(f"a{c}b", TextSpec(), "invisible") for c in "\u200b\u200c\u200d\ufeff\ufe0f\u3164\U000e0041"],
        ("\u0645\u200c\u200c", TextSpec(), "position 2"),
        ("\u2764\ufe0f\ufe01", TextSpec(), "position 2"),
        (SCOTLAND + "\U000e0041", TextSpec(), "position 7"),
    ],
)
def test_bad_samples_raise_with_the_cause(sample, expect, cause):
    with pytest.raises(ArtefactError, match=f"Bad sample 0: .*{cause}"):
        CheckedDataset([sample], expect)[0]


def test_samples_are_checked_again_after_the_transform():
    Pair = collections.namedtuple("Pair", "x y")
    rows = [Pair(torch.tensor([value]), 1) for value in (1.0, 0.0, 9.0)]
    dataset = CheckedDataset(rows, transform=torch.log, after=(TensorSpec(high=1), None))
    assert (dataset[0].x.item(), dataset[0].y) == (0, 1)
    for index, cause in ((1, "a NaN or an infinity"), (2, "2.19")):
        with pytest.raises(ArtefactError, match=rf"after the transform, sample\[0\] holds {cause}"):
            dataset[index]


def test_quarantine_replaces_logs_and_counts_each_sample_once(tmp_path, caplog):
    (log := tmp_path / "log").write_text("# mine")
    rows = [0, 0, 0, *range(1, 8)]
    dataset = CheckedDataset(rows, transform=lambda n: 1 / n, on_bad="quarantine", max_bad=3, log=log)
    first = list(dataset)
    assert first == list(dataset)
    assert first[3:] == [1 / n for n in range(1, 8)]
    assert len(set(first[:3])) == 3
    assert dataset.quarantined == dict.fromkeys(range(3), "ZeroDivisionError: division by zero.")
    assert (read_exclusions(log), caplog.text.count("Quarantined sample")) == ([0, 1, 2], 3)
    rows[5] = 0
    with pytest.raises(ArtefactError, match="Too many bad samples: 4") as caught:
        dataset[5]
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("count", [2, 9, 12, 30])
def test_the_one_good_sample_is_found_and_none_is_an_error(count):
    rows = [NAN] * (count - 1) + [1.0]
    dataset = CheckedDataset(rows, on_bad="quarantine", max_bad=count)
    assert list(dataset) == [1.0] * count
    rows[-1] = NAN
    with pytest.raises(ArtefactError, match="Every sample is bad"):
        dataset[0]


def test_by_default_a_tenth_may_be_bad():
    assert len(list(CheckedDataset([NAN] * 3 + [1.0] * 27, on_bad="quarantine"))) == 30
    with pytest.raises(ArtefactError, match="max_bad=3"):
        list(CheckedDataset([NAN] * 4 + [1.0] * 26, on_bad="quarantine"))


def test_excluded_rows_are_gone_and_the_rest_know_their_origin():
    dataset = CheckedDataset(range(8), exclude=np.array([7, 0, 3, 4, 3]))
    assert list(dataset) == [dataset.origin(n) for n in range(4)] == [1, 2, 5, 6]
    assert dataset[-1] == 6


def test_paths_are_matched_in_an_image_folder_and_in_a_part_of_it(caplog):
    folder = type("Folder", (collections.UserList,), {})(["a", "b", "c"])
    vars(folder).update(root="top", samples=[(f"top/cat/{name}.jpg", 0) for name in folder])
    assert list(CheckedDataset(folder, exclude=["./cat/b.jpg", "cat/deleted.jpg"])) == ["a", "c"]
    assert "1 path of no sample" in caplog.text
    assert list(CheckedDataset(Subset(folder, [2, 1]), exclude=["cat/a.jpg", "cat/b.jpg"])) == ["c"]
    for dataset in (folder, Subset(folder, [0])):
        with pytest.raises(ConfigError, match="None matches"):
            CheckedDataset(dataset, exclude=["top/cat/b.jpg"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CheckedDataset(types.SimpleNamespace()), "no map-style"),
        (lambda: CheckedDataset([1], TensorSpec), "Call it"),
        (lambda: CheckedDataset([1], (3, 224)), "Give a spec"),
        (lambda: CheckedDataset([1], after=TensorSpec()), "Give a transform"),
        (lambda: CheckedDataset([1], on_bad="quarantene"), "Did you mean 'quarantine'"),
        (lambda: CheckedDataset([1], max_bad=3), "Add on_bad"),
        (lambda: CheckedDataset([1], on_bad="quarantine", max_bad=0.01), "number of samples"),
        (lambda: CheckedDataset([1], exclude=[1]), "other data"),
        (lambda: CheckedDataset([1], exclude=[0]), "nothing to train on"),
        (lambda: CheckedDataset([1, 2], exclude=torch.tensor([True, False])), "not a mask"),
        (lambda: CheckedDataset([1], exclude=["a.jpg"]), "which file"),
        (lambda: CheckedDataset([1], exclude="absent.txt"), "no exclusion list"),
        (lambda: TensorSpec(low=1, high=0), "No value"),
        (lambda: TensorSpec(shape=(-1, 3)), "None for any"),
        (lambda: TensorSpec(dtype="flot"), "no dtype"),
        (lambda: ImageSpec(mode="rgb"), "no mode"),
        (lambda: LabelSpec(0), "number of classes"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
