"""What the wrapped strategy keeps, who counts in a round, and what is refused."""

import importlib
import io
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import FedAvg

import gradward
from gradward import ArtefactError, ConfigError, QuorumError, WorkerNamedError
from gradward._evidence import write_report
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.history import read_history
from gradward.flower import Guarded
from tests.docs.pages import examples
from tests.server.flower.bench import (
    FIRST,
    Grid,
    assert_alike,
    honest,
    model,
    record,
    reply,
    scaling,
    silent,
    told,
    trained,
    values,
)

NAN = scaling(math.nan)


def fedavg(**keywords):
    return FedAvg(fraction_evaluate=0.0, **keywords)


def positions(strategy):
    return {node - FIRST for node in strategy.named}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FedAvg, {"weighted_by_key": "train_loss"}),
        (stock.FedProx, {"proximal_mu": 0.1}),
        (stock.FedAvgM, {"server_momentum": 0.9, "server_learning_rate": 0.5}),
        (stock.FedAdam, {"tau": 0.1}),
        (stock.FedYogi, {"tau": 0.1}),
        (stock.FedAdagrad, {"tau": 0.1}),
    ],
)
def test_with_no_attack_the_weights_are_the_strategys_own_and_buffers_keep_their_type(kind, options):
    def node(message):
        assert message.content["config"].get("proximal-mu") == options.get("proximal_mu")
        return reply(message, trained(message))

    options = options | {"fraction_train": 0.6, "fraction_evaluate": 0.0}
    plain, guarded = Grid(10, usual=node), Guarded(kind(**options), seed=0)
    expected = values(kind(**options).start(plain, model(), 4).arrays)
    result = guarded.start(grid := Grid(10, usual=node), model(), 4)

    weights = {name: expected[name].astype(np.float32) for name in ("weight", "bias")}
    assert_alike(result.arrays, record(values(model()) | weights | {"count": np.int64(2**60 + 5)}), 1e-4)
    assert grid.asked == plain.asked


def test_the_manuals_example_runs_and_its_record_says_flower(tmp_path, monkeypatch):
    def node(message):
        rng = np.random.default_rng(message.metadata.dst_node_id)
        return reply(message, {"weight": rng.normal(size=(1, 20)).astype(np.float32)})

    monkeypatch.chdir(tmp_path)
    names = {"FedAdam": stock.FedAdam, "ArrayRecord": ArrayRecord, "grid": Grid(8, usual=node)}
    (source,) = examples("gradward.flower")
    exec(source, names := names | {"model": torch.nn.Linear(20, 1, bias=False)})
    assert len(names["result"].train_metrics_clientapp) > 1
    report = write_report(Path("runs/job"))
    assert report.verification.ok
    assert "Rule auto, mode flower." in report.path.read_text()


def test_running_statistics_and_masks_take_the_median_and_pass_the_optimizer_by():
    def node(variance):
        return lambda message: reply(message, trained(message) | {"norm.running_var": np.float16([variance])})

    start = values(model()) | {"norm.running_var": np.float16([1]), "causal": np.float32([0, -np.inf])}
    odd = {0: node(-60000), 1: node(math.nan), 2: node(0.25), 3: node(0.5), 4: node(0.75)}
    strategy = Guarded(stock.FedAvgM(fraction_evaluate=0.0, server_learning_rate=3))
    with np.errstate(invalid="ignore"):
        arrays = values(strategy.start(Grid(5, odd), record(start), 2).arrays)
    np.testing.assert_array_equal(arrays["norm.running_var"], np.float16([0.5]), strict=True)
    np.testing.assert_array_equal(arrays["causal"], start["causal"], strict=True)


@pytest.mark.parametrize("rule", ["median", "krum", "nnm+trimmed_mean", "clip(radius=0.1)+mean"])
def test_a_rule_runs_on_the_updates(rule):
    rows, start = [], values(model())

    def node(message):
        arrays = trained(message, -30 if message.metadata.dst_node_id == FIRST else 1)
        rows.append(np.concatenate([(arrays[name] - start[name]).ravel() for name in ("weight", "bias")]))
        return reply(message, arrays)

    result = Guarded(fedavg(), rule, f=1).start(Grid(7, usual=node), model(), 1)
    expected = gradward.aggregate(np.stack(rows), rule, f=1)
    np.testing.assert_allclose(result.arrays["bias"].numpy(), expected[-10:], atol=1e-7)
    np.testing.assert_allclose(result.arrays["weight"].numpy().ravel() - 50, expected[:-10], atol=1e-5)


def test_under_sampling_evidence_follows_the_node_and_the_named_are_not_asked_again():
    strategy, grid = Guarded(fedavg(fraction_train=0.5), seed=0), Grid(16, {3: scaling(-20), 11: NAN})
    result = strategy.start(grid, model(), 60)
    rounds = grid.asked[::2]

    assert positions(strategy) == {3, 11}
    for position in 3, 11:
        verdict = strategy.named[FIRST + position]
        mine = [step for step, asked in enumerate(rounds) if position in asked]
        assert (verdict.since, verdict.step) == (mine[0], mine[-1])
    assert set(strategy.named[FIRST + 3].parameters) <= {"weight", "bias"}
    assert result.arrays["weight"].numpy().mean() == pytest.approx(50 - 60 * 0.01, abs=0.01)


