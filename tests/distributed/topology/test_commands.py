"""The topologies in the arena and the demo."""

import json
import os
from functools import partial

import pytest

from gradward._sim.arena import RunSettings, builtin_task, make_defence, simulate
from gradward._sim.arena.experiment import plan_experiment
from tests.commands import Forked, fork_instead_of_starting


@pytest.mark.parametrize("topology", ["hierarchical", "gossip"])
def test_the_arena_names_one_attacker_of_nine(topology):
    settings, task = RunSettings(workers=9, attackers=1, steps=16), builtin_task("digits")
    planned = plan_experiment(["scaling"], ["auto"], settings, topologies=[topology])
    assert planned.defences == ("mean", f"auto@{topology}")
    assert planned.tolerances()[f"auto@{topology}"]["tolerance"] == (2 if topology == "gossip" else 3)
    record = simulate(task, "scaling", make_defence(planned.defences[1], settings), settings)
    assert [worker for worker, _ in record.named] == list(record.attackers)
    assert (
        record.accuracy > simulate(task, "scaling", make_defence("mean", settings), settings).accuracy + 0.2
    )


def test_the_demo_gossips_between_real_processes(tmp_path):
    arguments = ["demo", "--topology", "gossip(neighbours=2)", "--workers", "4", "--steps", "20", "--json"]
    prepare = partial(fork_instead_of_starting, "gradward._sim.demo.launcher")
    process = Forked("gradward", [*arguments, "--out", str(tmp_path)], dict(os.environ), prepare=prepare)
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    result = json.loads(output)
    assert result["named"] == result["attackers"] == [3]
    assert result["withstands"]["tolerance"] == 1
    assert result["accuracy"]["defended"] > result["accuracy"]["undefended"] + 0.3
