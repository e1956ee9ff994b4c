"""After void steps: no single worker ends a masked job, or runs through its steps."""

import pytest
import torch

from tests.server.masking.table import GARBAGE, Table, mean
from tests.server.masking.test_steps import close

pytestmark = pytest.mark.usefixtures("cards_read_once")


@pytest.mark.parametrize(
    ("n", "size", "row", "words"), [(2, 2, torch.full((16,), torch.nan), "'w1'"), (4, 3, GARBAGE, "masks")]
)
def test_a_worker_that_voids_every_step_makes_the_job_wait_ever_longer(n, size, row, words):
    table, pauses = Table(n, size), []
    for _ in range(12):
        assert not table.step(table.rows(w1=row)).any()
        pauses.append(table.wait())
    assert pauses == [0, *(2**doublings for doublings in range(1, 12))]
    assert table.kinds("void_step")
    assert words in next(event.message for event in table.events if event.kind == "no_quorum")
    close(table.step(rows := table.rows()), mean(rows))


def test_a_restart_ends_a_pause_but_not_every_time():
    table = Table(3)
    for ends in True, False:
        for _ in range(2):
            table.step(table.rows(w1=GARBAGE))
        assert not table.groups
        table.restart("w1")
        table.job.seconds_left()
        table.fetch()
        assert bool(table.groups) == ends


def test_a_newcomer_voids_few_of_the_steps_that_are_done_again():
    table = Table(4, 2)
    rows = [table.rows(1 + at) for at in range(8)]
    for each in rows:
        table.step(each)
    for name in "ab":
        table.names.append(name)
        table.restart(name)
    table.guard.dealer.deal = lambda *_: (("a", "w0", "w1"), ("b", "w2", "w3"))
    table.step(table.rows(a=None, b=None))
    voids = 0
    for each in rows:
        while not table.step({"a": torch.rand(16), "b": torch.rand(16)} | each).any():
            voids += 1
    assert voids == 4


@pytest.mark.parametrize("same_model", [False, True])
def test_one_worker_cannot_choose_its_mates(same_model):
    table = Table(9, f=1)
    groups, card = table.groups, table.job.cards["w1"].digest
    wish = {"group": ["w1", *next(g for g in groups if "w1" not in g)[:2]], "same_model": same_model}
    table.call("w1", table.head(bytes=None, withheld="repeat", sent_to=wish, card=card))
    assert not table.step(table.rows(w1=None)).any()
    table.players["w1"].send()
    table.wait()
    assert {*table.groups} <= {*groups}
    for _ in range(2):
        assert table.step(table.rows()).any()
        table.wait()
    assert table.groups == groups
