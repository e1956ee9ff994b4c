"""After void steps: no single worker ends a masked job, or runs through its steps."""

import pytest
import torch

from gradward._protocol.wire import encode
from gradward._server.trees import Packer, unpack
from tests.masking.table import GARBAGE, Player, Table, mean
from tests.masking.test_steps import close

pytestmark = pytest.mark.usefixtures("cards_read_once")


def seconds_held(table):
    """Lets the pause pass, if there is one."""
    left = table.job.seconds_left()
    if table.groups:
        table.fetch()
        return 0
    assert table.job.status()["state"] == "no quorum"
    table.now += left
    return left + seconds_held(table)


def restart(table, name):
    table.players[name] = Player(table, name)
    table.players[name].send()


@pytest.mark.parametrize(
    ("n", "size", "row", "words"), [(2, 2, torch.full((16,), torch.nan), "'w1'"), (4, 3, GARBAGE, "masks")]
)
def test_a_worker_that_voids_every_step_makes_the_job_wait_ever_longer(n, size, row, words):
    table, pauses = Table(n, size), []
    for _ in range(12):
        assert not table.step(table.rows(w1=row)).any()
        pauses.append(seconds_held(table))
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
        restart(table, "w1")
        table.job.seconds_left()
        table.fetch()
        assert bool(table.groups) == ends


@pytest.mark.parametrize("server_restarts", [False, True])
def test_gradients_that_repeat_go_back_to_their_groups(server_restarts):
    table, packer = Table(10), Packer()
    rows, groups = table.rows(), table.groups
    others = {name: row for name, row in rows.items() if name != "w1"}
    assert not table.step(others).any()
    assert not table.step(others).any()
    if server_restarts:
        before = table
        table = Table(10, saved=unpack(packer.pack(before.guard.state_dict(), ""), packer.tensors))
        table.call("w1", encode(op="leave"))
        for name in others:
            table.players[name], before.players[name].table = before.players[name], table
            table.players[name].send()
        del table.players["w1"]
        table.step({})
        table.step(others)
    table.job.seconds_left()
    assert "The earlier groups lack 'w1'" in table.job.trouble
    restart(table, "w1")
    assert not seconds_held(table)
    assert table.groups == groups
    assert not table.guard.suspicion.random
    close(table.step(rows), mean(rows))


def test_a_newcomer_voids_few_of_the_steps_that_are_done_again():
    table = Table(4, 2)
    rows = [table.rows(1 + at) for at in range(8)]
    for each in rows:
        table.step(each)
    for name in "ab":
        table.names.append(name)
        restart(table, name)
    table.guard.dealer.deal = lambda *_: (("a", "w0", "w1"), ("b", "w2", "w3"))
    table.step(table.rows(a=None, b=None))
    voids = 0
    for each in rows:
        while not table.step({"a": torch.rand(16), "b": torch.rand(16)} | each).any():
            voids += 1
    assert voids == 4


def test_one_worker_cannot_have_earlier_groups_brought_back():
    table = Table(10)
    for _ in range(2):
        table.call("w1", table.head(bytes=None, withheld="repeat", card=table.job.cards["w1"].digest))
        table.step(table.rows(w1=None))
    close(table.step(rows := table.rows(w1=None)), mean(rows))
