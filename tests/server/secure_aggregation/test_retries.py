"""After void steps: no single worker ends a masked job, or runs through its steps."""

import pytest
import torch

from tests.server.secure_aggregation.bench import GARBAGE, MaskedBench, mean
from tests.server.secure_aggregation.test_steps import close

pytestmark = pytest.mark.usefixtures("keys_verified_once")


@pytest.mark.parametrize(
    ("n", "size", "row", "words"), [(2, 2, torch.full((16,), torch.nan), "'w1'"), (4, 3, GARBAGE, "masks")]
)
def test_a_worker_that_voids_every_step_makes_the_job_wait_ever_longer(n, size, row, words):
    bench, pauses = MaskedBench(n, size), []
    for _ in range(12):
        assert not bench.step(bench.rows(w1=row)).any()
        pauses.append(bench.wait())
    assert pauses == [0, *(2**doublings for doublings in range(1, 12))]
    assert bench.kinds("void_step")
    assert words in next(event.message for event in bench.events if event.kind == "no_quorum")
    close(bench.step(rows := bench.rows()), mean(rows))


def test_a_restart_ends_a_pause_but_not_every_time():
    bench = MaskedBench(3)
    for ends in True, False:
        for _ in range(2):
            bench.step(bench.rows(w1=GARBAGE))
        assert not bench.groups
        bench.restart("w1")
        bench.coordinator.seconds_left()
        bench.fetch()
        assert bool(bench.groups) == ends


def test_a_newcomer_voids_few_of_the_steps_that_are_done_again():
    bench = MaskedBench(4, 2)
    rows = [bench.rows(1 + at) for at in range(8)]
    for each in rows:
        bench.step(each)
    for name in "ab":
        bench.names.append(name)
        bench.restart(name)
    bench.guard.assigner.assign = lambda *_: (("a", "w0", "w1"), ("b", "w2", "w3"))
    bench.step(bench.rows(a=None, b=None))
    voids = 0
    for each in rows:
        while not bench.step({"a": torch.rand(16), "b": torch.rand(16)} | each).any():
            voids += 1
    assert voids == 4


@pytest.mark.parametrize("same_model", [False, True])
def test_one_worker_cannot_choose_its_group(same_model):
    bench = MaskedBench(9, f=1)
    groups, card = bench.groups, bench.collector.signed_keys["w1"].digest
    wish = {"group": ["w1", *next(g for g in groups if "w1" not in g)[:2]], "same_model": same_model}
    bench.call("w1", bench.header(bytes=None, withheld="repeat", sent_to=wish, card=card))
    assert not bench.step(bench.rows(w1=None)).any()
    bench.workers["w1"].send()
    bench.wait()
    assert {*bench.groups} <= {*groups}
    for _ in range(2):
        assert bench.step(bench.rows()).any()
        bench.wait()
    assert bench.groups == groups
