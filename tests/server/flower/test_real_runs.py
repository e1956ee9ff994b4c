"""Real ServerApps and ClientApps in Flower's runtime, which only these tests pay to import."""

import json
import re
import runpy
import tomllib
from dataclasses import replace
from pathlib import Path

import torch
from flwr.serverapp.strategy import FedAvg, FedMedian, Krum

from gradward._evidence import verify
from gradward._evidence.report.answers import attacked
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.history import read_history
from gradward.flower import Guarded

ALL = {"fraction_evaluate": 0.0, "min_train_nodes": 9}
ROUNDS = 40
EXAMPLE = Path(__file__).parents[3] / "examples" / "flower"


def test_with_a_nan_node_and_an_alie_node_it_learns_names_both_and_is_as_good_as_flowers_rules(tmp_path):
    from tests.server.flower.federation import Federation

    federation = Federation(9, images="digits", rate=0.3, pooled=True)
    clean, hostile = federation.run(FedAvg(**ALL), ROUNDS), replace(federation, nan=1, alie=1)
    guarded = hostile.run(Guarded(FedAvg(**ALL), iid=True, seed=0, run_dir=tmp_path), ROUNDS)
    krum = hostile.run(Krum(num_malicious_nodes=2, **ALL), ROUNDS)
    median = hostile.run(FedMedian(**ALL), 2)  # The first NaN stays in its model for good.

    assert guarded.accuracy >= clean.accuracy - 0.015 > 0.9
    assert guarded.accuracy >= krum.accuracy > 0.2 > median.accuracy
    assert sorted(guarded.named) == [0, 1]
    assert (guarded.named[0].kind, guarded.named[0].step) == ("not_finite", 2)

    history = read_history(tmp_path, (), (), False)
    found = Findings.of(history)
    assert history.verification.status == "intact"
    assert (found.steps, found.observed, attacked(found).short) == (ROUNDS, True, "A fault or an attack")
    assert {each.who for each in found.unpardoned} == {verdict.worker for verdict in guarded.named.values()}


def test_the_example_learns_with_batch_norm_and_names_its_nan_node(tmp_path, capsys):
    from tests.server.flower.runtime import simulate

    app = runpy.run_path(str(EXAMPLE / "guarded_digits.py"))
    config = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]

    def main(grid, context):
        context.run_config.update(config | {"run-dir": str(tmp_path), "rounds": 3})
        torch.manual_seed(0)
        app["server"](grid, context)

    simulate(main, app["client"], config["nodes"])
    accuracy, named = re.search(r"accuracy: ([\d.]+)%, named: (.*)", capsys.readouterr().out).groups()
    assert float(accuracy) > 85
    assert len(json.loads(named)) == 1
    assert verify(tmp_path, (), (), False).status == "intact"
