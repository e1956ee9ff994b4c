import numpy as np
import pytest

from gradward._data.screening.quality import find_faults
from gradward._data.screening.samples import Samples

KINDS = ("duplicate", "outlier", "label")
RNG = np.random.default_rng(0)
TWO = np.arange(24) % 2
NORMAL = RNG.standard_normal((24, 3), np.float32)

pytestmark = pytest.mark.filterwarnings("error")


def faults(samples, kinds=KINDS, progress=lambda *_: None):
    return find_faults(samples, kinds=kinds, seed=0, progress=progress)


@pytest.mark.parametrize(
    ("labels", "n", "cause"),
    [
        (None, 3, "have none"),
        ([-1] * 3, 3, "have none"),
        ([0], 1, "two classes"),
        ([0, 1, 0], 3, "two classes"),
        ([0] * 24, 24, "two classes"),
        (range(24), 24, "two classes"),
    ],
)
def test_too_little_to_test_is_untested(labels, n, cause):
    result = faults(Samples(labels and np.array(labels), table=NORMAL[:n]))
    assert not result.flags
    assert cause in result.untested["label"]
    assert ("outlier" in result.untested) == (n < 20)


DEGENERATE = {
    "constant": {"table": np.ones((24, 3), np.float32)},
    "one column": {"table": NORMAL[:, :1]},
    "huge": {"table": np.clip(NORMAL, -1, 1) * np.float32(3e38)},
    "one huge value": {
        "table": np.where(NORMAL.max() == NORMAL, np.float32(3e38), NORMAL * np.float32(1e-38))
    },
    "wide": {"table": RNG.standard_normal((24, 300), np.float32)},
    "black": {"images": np.zeros((24, 16, 16, 3), np.uint8), "features": np.zeros((24, 2), np.float32)},
    "one pixel": {"images": RNG.integers(256, size=(24, 1, 1, 1), dtype=np.uint8)},
    "one line": {"images": RNG.integers(256, size=(24, 1, 64, 3), dtype=np.uint8)},
    "oblong": {"images": RNG.integers(256, size=(24, 13, 64, 3), dtype=np.uint8)},
    "empty": {"texts": [""] * 24},
    "odd": {"texts": ["\ud800", " ", "\0", "日本語の文です", "x" * 20_000, *map(chr, range(65, 84))]},
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_samples_neither_crash_nor_warn_nor_have_labels_blamed(name):
    result = faults(Samples(TWO, **DEGENERATE[name]))
    assert all(0 < flag.score <= 1 and flag.kind != "label" for flag in result.flags)
    assert result.notes


def test_each_kind_is_the_same_alone_and_reports_progress_and_changes_no_input():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    table = (rng.normal(size=(200, 6)) + 8 * labels[:, None]).astype(np.float32)
    table[2], table[5, 0], labels[7] = table[0], 1000, 0
    table.flags.writeable = labels.flags.writeable = False
    samples, calls = Samples(labels, table=table), []
    flags = faults(samples, progress=lambda *call: calls.append(call)).flags
    assert [(flag.index, flag.kind) for flag in flags] == [(2, "duplicate"), (5, "outlier"), (7, "label")]
    assert tuple(flag for kind in KINDS for flag in faults(samples, [kind]).flags) == flags
    stages = {stage: total for stage, _, total in calls}
    assert len(stages) == 3
    assert calls == [(stage, done, total) for stage, total in stages.items() for done in range(total + 1)]
