"""The job's loader says whether ranks should be alike, and their tokens how long their gradients may be."""

from itertools import chain, islice, repeat

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import gradward
from gradward._core import SOURCE, TOKENS, Source
from gradward._data import KeyedSampler
from gradward._distributed import batches as batches_module
from gradward._distributed.batches import Batches, source_of
from tests.distributed.jobs.jobs import Job, batches_said, loss_of, network, protected
from tests.processes import run_processes
from tests.ranks import run_ranks
from tests.streams import stream

N, ODD, DATA = 4, 2, range(400)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Sorted(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, N, 0)),
    "keyed": lambda: DataLoader(DATA, 4, sampler=KeyedSampler(DATA, N, 0, key=bytes(range(32)))),
    "stream": lambda: DataLoader(Stream(), 4),
    "in order": lambda: DataLoader(DATA, 4),
    "not shuffled": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, N, 0, shuffle=False)),
    "sorted": lambda: DataLoader(DATA, 4, sampler=Sorted(DATA, N, 0)),
    "shuffled alone": lambda: DataLoader(DATA, 4, shuffle=True),
}
SOURCES = {"shuffled": Source.POOL, "keyed": Source.POOL, "stream": Source.OWN, "in order": Source.OWN}


def epochs(kind):
    return chain.from_iterable(repeat(LOADERS[kind]()))


def sources(batches, suspect=False):
    """What a rank says of its source at each step."""
    said, device = Batches(None, private=False), torch.device("cpu")
    return [Source(int(said.take(step, suspect, device)[SOURCE])) for step, _ in enumerate(batches)]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_that_is_found_counts_as_one_that_is_given(kind):
    wanted = SOURCES.get(kind, Source.UNKNOWN)
    assert set(sources(islice(epochs(kind), 120))) == {source_of(LOADERS[kind]())} == {wanted}


def test_a_validation_loader_whose_iterator_lives_on_does_not_count():
    def validating(batches, kind):
        validation = epochs(kind)
        for step, batch in enumerate(islice(batches, 120)):
            if step % 20 == 0:
                next(validation)
            yield batch

    assert set(sources(validating(epochs("shuffled"), "in order"))[1:]) == {Source.POOL}
    said = sources(validating(repeat(None), "shuffled"), suspect=True)
    assert Source.POOL not in said[3:]


def test_a_loader_is_found_after_steps_without_one():
    assert set(sources(chain([None] * 3, islice(epochs("shuffled"), 30)))[5:]) == {Source.POOL}


def test_a_move_to_a_stream_is_seen_once_somebody_is_suspect_although_the_old_iterator_lives():
    pool = epochs("shuffled")
    said = sources(chain(islice(pool, 20), islice(epochs("stream"), 30)), suspect=True)
    assert (said[19], set(said[30:])) == (Source.POOL, {Source.OWN})


def test_a_long_job_is_searched_only_a_few_times(monkeypatch):
    searches, stock = [], batches_module.gc.get_referrers
    monkeypatch.setattr(batches_module.gc, "get_referrers", lambda *of: searches.append(1) or stock(*of))
    assert set(sources(islice(epochs("shuffled"), 1000))) == {Source.POOL}
    assert len(searches) <= 7


def differing(rank, batches, start, steps, **keywords):
    """From step `start`, one rank's gradients have a part that no other's has, and that opposes none."""
    generator, events = torch.Generator().manual_seed(rank), []
    job = Job(torch.distributed.group.WORLD, cap=25, seed=0, on_event=events.append, **keywords)
    own = (2.6 if start else 1.5) * (-1.0) ** torch.arange(600)
    for step, _ in enumerate(islice(batches, steps)):
        row = torch.randn(600, generator=generator) + 0.5 + own * (rank == ODD and step >= start)
        update = job.step({rank: row})
    job.guard.close()
    warnings = [(each.step, each.workers, each.message) for each in events if each.kind == "differs"]
    return list(job.guard.named), float(update @ own / (own @ own)), warnings