def test_named_nodes_outside_the_sample_use_up_none_of_its_tolerance(caplog):
    strategy = Guarded(fedavg(), "trimmed_mean", f=1)
    strategy.start(Grid(9, {8: NAN}), model(), 3)
    result = strategy.start(Grid(5, {0: scaling(1e6)}), model(), 1)
    assert abs(result.arrays["bias"].numpy()).max() < 0.1
    assert len(strategy.start(Grid(5, {1: NAN}), model(), 3).arrays)
    assert positions(strategy) == {1, 8}


def test_a_named_node_has_no_say_in_evaluation_until_it_is_pardoned():
    strategy, grid = Guarded(FedAvg()), Grid(5, {2: NAN})
    strategy.start(grid, model(), 3)
    strategy.pardon(FIRST + 2)
    grid.odd.clear()
    strategy.start(grid, model(), 1)
    assert [2 in asked for asked in grid.asked[4:]] == [True, False, True, True]
    assert not strategy.named


def in_round_two(behaviour):
    return lambda m: (behaviour if m.content["config"]["server-round"] == 2 else honest)(m)


@pytest.mark.parametrize(
    ("keywords", "odd", "words"),
    [
        ({}, [silent] * 3, "4 of the 7 sampled nodes sent a usable reply, and 5 must"),
        ({"rule": "krum", "f": 2}, [silent], "and 7 must"),
        ({"quorum": 7}, [silent], "and 7 must"),
        ({}, [silent] * 7, "0 of the 7"),
        ({}, [NAN] * 7, "7 sent arrays that are malformed or not finite"),
        ({}, [NAN] * 4, "4 of 7 workers"),
        ({"rule": "trimmed_mean", "f": 1}, [NAN] * 2, "withstands 1"),
    ],
)
def test_too_few_good_replies_skip_the_round_and_say_so(keywords, odd, words, caplog, tmp_path):
    strategy = Guarded(fedavg(), run_dir=tmp_path, **keywords)
    models = []
    grid = Grid(7, dict(enumerate(map(in_round_two, odd))))
    result = strategy.start(grid, model(), 3, evaluate_fn=lambda _, arrays: models.append(arrays))

    (event,) = told(caplog, "no_quorum")
    assert event.message.startswith("Round 2 was skipped")
    assert words in event.message
    assert models[1] is models[2] is not models[3]
    assert list(result.train_metrics_clientapp) == [1, 3]
    assert (event.step, strategy.state_dict()["steps"]) == (1, 3)
    assert not strategy.named
    assert Findings.of(read_history(tmp_path, (), (), False)).latest("no_quorum")


def test_a_minority_that_sends_rubbish_cannot_stall_the_run():
    grid = Grid(9, dict.fromkeys(range(4), lambda message: reply(message, {})))
    assert len(Guarded(fedavg()).start(grid, model(), 2).train_metrics_clientapp) == 2


def test_two_nodes_train_nothing_and_evaluate_nothing(caplog):
    with pytest.raises(QuorumError, match="Every round was skipped"):
        Guarded(FedAvg()).start(Grid(2), model(), 2)
    for kind in "no_quorum", "no_evaluation":
        assert "sampled 2 nodes, and it takes 3" in told(caplog, kind)[0].message


def test_an_app_that_only_evaluates_is_no_failure():
    result = Guarded(FedAvg(fraction_train=0.0)).start(Grid(3), model(), 1)
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(0.5)


def test_watching_names_and_changes_nothing():
    def heavy(message):
        return reply(message, trained(message, -20), {"train_loss": 5.0, "num-examples": 3})

    strategy = Guarded(fedavg(), action="watch", seed=0)
    result = strategy.start(Grid(5, {1: heavy}), model(), 20)
    assert_alike(result.arrays, fedavg().start(Grid(5, {1: heavy}), model(), 20).arrays, 0)
    assert positions(strategy) == {1}


def test_stop_raises_until_the_pardon():
    strategy = Guarded(fedavg(), action="stop")
    for grid in Grid(5, {4: NAN}), Grid(4):
        with pytest.raises(WorkerNamedError, match=str(FIRST + 4)):
            strategy.start(grid, model(), 3)
    strategy.pardon(FIRST + 4)
    assert len(strategy.start(Grid(5), model(), 1).arrays)


def test_the_apps_own_start_runs_and_is_guarded():
    class Saving(FedAvg):
        def start(self, grid, folder, **keywords):
            self.folder = folder
            return super().start(grid, **keywords)

    own = Saving(fraction_evaluate=0.0)
    members, strategy = set(vars(own)), Guarded(own)
    result = strategy.start(Grid(5, {0: NAN}), "here", initial_arrays=model())
    assert np.isfinite(result.arrays["weight"].numpy()).all()
    assert (positions(strategy), own.folder, set(vars(own))) == ({0}, "here", members | {"folder"})


