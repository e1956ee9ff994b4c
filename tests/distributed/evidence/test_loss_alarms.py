"""The loss and the metric, on their way from the workers to the alarms."""

import math
import random

import numpy as np
import pytest
import torch

from gradward import ConfigError, Guard
from gradward._evidence import verify
from gradward._evidence.audit.rotation import read
from tests.distributed.jobs.jobs import Job
from tests.ranks import run_ranks
from tests.streams import stream


def loss_at(step, rank):
    return (
        (0.5 + 2 * 0.97**step)
        * random.Random(1000 * step + rank).uniform(0.95, 1.05)
        * (30 if step == 120 else 1)
    )


def run_job(folder, n, hand_in, steps=130):
    """The events of rank 0's log, and the kinds that each rank's callback got."""
    rows = list(stream(n, steps, d=20))

    def work(group):
        kinds = []
        job = Job(group, sizes=(20,), run_dir=folder, on_event=lambda event: kinds.append(event.kind))
        for step in range(steps):
            hand_in(job.guard, step, group.rank())
            job.step(rows[step])
        job.guard.close()
        return kinds

    kinds = run_ranks(n, work)
    assert verify(folder).status == "intact"
    return list(read(folder / "audit-rank0.jsonl")), kinds


def test_one_ranks_lies_neither_raise_an_alarm_nor_hide_one(tmp_path):
    lies = [math.nan, math.inf, -math.inf, 1e30, 0.0, -5.0]

    def hand_in(guard, step, rank):
        guard.observe(loss=lies[step // 7 % 6] if rank == 0 else torch.tensor(loss_at(step, rank)))
        if step % 10 == 0 or rank == 0:
            guard.observe(metric=lies[step % 6] if rank == 0 else 0.9, lower_is_better=rank == 0)

    log, kinds = run_job(tmp_path, 3, hand_in)
    assert [
        (each["kind"], each["step"])
        for each in log
        if each["kind"][:5] in ("loss_", "metri") and each["kind"] != "metric"
    ] == [("loss_spike", 120)]
    assert all(mine.count("loss_spike") == 1 and "step" not in mine for mine in kinds)
    assert [each["data"]["value"] for each in log if each["kind"] == "metric"] == [0.9] * 13
    for each in log:
        if each["kind"] == "step":
            assert each["data"]["loss"] == pytest.approx(loss_at(each["step"], 1), rel=0.12)
            assert each["data"]["lr"] == 0.1


def test_one_ranks_loss_is_ignored_aloud_and_its_metric_is_labelled(tmp_path):
    def hand_in(guard, step, rank):
        if rank == 0:
            guard.observe(loss=1.0, metric=0.9 + 0.001 * (step % 3) if step < 15 else 0.1)

    log, _ = run_job(tmp_path, 3, hand_in, steps=20)
    said = {each["kind"]: each["message"] for each in log}
    assert "on every rank" in said["few_losses"]
    assert "Only 1 of 3 ranks reported it" in said["metric_drop"]
    assert not any("loss" in each["data"] for each in log)


def test_what_one_rank_said_before_the_majority_spoke_is_forgotten(tmp_path):
    def hand_in(guard, step, rank):
        if rank == 0 or step >= 30:
            guard.observe(metric=(0.99 if step < 30 else 0.5) + 0.001 * (step % 3))

    log, _ = run_job(tmp_path, 3, hand_in, steps=40)
    assert [each["data"]["reporters"] for each in log if each["kind"] == "metric"] == [1] * 30 + [3] * 10
    assert "metric_drop" not in [each["kind"] for each in log]


def test_micro_batches_are_averaged_and_the_last_metric_is_kept(tmp_path):
    def work(group):
        job = Job(group, sizes=(20,), run_dir=tmp_path)
        job.guard.observe(loss=torch.tensor([1.0], requires_grad=True))
        job.guard.observe(loss=np.float32(2))
        job.run(stream(3, 1, d=20))
        job.guard.observe(metric=0.75)
        job.guard.close()

    run_ranks(3, work)
    step, metric, _ = list(read(tmp_path / "audit-rank2.jsonl"))[-3:]
    assert (step["data"]["loss"], metric["data"]["value"], verify(tmp_path).status) == (1.5, 0.75, "intact")


def test_a_guard_takes_each_workers_loss_and_remembers_the_level_across_a_restart():
    guard, alarms = Guard(3), []
    for step, rows in enumerate(stream(3, 125, d=20)):
        if step == 118:
            state, guard = guard.state_dict(), Guard(3)
            guard.load_state_dict(state)
        guard.observe(loss=[loss_at(step, 0), loss_at(step, 1), math.nan if step % 2 else 0.0])
        alarms += [(event.kind, event.step) for event in guard.step(rows).events]
    assert alarms == [("loss_spike", 120)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs a loss, a metric or tokens"),
        ({"loss": "0.3"}, "one real number"),
        ({"loss": torch.ones(2, 2)}, "shape \\(2, 2\\)"),
        ({"metric": [1.0, 2.0]}, "each of the 3 workers"),
        ({"metric": 1.0, "chance": math.nan}, "guessing"),
        ({"metric": 1.0, "loss": 1.0, "chance": 0.1}, "two calls"),
        ({"metric": 1.0, "lower_is_better": "min"}, "True or False"),
    ],
)
def test_bad_readings_are_refused(keywords, message):
    with pytest.raises(ConfigError, match=message):
        Guard(3).observe(**keywords)