def check_named(named, share, warnings):
    assert (named, warnings) == ([ODD], [])
    assert abs(share) < 0.08


def check_kept(named, share, warnings, start=0):
    ((step, workers, message),) = warnings
    assert (named, tuple(workers)) == ([], (ODD,))
    assert step < start + 50
    assert "iid=True" in message
    assert "iid=False" in message
    assert share == pytest.approx(1 / N, abs=0.08)


def test_a_rank_that_differs_in_a_shuffled_pool_is_named():
    def work(rank):
        validation = epochs("in order")
        next(validation)
        check_named(*differing(rank, epochs("shuffled"), 0, 40))
        check_named(*differing(rank, epochs("keyed"), 0, 40))
        check_named(*differing(rank, repeat(None), 0, 40, loader=LOADERS["shuffled"]()))

    run_processes(N, work)


def test_a_rank_that_changes_is_named_unless_it_reads_a_stream():
    def work(rank):
        check_named(*differing(rank, repeat(None), 30, 60))
        check_kept(*differing(rank, epochs("stream"), 30, 60), start=30)
        check_kept(*differing(rank, epochs("shuffled"), 30, 60, loader=LOADERS["stream"]()), start=30)

    run_processes(N, work)


def test_otherwise_a_rank_that_differs_stays_in_and_is_reported():
    def work(rank):
        check_kept(*differing(rank, epochs("shuffled alone"), 0, 35))
        validation = epochs("shuffled")
        next(validation)
        check_kept(*differing(rank, repeat(None), 0, 35))

    run_processes(N, work)


def test_tokens_explain_a_long_gradient():
    def left_out(group, observe):
        model, optimizer, guard = protected(network(), group, lr=1e-5, seed=0)
        for step in range(30):
            size = 1000 if (group.rank(), step) == (1, 25) else 32
            optimizer.zero_grad()
            if observe:
                guard.observe(tokens=torch.tensor(size // 2))
                guard.observe(tokens=size // 2)
            (size * loss_of(model, step, group.rank(), size)).backward()
            optimizer.step()
        for wrong in -1, "many":
            with pytest.raises(gradward.ConfigError, match="tokens"):
                guard.observe(tokens=wrong)
        return guard.summary()["left_out"]

    found = run_ranks(N, lambda group: (left_out(group, False), left_out(group, True)))
    assert found == [([{"worker": 1, "steps": 1}], [])] * N


class TakesBatches(nn.Linear):
    def forward(self, batch=None, **keywords):
        return super().forward(torch.ones(4)).sum()


def test_tokens_are_counted_in_the_models_inputs_unless_the_script_gives_them():
    def work(rank):
        labels = torch.tensor([[-100] * (3 - rank) + [5] * (1 + rank)])
        for wrap in DistributedDataParallel, fully_shard:
            model = wrap(TakesBatches(4, 4))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            said = batches_said(guard := gradward.protect(model, optimizer))
            with torch.no_grad():
                model(labels=labels)
            model(labels=labels, attention_mask=torch.ones(1, 4)).backward()
            model({"attention_mask": labels > 0}).backward()
            guard.observe(tokens=7)
            model(labels=labels).backward()
            model().backward()
            assert [each[:, TOKENS].tolist() for each in said] == [[1, 2, 3], [1, 2, 3], [7] * 3, [0] * 3]

    run_processes(3, work)


def test_ranks_that_shuffle_data_sets_of_different_lengths_share_no_pool():
    lean = torch.randn(600, generator=torch.Generator().manual_seed(0))

    def named(lengths):
        def rank(group):
            data = range(lengths[group.rank()])
            job = Job(group, loader=DataLoader(data, 4, sampler=DistributedSampler(data, N, 0)))
            job.run([rows + 0.8 * lean * (torch.arange(N) == ODD)[:, None] for rows in stream(N, 45)])
            return list(job.guard.named)

        return run_ranks(N, rank)[0]

    assert named([400] * N) == [ODD]
    assert named([400, 400, 500, 400]) == named([400, 410, 420, 430]) == []
