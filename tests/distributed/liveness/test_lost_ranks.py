"""Real processes die, are suspended and hang. The survivors agree on who, and end by themselves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.distributed.liveness.rank import SHORT, Scenario

LOST = {
    "killed": Scenario("kill", (2,)),
    "killed-0": Scenario("kill", (0,)),
    "killed-0-file": Scenario("kill", (0,), store="file", model="batchnorm"),
    "killed-two": Scenario("kill", (1, 3), n=4),
    "killed-two-models": Scenario("kill", (2,), two_models=True),
    "killed-second-step": Scenario("kill", (0,), at=1),
    "killed-own-ring": Scenario("kill", (1,), own=True, n=5),
    "killed-fsdp": Scenario("kill", (1,), model="fsdp"),
    "crashed": Scenario("crash", (1,)),
    "stopped": Scenario("stop", (1,), model="batchnorm"),
    "stopped-inside": Scenario("stop-inside", (2,)),
    "stopped-0": Scenario("stop", (0,)),
    "stopped-0-file-fsdp": Scenario("stop", (0,), store="file", model="fsdp"),
    "hung-0-own": Scenario("hang", (0,), own=True),
    "hung-second-step": Scenario("hang", (1,), at=1, store="file"),
}
OTHERS = {
    "healthy": Scenario(None, own=True),
    "healthy-fsdp": Scenario(None, model="fsdp"),
    "slow": Scenario("slow", (2,)),
    "busy": Scenario("kill", (1,), busy=2),
    "mismatch": Scenario("barrier", (1,), own=True),
}
# Seconds from the fault, or from the timeout, to the end of a survivor. Most of it allows for load.
BOUND = 45


class Rank:
    def __init__(self, stem):
        self.said = [json.loads(line) for line in stem.with_suffix(".out").read_text().splitlines()]
        self.errors = stem.with_suffix(".err").read_text()
        end = stem.with_suffix(".end")
        self.end = json.loads(end.read_text()) if end.exists() else {"code": "still running"}

    def __repr__(self):
        return f"{self.said} {self.end} {self.errors}"

    def all(self, kind):
        return [line for line in self.said if line["kind"] == kind]

    def named(self, kind):
        return [tuple(line["workers"]) for line in self.all(kind)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root, scenarios = tmp_path_factory.mktemp("jobs"), LOST | OTHERS
    (root / "plan").write_text(json.dumps({name: asdict(each) for name, each in scenarios.items()}))
    with subprocess.Popen(
        [sys.executable, "-m", "tests.distributed.liveness.launcher", root],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        start_new_session=True,
    ) as launcher:
        try:
            assert launcher.wait(230) == 0
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            raise
    return {name: [Rank(root / name / str(r)) for r in range(each.n)] for name, each in scenarios.items()}


def survivors(jobs, name):
    return [rank for number, rank in enumerate(jobs[name]) if number not in LOST[name].victims]


@pytest.mark.parametrize("name", LOST)
def test_every_survivor_names_the_lost_rank_and_ends(jobs, name):
    scenario = LOST[name]
    for rank in survivors(jobs, name):
        assert rank.named("lost") == [scenario.victims], rank
        assert f"host 'node-{scenario.victims[0]}'" in rank.all("lost")[0]["message"]
        assert rank.named("raised") == [scenario.victims] * (not scenario.own), rank
        assert rank.end["code"] == 1, rank
        timeout = SHORT * scenario.stalls
        assert timeout <= rank.end["time"] - rank.all("fault")[0]["time"] < timeout + BOUND


@pytest.mark.parametrize("name", ["stopped", "stopped-0", "stopped-0-file-fsdp"])
def test_a_stalled_rank_is_reported_before_the_timeout(jobs, name):
    for rank in survivors(jobs, name):
        assert rank.named("late") == [LOST[name].victims], rank


@pytest.mark.parametrize("name", [name for name, scenario in LOST.items() if scenario.stalls])
def test_a_rank_that_wakes_up_too_late_blames_no_other(jobs, name):
    victims = LOST[name].victims
    sleeper = jobs[name][victims[0]]
    assert sleeper.named("lost") in ([()], [victims]), sleeper
    assert sleeper.named("late") in ([], [victims]), sleeper
    assert sleeper.end["code"] == 1, sleeper


def test_a_slow_rank_is_late_but_not_lost(jobs):
    assert jobs["slow"][0].named("late") == [(2,)]
    for rank in jobs["slow"]:
        assert (rank.named("lost"), rank.end["code"]) == ([], 0), rank


def test_a_busy_rank_is_not_named_with_the_dead_one(jobs):
    assert jobs["busy"][0].named("lost") == [(1,)]


def test_a_rank_that_comes_after_the_store_has_gone_does_not_blame_its_keeper(jobs):
    latecomer = jobs["busy"][2]
    assert (latecomer.named("lost"), latecomer.end["code"]) == ([()], 1), latecomer


def test_nobody_is_named_when_all_wait_for_each_other(jobs):
    for rank in jobs["mismatch"]:
        assert rank.named("lost") == [()], rank
        assert "a collective that only some of them call" in rank.all("lost")[0]["message"]


@pytest.mark.parametrize("name", ["healthy", "healthy-fsdp"])
def test_a_healthy_job_is_silent_and_leaves_nothing_behind(jobs, name):
    for rank in jobs[name]:
        assert ([line["kind"] for line in rank.said], rank.errors) == (["ready", "done"], "")
        assert (rank.said[-1]["new_keys"], rank.said[-1]["threads"]) == (0, ["MainThread"])
        assert rank.end["code"] == 0
