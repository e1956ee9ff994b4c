"""Gossip in a job, with ranks as threads."""

import threading

import pytest
import torch

from gradward import ArtefactError, ConfigError
from gradward._distributed.modes.base import UNREAD_OPTIMIZER
from gradward._evidence import write_report
from tests.distributed.jobs.jobs import batch, heard, network, protected
from tests.distributed.topology.jobs import job_with
from tests.distributed.topology.rows import honest
from tests.ranks import run_ranks

RING = "gossip(neighbours=2)"


def test_each_rank_mixes_with_its_neighbours_only():
    rows = honest(1, 5)

    def work(group):
        job = job_with(group, RING, rule="median")
        collectives = group._get_sequence_number_for_group()
        job.run(rows)
        first = job.weights()
        job.run(honest(2, 5))  # Stock DDP would now hand out the order of its buckets.
        assert group._get_sequence_number_for_group() == collectives
        job.guard.close()
        with pytest.raises(ConfigError, match="train alone"):
            job.run(rows)
        return first

    for rank, weights in enumerate(run_ranks(5, work)):
        torch.testing.assert_close(weights, -0.1 * rows[0, [rank - 1, rank, (rank + 1) % 5]].median(0).values)


def test_neighbours_name_the_bad_and_keep_their_own_records(tmp_path):
    steps = honest(17, 6)
    steps[:, 0] *= -30
    steps[3:6, 3, 0] = torch.nan
    states = {}

    def work(group):
        job = job_with(group, RING, run_dir=tmp_path)
        job.run(steps[:8])
        states[job.rank] = job.guard.state_dict()
        job.guard.load_state_dict(states[job.rank])
        job.run(steps[8:])
        with pytest.raises(ArtefactError, match="evidence of its own"):
            job.guard.load_state_dict(states[job.rank - 1 if job.rank else 1])
        job.guard.close()
        return job.guard.summary(), job.weights()

    summaries, weights = zip(*run_ranks(6, work), strict=True)
    assert [summary["named"] for summary in summaries[1:]] == [[0], [3], [3], [3], [0]]
    assert all(summary["protected_steps"] == 17 for summary in summaries)
    assert UNREAD_OPTIMIZER in summaries[1]["not_covered"]
    assert torch.stack(weights).abs().max() < 30
    assert write_report(tmp_path / "rank-1").path.exists()


@pytest.mark.parametrize("closure", [False, True])
def test_a_passing_nan_and_padding_cost_no_rank_its_place(closure):
    steps = honest(24, 4)
    steps[1, 3, 0] = steps[3, 1, 7] = torch.nan
    steps[4:, 2] = 0

    def work(group):
        events = []
        job = job_with(group, "gossip", on_event=events.append)
        for rows in steps:
            job.optimizer.zero_grad()
            backward = lambda row=rows[job.rank]: job.model(row).backward()  # noqa: E731
            job.optimizer.step(backward if closure else backward())
        job.guard.close()
        assert all(state["momentum_buffer"].isfinite().all() for state in job.optimizer.state.values())
        return job.guard.named, [(each.step, each.workers) for each in events if each.kind == "not_finite"]

    assert run_ranks(4, work) == [({}, [(1, (3,)), (3, (1,))])] * 4


def test_a_bad_sample_leaves_nothing_in_a_ranks_batch_statistics():
    def work(group):
        model, optimizer, guard = protected(network(0, torch.nn.BatchNorm1d(16)), group, topology="gossip")
        for step in range(3):
            optimizer.zero_grad()
            x = batch(step, group.rank())[0]
            model(x * torch.nan if (step, group.rank()) == (1, 0) else x).square().mean().backward()
            optimizer.step()
        guard.close()
        return all(each.isfinite().all() for each in model.state_dict().values())

    assert run_ranks(3, work) == [True] * 3


@pytest.mark.parametrize("rule", ["auto", "median"])
def test_attackers_do_not_own_a_rank_that_has_named_its_honest_neighbours(rule):
    steps = honest(10, 5)

    def work(group):
        job = job_with(group, "gossip", rule=rule)
        job.run(steps[:4])
        engine = job.guard.mode.engine
        for rank in {0, 1, 2} - {job.rank} if job.rank < 3 else ():
            engine.policy(4).name(engine.settings.workers.index(rank), 4, "angle", "wrongly", ())
        job.run(steps[4:] * (-1e4 if job.rank >= 3 else 1))
        job.guard.close()
        return job.weights()

    assert torch.stack(run_ranks(5, work)[:3]).abs().max() < 30


@pytest.mark.parametrize("fate", ["late", "lost", "departed"])
def test_a_neighbour_that_stops_holds_nobody_up(fate, caplog):
    caplog.set_level("INFO", "gradward")
    steps, finished = honest(4, 4), threading.Barrier(4)

    def work(group):
        job = job_with(group, "gossip(deadline=0.5)" if fate == "late" else "gossip")
        job.run(steps[:1])
        if job.rank:
            job.run(steps[1:])
        elif fate == "departed":
            job.guard.close()
        elif fate == "lost":  # Its connections close without a farewell, as a dead process's do.
            for connection in job.guard.mode._connections:
                connection.join(until=0)
        summary = job.guard.summary()
        finished.wait(60)
        job.guard.close()
        return summary

    with heard() as kinds:
        summaries = run_ranks(4, work)[1:]
    assert fate in kinds
    assert all(0 in each["missing"] and not each["named"] and each["steps"] == 4 for each in summaries)
