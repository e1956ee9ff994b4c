"""The steps of a masked job: sums, dropouts and attackers."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gradward
from gradward._protocol.wire import encode
from gradward._server.trees import Packer, unpack
from tests.masking.table import GARBAGE, Player, Table, mean

pytestmark = pytest.mark.usefixtures("cards_read_once")


def close(update, expected):
    torch.testing.assert_close(update, expected, rtol=2e-6, atol=0)


def test_a_clean_job_takes_the_plain_mean_and_never_regroups():
    table = Table(10)
    groups = table.groups
    for _ in range(8):
        close(table.step(rows := table.rows()), mean(rows))
    assert table.groups == groups


@pytest.mark.parametrize("scale", [1e-15, 1e9])
def test_the_range_finds_the_gradients_scale(scale):
    table = Table(3)
    for _ in range(4):
        update = table.step(rows := table.rows(scale))
    close(update, mean(rows))


@pytest.mark.parametrize(("rule", "f"), [("median", None), ("krum", 1), ("centered_clipping", None)])
def test_a_static_rule_runs_over_the_groups(rule, f):
    table = Table(10, 2, rule, f)
    rows = table.rows(w3=torch.full((16,), 100.0))
    means = torch.stack([mean({name: rows[name] for name in group}) for group in table.groups])
    torch.testing.assert_close(table.step(rows), gradward.aggregate(means, rule, f=f))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2).half()
        self.register_buffer("mask", torch.tensor([-torch.inf, 1e30, torch.nan]))
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("count", torch.tensor(2**60))
        self.register_buffer("phase", torch.tensor([1j]))
        self.register_buffer("empty", torch.zeros(0))


def test_buffers_and_the_loss_go_under_the_masks_too():
    table, heard = Table(9, model=Stateful()), []
    table.guard._monitor.vitals.loss.see = lambda step, loss, *_: heard.append(loss)
    middle = sorted(sum(int(name[1:]) for name in group) / 3 for group in table.groups)[1]
    for at, model in enumerate(player.model for player in table.players.values()):
        model.norm.running_mean += at
        model.count += 1
        model.least.fill_(-2.5)
        model.phase *= 2
        model.flag.fill_(True)
    table.step(table.rows(), {name: float(name[1:]) for name in table.names})
    model = table.learner.blueprint.model
    assert model.norm.running_mean.tolist() == pytest.approx([middle] * 2, rel=1e-3)
    assert (model.count.item(), model.flag.item(), model.phase.item()) == (2**60 + 1, True, 2j)
    torch.testing.assert_close(model.mask, Stateful().mask, equal_nan=True, rtol=0, atol=0)
    assert model.least == -2.5
    assert heard == pytest.approx([middle])


@pytest.mark.parametrize("n", [6, 9, 12])
def test_a_dropout_costs_its_group_one_step(n):
    table = Table(n)
    group, rows = table.group_of("w1"), table.rows(w1=None)
    close(table.step(rows), mean(rows, group))
    close(table.step(rows := table.rows(w1=None)), mean(rows))
    assert table.now == 4  # One deadline.
    assert bool(table.kinds("few_groups")) == (n == 9)
    assert not table.guard.suspicion.records


def test_a_step_short_of_its_quorum_is_void_and_the_next_is_whole():
    table = Table(10)
    assert not table.step(table.rows(w1=None)).any()
    close(table.step(rows := table.rows(w1=None)), mean(rows))
    assert table.kinds("void_step", "no_quorum") == ["void_step"]


def test_with_f_a_job_waits_for_a_worker_that_it_needs():
    table = Table(9, f=1)
    table.send_all(table.rows(w1=None))
    table.now += 5
    assert table.job.seconds_left() is None
    assert "needs 3 complete groups of 3, and has 2" in table.job.trouble
    table.players["w1"] = Player(table, "w1")  # Started again, it has a new key.
    table.players["w1"].send()
    assert not table.step({}).any()
    close(table.step(rows := table.rows()), mean(rows))


@pytest.mark.parametrize("how", ["silent", "leaves", "withholds"])
def test_a_worker_that_keeps_dropping_out_is_left_without_a_seat(how):
    table, spoilt = Table(8, 2), 0
    for _ in range(24):
        player, rows = table.players["w1"], table.rows(w1=None)
        spoilt += (seated := bool(table.group_of("w1")))
        if seated and how == "leaves":
            table.call("w1", encode(op="leave"))
        if seated and how == "withholds":
            table.call("w1", table.head(bytes=None, withheld="repeat", card=table.job.cards["w1"].digest))
        if not (seated and how == "silent"):
            player.send()
        assert table.step(rows).any()
    assert spoilt == 4


@pytest.mark.parametrize("row", [GARBAGE, torch.full((16,), -100.0)], ids=["garbage", "masked"])
def test_an_attacker_spoils_only_its_own_group_and_is_named_across_a_restart(row):
    def attack(table):
        sent = row if row is GARBAGE else row - table.job.step
        group, rows = table.group_of("w4"), table.rows(w4=sent)
        close(table.step(rows), mean(rows, group))

    table, packer = Table(9), Packer()
    for _ in range(12):
        attack(table)
    assert not table.guard.named
    groups, table = (
        table.groups,
        Table(9, saved=unpack(packer.pack(table.guard.state_dict(), ""), packer.tensors)),
    )
    assert table.groups == groups
    for _ in range(11):
        attack(table)
    ((name, verdict),) = table.guard.named.items()
    assert (name, verdict.kind, verdict.since) == ("w4", "groups", 0)
    assert "bad in 23 of 23 random groupings" in verdict.reason
    close(table.step(rows := table.rows(w4=None)), mean(rows))


def test_a_state_of_version_1_goes_on():
    golden = json.loads((Path(__file__).parent / "golden" / "state-v1.json").read_text())
    table = Table(9, saved=Table(9).guard.state_dict() | {"masking": golden})
    assert table.job.masking("w0")["exponents"] == [9]
    assert list(table.group_of("w4")) == ["w3", "w4", "w5"]
    table.step(table.rows(w4=GARBAGE))
    assert [(verdict.worker, verdict.since) for verdict in table.guard.named.values()] == [("w4", 3)]


def test_unequal_data_are_no_ground_for_suspicion():
    table, generator = Table(9), torch.Generator().manual_seed(0)
    biases = 3 * torch.randn(9, 16, generator=generator) * torch.tensor([8] + [1] * 8)[:, None]
    for _ in range(8):
        table.step({name: row + bias for (name, row), bias in zip(table.rows().items(), biases, strict=True)})
    assert table.guard.dealer.deals == 1


@pytest.mark.parametrize("action", ["exclude", "stop"])
def test_a_worker_whose_gradient_is_not_finite_sends_nothing_and_is_named(action):
    table = Table(action=action)
    group, rows = table.group_of("w2"), table.rows(w2=torch.full((16,), torch.nan))
    close(table.step(rows), mean(rows, group))
    assert [(verdict.worker, verdict.kind) for verdict in table.guard.named.values()] == [
        ("w2", "not_finite")
    ]
    assert bool(table.job.trouble) == (action == "stop")


def test_the_first_to_report_a_diverged_model_are_not_named():
    table = Table(12)
    late = dict.fromkeys(table.names[-3:])
    table.step(table.rows(**dict.fromkeys(table.names[:5], torch.full((16,), torch.nan)), **late))
    assert not table.guard.named


def test_a_diverged_job_names_nobody_and_ends():
    table = Table(6)
    for _ in range(9):
        table.step(table.rows(torch.nan))
    with pytest.raises(gradward.QuorumError, match="is not finite"):
        table.step(table.rows(torch.nan))
    assert not table.guard.named
