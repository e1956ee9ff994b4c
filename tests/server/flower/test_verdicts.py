"""A healthy node is not named, and a wrong verdict costs no safety."""

import json

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from gradward import QuorumError
from gradward.flower import Guarded
from tests.server.flower.bench import (
    FIRST,
    Grid,
    honest,
    model,
    reply,
    scaling,
    silent,
    told,
    trained,
    values,
)
from tests.server.flower.test_strategy import NAN, fedavg, in_round_two, positions


def stepping(steps, noise=0.01, bias=0.0, count=10):
    """A node that takes `steps` times the others' local steps."""

    def node(message):
        rng = np.random.default_rng([message.metadata.dst_node_id, message.content["config"]["server-round"]])
        arrays = values(message.content["arrays"])
        for name in "weight", "bias":
            change = rng.normal(-0.01 * steps, noise * abs(steps) ** 0.5, arrays[name].shape)
            change += bias * np.random.default_rng(0).normal(size=change.shape)
            arrays[name] = arrays[name] + change.astype(np.float32)
        return reply(message, arrays, {"num-examples": count})

    return node


@pytest.mark.parametrize("iid", [None, True])
@pytest.mark.parametrize(
    ("steps", "noise", "count"),
    [(2, 0.01, 10), (2, 3e-4, 20), (5, 0.03, 10), (8, 0.003, 10), (0.1, 0.003, 1), (20, 0.01, 200)],
)
def test_a_node_with_other_local_steps_counts_and_is_not_named(steps, noise, count, iid, caplog):
    strategy = Guarded(fedavg(), iid=iid, seed=0)
    grid = Grid(7, {2: stepping(steps, noise, count=count)}, stepping(1, noise))
    moved = 50 - strategy.start(grid, model(), 40).arrays["weight"].numpy().mean()
    assert not strategy.named
    assert not strategy.state_dict()["away"][1]["totals"][:, 0].any()  # The rounds left out.
    assert not told(caplog, "differs")
    assert [event.workers for event in told(caplog, "unequal_shards")] == [(str(FIRST + 2),)]
    assert 0.3 < moved < 0.41 * max((6 + steps) / 7, 1)  # No further than the plain mean.


@pytest.mark.parametrize(
    "attack", [stepping(-2, count=20), stepping(2, bias=0.03, count=20), stepping(30), stepping(0, 0, 0.03)]
)
def test_a_longer_update_is_no_cover_for_an_attack(attack):
    strategy = Guarded(fedavg(), iid=True, seed=0)
    strategy.start(Grid(7, {2: attack}, stepping(1)), model(), 50)
    assert positions(strategy) == {2}


@pytest.mark.parametrize(
    ("attack", "kind"), [(stepping(-2, count=20), "named"), (stepping(2, bias=0.03, count=20), "differs")]
)
def test_by_default_harm_is_named_and_a_mere_difference_is_reported(attack, kind, caplog):
    strategy = Guarded(fedavg(), seed=0)
    strategy.start(Grid(7, {2: attack}, stepping(1)), model(), 50)
    assert [event.workers for event in told(caplog, kind)] == [(str(FIRST + 2),)]
    assert positions(strategy) == ({2} if kind == "named" else set())


@pytest.mark.parametrize(
    ("attack", "iid", "rounds"), [(stepping(-100), None, 25), (stepping(1, bias=0.02), True, 170)]
)
def test_a_node_that_is_sampled_for_half_of_the_rounds_is_still_named(attack, iid, rounds):
    strategy = Guarded(FedAvg(fraction_train=0.5, fraction_evaluate=0), iid=iid, seed=0)
    strategy.start(grid := Grid(14, {2: attack, 3: stepping(4)}, stepping(1)), model(), rounds)
    assert max(map(len, grid.asked)) == 7
    assert positions(strategy) == {2}


def test_one_nan_and_rounds_without_a_change_name_nobody():
    def padding(message):
        return reply(message, trained(message, 1.0 * (message.content["config"]["server-round"] % 50 < 20)))

    strategy, grid = Guarded(fedavg(), seed=0), Grid(5, {0: in_round_two(NAN), 1: padding})
    strategy.start(grid, model(), 52)
    assert not strategy.named
    assert grid.asked[-2] == set(range(5))


def framed(strategy, nodes, count):
    """Three updates that are not finite get a node named, though it is honest."""
    for node in range(count):
        strategy.start(Grid(nodes, {node: NAN}), model(), 3)
    assert positions(strategy) == set(range(count))
    return strategy


@pytest.mark.parametrize(("rule", "f"), [("auto", None), ("auto", 2), ("median", None), ("trimmed_mean", 2)])
def test_attackers_stay_outvoted_whoever_has_been_named(rule, f, caplog):
    def attacker(message):
        if message.metadata.message_type == "evaluate":
            return reply(message, None, {"accuracy": 0.0})
        return reply(message, trained(message, -100) | {"count": np.int64(0)})

    strategy = framed(Guarded(FedAvg(), rule, f=f, seed=0), 7, 3)
    result = strategy.start(grid := Grid(7, {5: attacker, 6: attacker}, honest), model(), 3)
    assert -0.04 < result.arrays["bias"].numpy().mean() < 0
    assert result.arrays["count"].numpy() == 2**60 + 4
    assert result.evaluate_metrics_clientapp[3]["accuracy"] == 0.5
    assert all(asked == {2, 3, 4, 5, 6} for asked in grid.asked)
    assert told(caplog, "witness")


def test_a_verdict_does_not_lower_the_quorum():
    strategy = framed(Guarded(fedavg(), seed=0), 7, 2)
    with pytest.raises(QuorumError, match="Every round was skipped"):
        strategy.start(Grid(7, {2: silent, 3: silent, 5: scaling(-100), 6: scaling(-100)}), model(), 1)


def test_the_log_says_that_what_adam_amplifies_is_not_seen(tmp_path):
    Guarded(fedavg(), run_dir=tmp_path).start(Grid(3), model(), 1)
    start = json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[0])
    assert any("Adam amplifies" in gap for gap in start["data"]["summary"]["not_covered"])