def test_a_start_that_gets_around_the_guard_is_an_error():
    class Around(FedAvg):
        def start(self, grid, arrays):
            return fedavg().start(grid, arrays, 1)

    with pytest.raises(ConfigError, match="NO GUARD HAS SEEN"):
        Guarded(Around()).start(Grid(3), model())


def by_hand(strategy, grid, arrays, numbers):
    for number in numbers:
        replies = grid.send_and_receive(strategy.configure_train(number, arrays, ConfigRecord(), grid))
        arrays, _ = strategy.aggregate_train(number, iter(replies))
    return arrays


def test_a_saved_state_goes_on_as_if_nothing_had_happened(tmp_path):
    odd, file = {0: NAN, 1: scaling(-100)}, io.BytesIO()
    whole = Guarded(fedavg(), seed=0)
    expected = by_hand(whole, Grid(7, odd), model(), range(1, 21))

    first = Guarded(fedavg(), seed=0, run_dir=tmp_path / "run")
    arrays = by_hand(first, Grid(7, odd), model(), range(1, 11))
    torch.save(first.state_dict(), file)
    first.close()
    second = Guarded(fedavg(), run_dir=tmp_path / "run")
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert positions(second) == {0}
    assert_alike(by_hand(second, Grid(7, odd), arrays, range(11, 21)), expected)
    second.close()

    assert positions(second) == {0, 1}
    assert second.named == whole.named
    found = Findings.of(read_history(tmp_path / "run", (), (), False))
    assert (found.history.verification.status, found.steps, len(found.lineage)) == ("intact", 20, 2)
    assert [each.who for each in found.open] == [str(FIRST), str(FIRST + 1)]


def test_the_last_clean_checkpoint_is_from_before_the_suspicion(tmp_path):
    def save(number, _):
        (path := tmp_path / f"{number}.pt").touch()
        strategy.note_checkpoint(path)

    strategy = Guarded(fedavg())
    grid = Grid(5, {0: lambda m: (NAN if m.content["config"]["server-round"] > 1 else honest)(m)})
    strategy.start(grid, model(), 4, evaluate_fn=save)
    assert strategy.last_clean_checkpoint() == tmp_path / "1.pt"
    assert strategy.last_clean_checkpoint(margin=1) == tmp_path / "0.pt"


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    strategy = Guarded(fedavg())
    strategy.start(Grid(5, {0: NAN}), model(), 3)
    saved = strategy.state_dict()
    for state in None, {}, gradward.Guard(5).state_dict(), saved | {"width": 3}, saved | {"away": ()}:
        with pytest.raises(ArtefactError):
            strategy.load_state_dict(state)
    assert positions(strategy) == {0}

    other = Guarded(fedavg())
    other.load_state_dict(saved)
    with pytest.raises(ArtefactError, match="another model"):
        other.start(Grid(5), record({"weight": np.zeros(3)}), 1)


def test_nodes_past_the_limit_are_refused_at_the_start_and_not_asked_later(monkeypatch, caplog):
    with pytest.raises(ConfigError, match="up to 1,024 nodes"):
        Guarded(fedavg()).start(Grid(1025), model(), 1)
    monkeypatch.setattr("gradward._server.flower.guard.MAX_WORKERS", 5)
    strategy = Guarded(fedavg())
    strategy.start(Grid(5), model(), 1)
    assert len(strategy.start(grid := Grid(9), model(), 1).arrays)
    assert grid.asked[0] == set(range(5))
    assert told(caplog, "turned_away")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Guarded(FedAvg), "not the class"),
        (
            lambda: Guarded(importlib.import_module("flwr.server.strategy").FedAvg()),
            "flwr.serverapp.strategy",
        ),
        (lambda: Guarded(stock.Krum()), "rule='krum'"),
        (lambda: Guarded(stock.FedMedian()), "rule='median'"),
        (lambda: Guarded(stock.QFedAvg(0.1)), "loss that it reports"),
        (lambda: Guarded(stock.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 5)), "epsilon"),
        (lambda: Guarded(Guarded(FedAvg())), "guarded already"),
        (lambda: Guarded(FedAvg(), "krum"), "needs f"),
        (lambda: Guarded(FedAvg(), "fltrust"), "trusted data"),
        (lambda: Guarded(FedAvg(), "monna", f=1), "monna"),
        (lambda: Guarded(FedAvg(), "krum", f=2, quorum=6), "7 or more"),
        (lambda: Guarded(FedAvg(), rundir="x"), "Did you mean 'run_dir'"),
        (lambda: Guarded(FedAvg()).aggregate_train(1, []), "Call configure_train"),
        (lambda: Guarded(FedAvg()).start(Grid(3), record({})), "no floating-point weights"),
        (lambda: Guarded(FedAvg()).start(Grid(3), record({"w": np.float32("nan")})), "holds NaN"),
        (lambda: Guarded(FedAvg()).start(Grid(3), record({"w": np.complex64(1)})), "complex64"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "gradward.flower")
    monkeypatch.setitem(sys.modules, "flwr.serverapp.strategy", None)
    with pytest.raises(ImportError, match=r"pip install 'gradward\[flower\]'"):
        importlib.import_module("gradward.flower")
