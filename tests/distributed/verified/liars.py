"""Jobs in which some ranks alter what they send. Every message of gradward's passes through one method."""

from dataclasses import dataclass

import torch

import gradward
from tests.distributed.jobs.jobs import Job
from tests.ranks import run_ranks

WIDTH = 600
STATISTICS, UPDATE = "its share of the statistics", "its share of the update"
SKETCHES, COIN = "the sketches of its gradient", "the shared coin"


def gradients(steps, n, width=WIDTH, seed=0):
    return torch.randn(steps, n, width, generator=torch.Generator().manual_seed(seed)) + 1


def session_of(job):
    return job.guard.mode.session


def alter_update(job, change):
    """`change(copies)` gets the share for each receiver, as the rows of one matrix, in the first bucket."""
    exchange, stock = job.guard.mode.exchange, job.guard.mode.exchange.all_to_all

    def send(into, out, into_sizes, out_sizes):
        if any(into is arrived for _, arrived in job.guard.mode._spares[:1]):
            change(out.view(exchange.size, -1))
        return stock(into, out, into_sizes, out_sizes)

    exchange.all_to_all = send


def alter_numbers(job, subject, change):
    """Tell every rank the same false numbers."""
    session, stock = session_of(job), session_of(job).gather_numbers

    def gather(about, mine):
        mine = mine.copy()
        if about == subject:
            change(mine)
        return stock(about, mine)

    session.gather_numbers = gather


def alter_messages(job, change):
    """`change(number, copies)` sees every message from now on. It may replace a copy by a shorter one."""
    exchange, stock, count = job.guard.mode.exchange, job.guard.mode.exchange.all_to_all, [0]

    def send(into, out, into_sizes, out_sizes):
        copies = [each.clone() for each in out.split(out_sizes)]
        change(count[0], copies)
        count[0] += 1
        return stock(into, torch.cat(copies), into_sizes, list(map(len, copies)))

    exchange.all_to_all = send


@dataclass
class Result:
    error: Exception | None
    update: torch.Tensor | None
    moved: bool
    named: dict


def attempt(job, rows):
    before, update, error = job.weights(), None, None
    try:
        update = job.step(rows)
    except gradward.GradwardError as refusal:
        error = refusal
    return Result(error, update, not torch.equal(before, job.weights()), dict(job.guard.named))


def forget(job):
    """Back to an honest rank, in a job where nobody is named."""
    session = session_of(job)
    for owner, name in [(job.guard.mode.exchange, "all_to_all"), *((session, each) for each in _PATCHED)]:
        vars(owner).pop(name, None)
    for worker in job.guard.named:
        job.guard.pardon(worker)
    if session.coin.commitments is None:  # After a lie. So that every scene has the same rounds.
        session.coin.commitments = session.gather_bytes_unchecked(session.coin.commit())


_PATCHED = ("gather_numbers", "gather", "compare_transcripts", "vote", "broadcast")


def play(n, scenes, rows=None, **keywords):
    """One job goes through all `scenes`, a step each. A scene is a function that corrupts some ranks' jobs.

    Returns each scene's results, by rank.
    """
    rows = gradients(1, n)[0] if rows is None else rows

    def rank(group):
        job, results = Job(group, cap=25, verify=True, seed=1, **keywords), {}
        job.run(gradients(2, n, seed=9))  # DDP regroups its buckets.
        for number, (name, scene) in enumerate(scenes.items()):
            scene(job)
            # Or the tail that a short message leaves from the step before would be the right one.
            results[name] = result = attempt(job, rows * 2.0 ** (number % 2))
            result.update = None if result.update is None else result.update / 2.0 ** (number % 2)
            forget(job)
        return results

    all_gather = run_ranks(n, rank)
    return {name: [results[name] for results in all_gather] for name in scenes}


def only(ranks, scene):
    return lambda job: scene(job) if job.rank in ranks else None


def caught(results, liars):
    """The one error of all honest ranks. It must point at a liar, and at no honest rank alone."""
    honest = [result for rank, result in enumerate(results) if rank not in liars]
    error = honest[0].error
    assert isinstance(error, gradward.WorkerNamedError)
    assert all(str(each.error) == str(error) and not each.moved for each in honest)
    assert error.workers or error.pairs
    assert set(error.workers) <= set(liars)
    assert all(set(pair) & set(liars) for pair in error.pairs)
    assert all(set(each.named) == set(error.workers) for each in honest)
    return error


def applied(results, liars):
    """The one update of all honest ranks."""
    honest = [result for rank, result in enumerate(results) if rank not in liars]
    assert all(each.error is None and not each.named for each in honest)
    assert all(torch.equal(each.update, honest[0].update) for each in honest)
    return honest[0].update
