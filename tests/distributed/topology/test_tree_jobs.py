"""Trees in a DDP job, with ranks as threads."""

import io
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms.join import Join

from gradward import ArtefactError, ConfigError, WorkerNamedError
from gradward._distributed.modes.base import UNREAD_OPTIMIZER
from gradward._evidence import write_report
from tests.distributed.jobs.jobs import same_on_all
from tests.distributed.topology.jobs import job_with
from tests.distributed.topology.rows import climb, honest
from tests.processes import run_processes
from tests.ranks import run_ranks

# Of unequal depth and size, with ranks out of order.
ODD = "tree(groups=[[[0, 2, 4], 5], 3, 1])"
GOLDEN = Path(__file__).with_name("tree-state-v1.pt")


@pytest.mark.parametrize(
    ("rule", "sizes", "more"),
    [
        ("geometric_median", (301, 7, 250, 42), {}),
        ("centered_clipping", (301, 7, 250, 42), {"momentum": 0.5}),
        ("median", (3, 1), {}),
    ],
)
def test_a_job_equals_one_process(rule, sizes, more):
    steps = honest(3, 6, sum(sizes))
    steps[1, 2, -1] = torch.nan
    updates = same_on_all(
        run_ranks(6, lambda group: job_with(group, ODD, sizes, rule=rule, **more).run(steps))
    )
    torch.testing.assert_close(updates, climb(steps, ODD, rule=rule, **more)[0], atol=1e-4, rtol=1e-4)


def test_a_rank_and_a_group_are_named_everywhere_across_a_restart(tmp_path):
    spec, steps = "tree(groups=[[0, 1, 2], [3, 4], 5])", honest(17, 6)
    steps[:, [2, 4]] *= -60
    states = {}

    def work(group):
        job = job_with(group, spec)
        job.run(steps[:8])
        torch.save(job.guard.state_dict(), file := io.BytesIO())
        job = job_with(group, spec, run_dir=tmp_path)
        job.guard.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        updates, summary, states[job.rank] = job.run(steps[8:]), job.guard.summary(), job.guard.state_dict()
        named = {worker: verdict.step for worker, verdict in job.guard.named.items()}
        job.guard.pardon("ranks 3, 4")
        last = job.step(steps[0] * torch.tensor([1, 1, 1, 1, -1 / 60, 1])[:, None])
        job.guard.close()
        return updates, named, summary, last

    updates, named, summaries, last = zip(*run_ranks(6, work), strict=True)
    torch.testing.assert_close(same_on_all(updates)[-1], steps[-1, [0, 1, 5]].mean(0))
    torch.testing.assert_close(same_on_all(last), honest(17, 6)[0, [0, 1, 3, 4, 5]].mean(0))
    assert all(each == {2: 14, "ranks 3, 4": 14} for each in named)
    wanted = {"tolerance": 1, "tolerance_left": 0, "trusted": [], "protected_steps": 9}
    assert {key: summaries[3][key] for key in wanted} == wanted
    assert "withstands 1 bad worker in the worst placement" in str(summaries[3])
    assert UNREAD_OPTIMIZER in summaries[3]["not_covered"]
    assert "ranks 3, 4" in write_report(tmp_path).path.read_text()


def test_rank_zeros_saved_state_serves_every_rank():
    state = torch.load(GOLDEN, weights_only=True)

    def work(group):
        job = job_with(group, "tree(groups=[[0, 1], 2, 3])", action="stop")
        seats = job.guard.state_dict()["seats"]
        with pytest.raises(ArtefactError, match="version 2"):
            job.guard.load_state_dict(state | {"tree": state["tree"] | {"version": 2}})
        assert not job.guard.named
        job.guard.load_state_dict(state | {"seats": seats})
        with pytest.raises(WorkerNamedError, match="ranks 0, 1"):
            job.step(honest(1, 4)[0])
        job.guard.pardon("ranks 0, 1")
        return job.step(honest(1, 4)[0])

    torch.testing.assert_close(same_on_all(run_ranks(4, work)), honest(1, 4)[0].mean(0))


def test_an_overflow_skips_the_step_and_blames_nobody():
    def work(group):
        job, scaler = job_with(group, "tree(groups=[[0, 1], 2, 3])"), torch.amp.GradScaler("cpu", 2.0**127)
        for rows in honest(5, 4).clamp(-3, 3):
            job.optimizer.zero_grad()
            scaler.scale(job.model(rows[job.rank])).backward()
            scaler.step(job.optimizer)
            scaler.update()
        assert not job.guard.named
        assert (scaler.get_scale(), job.guard.summary()["protected_steps"]) == (2.0**126, 4)
        return job.weights()

    assert same_on_all(run_ranks(4, work)).isfinite().all()


def uneven(*_):
    job = job_with(torch.distributed.group.WORLD, "tree(groups=[[0, 1], 2, 3])")
    with Join([job.model], divide_by_initial_world_size=False):
        updates = job.run(honest(3, 4)[: 1 if job.rank == 1 else 3])
    assert not job.guard.named
    return updates[-1], job.weights()


def test_a_rank_that_runs_out_of_data_is_not_blamed():
    updates, weights = zip(*run_processes(4, uneven), strict=True)
    same_on_all(weights)
    torch.testing.assert_close(updates[0], honest(3, 4)[-1, [0, 2, 3]].mean(0))


def test_a_parameter_that_one_rank_trains_is_no_ground_for_naming():
    steps = honest(17, 4)
    steps[:, :, :301] *= torch.tensor([0, 0, 0, 5])[:, None]

    def work(group):
        job = job_with(group, "tree(groups=[[0, 1], 2, 3])")
        return job.run(steps)[-1, :301], job.guard.named

    for update, named in run_ranks(4, work):
        assert update.any()
        assert not named


def test_what_cannot_work_is_refused_on_every_rank():
    def work(group):
        for spec, keywords, message in (
            ("tree", {"verify": True}, "verify checks"),
            ("tree", {"rollback": True}, "rollback needs"),
            ("gossip", {"action": "stop"}, "step that all ranks share"),
            ("gossip", {"rule": "median", "momentum": 0.9}, "mixes weights"),
            ("gossip" if group.rank() else "tree", {}, "alike"),
            ("tree" if group.rank() else "trees", {}, "Did you mean 'tree'"),
        ):
            with pytest.raises(ConfigError, match=message):
                job_with(group, spec, **keywords)

    run_ranks(3, work)
