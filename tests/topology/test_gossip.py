"""Gossip in a job, with ranks as threads."""

import threading

import pytest
import torch

from gradward import ArtefactError, ConfigError
from gradward._report import write_report
from tests.collective.jobs import heard
from tests.ranks import run_ranks
from tests.topology.jobs import job_with
from tests.topology.rows import honest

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
    steps[3, 3, 0] = torch.nan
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
    assert torch.stack(weights).abs().max() < 30
    assert write_report(tmp_path / "rank-1").path.exists()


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
            for edge in job.guard._edges:
                edge.join(until=0)
        summary = job.guard.summary()
        finished.wait(60)
        job.guard.close()
        return summary

    with heard() as kinds:
        summaries = run_ranks(4, work)[1:]
    assert fate in kinds
    assert all(0 in each["missing"] and not each["named"] and each["steps"] == 4 for each in summaries)
