"""Each rank reports the sketch of its own gradient, which must fit the distances that were checked."""

import numpy as np
import torch

from gradward._core import CELLS
from tests.distributed.jobs.jobs import Job, same_on_all
from tests.distributed.verified.liars import STATISTICS, alter_numbers, attempt, gradients
from tests.ranks import run_ranks

N, LIAR = 4, 2


def test_a_rank_that_reports_the_sketch_of_another_gradient_is_left_out():
    steps = gradients(3, N)
    steps[2, LIAR] *= -1

    def rank(group):
        job = Job(group, cap=25, verify=True, seed=1)
        summariser = job.guard.mode.engine.summariser
        job.run(steps[:2])
        stock = summariser.part

        def before_the_flip(*arguments):
            part = stock(*arguments)
            summariser.line[:CELLS] *= -1
            return part

        if group.rank() == LIAR:
            summariser.part = before_the_flip
        update = job.step(steps[2])
        assert job.guard.summary()["left_out"] == [{"worker": LIAR, "steps": 1}]
        return update

    torch.testing.assert_close(same_on_all(run_ranks(N, rank)), steps[2, [0, 1, 3]].mean(0))


def test_an_owner_cannot_refute_a_short_gradient_with_slightly_false_distances():
    steps = gradients(3, N)
    steps[:, 0] /= 100

    def stretch(numbers):
        numbers[: N * N] *= np.where(np.eye(N), 1, 1.06).flatten()

    def rank(group):
        job = Job(group, cap=25, verify=True, seed=1)
        job.run(steps[:2])
        if group.rank() == LIAR:
            alter_numbers(job, STATISTICS, stretch)
        attempt(job, steps[2])
        return job.guard.summary()["left_out"]

    assert run_ranks(N, rank) == [[]] * N


def test_a_claim_of_countless_tokens_excuses_no_huge_gradient():
    rows = gradients(1, N)[0]
    rows[LIAR] *= 1e4

    def rank(group):
        job = Job(group, cap=25, verify=True, seed=1)
        job.guard.observe(tokens=1e6 if group.rank() == LIAR else 100)
        return job.step(rows)

    torch.testing.assert_close(same_on_all(run_ranks(N, rank)), rows[[0, 1, 3]].mean(0))
