"""Verdicts on gradients, which may be wrong, beside the checks on messages."""

import pytest
import torch
from torch.nn.functional import normalize

from tests.distributed.jobs.jobs import Job, same_on_all
from tests.distributed.verified.liars import alter_update, attempt, gradients
from tests.ranks import run_ranks


def name_wrongly(job, ranks):
    engine = job.guard.mode.engine
    for rank in ranks:
        engine.policy(engine.steps).name(rank, engine.steps, "angle", "wrongly", ())


@pytest.mark.parametrize(("rule", "f"), [("auto", 2), ("multi_krum", 1)])
def test_attackers_do_not_own_the_update_once_honest_ranks_are_named(rule, f):
    steps = gradients(6, 5)
    honest = steps[:, :3].mean(1)

    def rank(group):
        job = Job(group, verify=True, rule=rule, f=f)
        job.run(steps[:3])
        name_wrongly(job, [0, 1])
        return job.run(steps[3:] * (-100 if job.rank >= 5 - f else 1))

    updates = same_on_all(run_ranks(5, rank))
    assert updates.norm(dim=1).max() < 2 * honest.norm(dim=1).max()
    assert torch.cosine_similarity(updates, honest[3:]).min() > 0.3


def test_gradients_aimed_against_one_honest_rank_do_not_get_it_named():
    steps = gradients(34, 7) - 1 + 0.2  # As late in a run, when the noise outweighs the signal.
    for rows in steps:
        unit = normalize(rows)
        aim = normalize(unit[1:5].sum(0), dim=0) - unit[0] + 0.3 * unit[5:]
        rows[5:] = rows[:5].norm(dim=1).median() * normalize(aim)

    def rank(group):
        job = Job(group, cap=25, verify=True)
        job.run(steps)
        return set(job.guard.named)

    assert all(named <= {5, 6} for named in run_ranks(7, rank, 240))


def test_a_lie_is_proof_though_wrong_verdicts_have_come_first():
    steps = gradients(3, 3)

    def rank(group):
        job = Job(group, cap=25, verify=True)
        job.run(steps[:2])
        name_wrongly(job, [0])
        if job.rank == 2:
            alter_update(job, lambda copies: copies.add_(1))
        return attempt(job, steps[2]).named[2].kind, job.guard.mode.engine.roster.proven

    assert run_ranks(3, rank) == [("lie", {2})] * 3


def test_a_passing_nan_and_padding_name_nobody():
    steps = gradients(24, 4)
    steps[1, 3, 0] = steps[3, 1, 7] = torch.nan
    steps[4:, 2] = 0

    def rank(group):
        events = []
        job = Job(group, cap=25, verify=True, on_event=events.append)
        updates = job.run(steps)
        job.guard.close()
        assert not job.guard.named
        assert [(e.step, e.workers) for e in events if e.kind == "not_finite"] == [(1, (3,)), (3, (1,))]
        return updates

    updates = same_on_all(run_ranks(4, rank, 120))
    torch.testing.assert_close(updates[1], steps[1, :3].mean(0))
    torch.testing.assert_close(updates[4:], steps[4:].mean(1))
