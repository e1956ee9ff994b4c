"""Ranks that break the protocol. Honest ranks apply the same right update, or none and name the liar."""

import pickle
import queue

import numpy as np
import pytest
import torch
from torch import nn

import gradward
from gradward._distributed.modes.verified.exchange import CheckedMetadataQueue
from gradward._evidence import write_report
from tests.distributed.jobs.jobs import Job, loss_of, network, protected, weights
from tests.distributed.verified.liars import (
    COIN,
    SKETCHES,
    STATISTICS,
    UPDATE,
    alter_messages,
    alter_numbers,
    alter_update,
    applied,
    caught,
    gradients,
    only,
    play,
    session_of,
)
from tests.processes import run_processes
from tests.ranks import run_ranks

N, LIAR = 4, 2
SQUARE = N * N
ROUNDS = 11  # In an honest step with one bucket.


def update(change):
    return lambda job: alter_update(job, change)


def numbers(subject, change):
    return lambda job: alter_numbers(job, subject, change)


def put(where, value):
    return lambda values: values.__setitem__(where, value)


def times(where, factor):
    return lambda values: values.__setitem__(where, values[where] * factor)


def one_bit(copies):
    copies[0, 3] = torch.nextafter(copies[0, 3], torch.tensor(9.0))


def withhold_the_coin(job):
    session_of(job).coin._share = bytes(32)


def object_to(owner):
    def scene(job):
        stock = session_of(job).compare_transcripts
        session_of(job).compare_transcripts = lambda doubted=(): stock([owner])

    return scene


def and_then(first, method, wrap):
    def scene(job):
        first(job)
        setattr(session_of(job), method, wrap(getattr(session_of(job), method)))

    return scene


def at(number, change):
    return lambda job: alter_messages(job, lambda count, copies: count == number and change(copies))


def garble(receivers):
    def change(copies):
        for receiver in receivers:
            copies[receiver].view(torch.uint8)[3:40:4] ^= 0x15

    return change


def cut(copies):
    copies[0] = copies[0][: len(copies[0]) // 2]


SHIFTED = update(lambda copies: copies.add_(1))
ALONE = {
    "large change": (update(lambda copies: copies.mul_(-100)), UPDATE),
    "tiny change": (update(lambda copies: copies[:, 5].add_(1e-4)), UPDATE),
    "NaN": (update(put((slice(None), 0), torch.nan)), UPDATE),
    "another share for each": (update(lambda copies: copies.add_(torch.arange(4.0)[:, None] - 2)), UPDATE),
    "an honest row is called not finite": (numbers(STATISTICS, put(0, np.nan)), STATISTICS),
    "an honest row is called far": (numbers(STATISTICS, times([1, 2, 3, 4, 8, 12], 50)), STATISTICS),
    "a negative distance": (numbers(STATISTICS, put([1, 4], -1e-300)), STATISTICS),
    "a distance is off by a thousandth": (numbers(STATISTICS, times([1, 4], 1.001)), STATISTICS),
    "false sketches of an honest shard": (numbers(SKETCHES, times(0, 3)), SKETCHES),
    "the coin is withheld": (withhold_the_coin, COIN),
    "a false accusation": (object_to(0), "having grounds to object"),
    "votes against the honest": (
        and_then(SHIFTED, "vote", lambda stock: lambda subject, _: stock(subject, [0, 1, 3])),
        UPDATE,
    ),
    "a false step": (numbers(STATISTICS, put(SQUARE, 7)), "the guard's state"),
}
FIRST_SCALE = SQUARE + 3
HARMLESS = {
    "nothing": lambda job: None,
    "false batches and nominations": numbers(STATISTICS, put(slice(FIRST_SCALE + N, FIRST_SCALE + 64), 1e9)),
    "all are called absent": numbers(STATISTICS, put(slice(FIRST_SCALE, FIRST_SCALE + N), -1)),
    "false extra sums": numbers(STATISTICS, put(slice(FIRST_SCALE, None), np.nan)),
}
ABSURD = {"an absurd summary": numbers(SKETCHES, lambda told: told[:, 2049:].fill(1e300))}
PAIRS = {
    "one bit for one peer": update(one_bit),
    "denies what rank 0 sent": and_then(
        object_to(0), "broadcast", lambda stock: lambda mine: stock(bytes(32) + mine[32:])
    ),
}
EVERY_ROUND = {
    (kind, number): at(number, change)
    for number in range(ROUNDS)
    for kind, change in {"garbled for one": garble([1]), "short for one": cut}.items()
}
# Once the lie is out, it tells the ranks different things in the dispute as well.
IN_DISPUTE = {
    ("dispute", number): lambda job, number=number: (at(number, garble([0, 3]))(job), object_to(1)(job))
    for number in (6, 7, 8)
}


@pytest.fixture(scope="module")
def scenes():
    every = {name: scene for name, (scene, _) in ALONE.items()} | HARMLESS | ABSURD
    every |= PAIRS | EVERY_ROUND | IN_DISPUTE
    return play(N, {name: only([LIAR], scene) for name, scene in every.items()})


@pytest.mark.parametrize("name", ALONE)
def test_the_liar_is_named(scenes, name):
    error = caught(scenes[name], [LIAR])
    assert error.workers == (LIAR,)
    assert f"Rank {LIAR} lied about {ALONE[name][1]}" in str(error)
    assert scenes[name][0].named[LIAR].kind == "lie"


@pytest.mark.parametrize("name", HARMLESS)
def test_a_lie_in_another_ranks_place_counts_for_nothing(scenes, name):
    torch.testing.assert_close(applied(scenes[name], [LIAR]), gradients(1, N)[0].mean(0))


def test_an_absurd_summary_costs_only_its_sender_its_part(scenes):
    update = applied(scenes["an absurd summary"], [LIAR])
    torch.testing.assert_close(update, gradients(1, N)[0, torch.arange(N) != LIAR].mean(0))


@pytest.mark.parametrize("name", PAIRS)
def test_one_word_against_another_names_the_pair(scenes, name):
    error = caught(scenes[name], [LIAR])
    assert (error.workers, error.pairs) == ((), ((0, LIAR),))
    assert pickle.loads(pickle.dumps(error)).pairs == error.pairs


@pytest.mark.parametrize("name", EVERY_ROUND, ids=str)
def test_any_one_message_may_be_damaged(scenes, name):
    # A signature that does not hold is no objection, so the last rounds of each check change nothing.
    if name[1] in (4, 5, 9, 10):
        torch.testing.assert_close(applied(scenes[name], [LIAR]), gradients(1, N)[0].mean(0))
    else:
        caught(scenes[name], [LIAR])


@pytest.mark.parametrize("name", IN_DISPUTE, ids=str)
def test_the_liar_cannot_split_the_ranks_in_a_dispute(scenes, name):
    caught(scenes[name], [LIAR])


def test_two_liars_among_five_cannot_make_a_bad_row_win_krum():
    n, liars, rows = 5, [3, 4], gradients(1, 5)[0]
    rows[4] = -10 * rows[0]

    def near(told):  # Row 4 is near all, and the honest rows are far apart.
        square = told[: n * n].reshape(n, n)
        square[:4, :4] += 1e6 * (1 - np.eye(4))

    def shift_and_cover(job):  # Rank 3 alters its shard, and both vote against the honest.
        if job.rank == 3:
            SHIFTED(job)
        stock = session_of(job).vote
        session_of(job).vote = lambda subject, _: stock(subject, [0, 1, 2])

    scenes = {
        "honest": lambda job: None,
        "one": only([4], numbers(STATISTICS, near)),
        "both": only(liars, numbers(STATISTICS, near)),
        "cover": only(liars, shift_and_cover),
        "accuse": only(liars, object_to(0)),
    }
    results = play(n, scenes, rows, rule="krum", f=1)
    assert torch.equal(applied(results["honest"], []), gradward.aggregate(rows, "krum", f=1))
    assert caught(results["one"], [4]).workers == (4,)
    assert caught(results["both"], liars).workers == (3,)
    assert caught(results["cover"], liars).workers == (3,)
    assert caught(results["accuse"], liars).workers == (3, 4)


def test_a_liar_that_reorders_a_relayed_chain_is_named_and_its_victim_is_not():
    """Rank 0 objects to rank 1 alone, and sends all the chain that rank 1 passes on, with rank 1 in front."""
    relays, objection = queue.Queue(), b"\xff" * 32

    def scene(job):
        agreement = session_of(job)._agreement
        post = agreement._all_gather

        def send(messages):
            out = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
            job.guard.mode.exchange.all_to_all(torch.empty_like(out), out, [], []).wait()

        def find_dissenters(view):
            agreement._instance += 1
            values = [objection if rank == 1 else view for rank in range(N)]
            send([each + agreement._signer.sign(agreement._instance, each) for each in values])
            chain = relays.get(timeout=30)
            send([objection + chain[65:] + chain[:65]] * N)
            return {1}

        def overheard(mine):  # As if rank 0 received before it sent.
            if mine.startswith(objection):
                relays.put(mine[32:])
            return post(mine)

        if job.rank == 0:
            agreement.find_dissenters = find_dissenters
        elif job.rank == 1:
            agreement._all_gather = overheard

    assert caught(play(N, {"swap": scene})["swap"], [0]).workers == (0,)


def test_a_liar_that_fits_its_own_sketch_to_a_false_update_is_caught():
    """It claims to have sent the row that explains the update, which is not the row that it measured."""

    def scene(job):
        SHIFTED(job)
        stock = job.guard.mode.deliver

        def deliver(buckets, outcome):
            job.guard.mode._verifier._gradient[LIAR][0].add_(N)
            return stock(buckets, outcome)

        job.guard.mode.deliver = deliver

    assert caught(play(N, {"fit": only([LIAR], scene)})["fit"], [LIAR]).workers == (LIAR,)


def test_a_small_lie_that_lasts_is_found_though_the_update_does_not_show_it():
    def rank(group):
        job = Job(group, sizes=(9000,), verify=True)
        if job.rank == 1:
            alter_numbers(job, STATISTICS, times(0, 1.08))  # The length of row 0, which bears on its angles.
        with pytest.raises(gradward.WorkerNamedError) as refusal:
            job.run(gradients(40, 3, 9000))
        return refusal.value.workers

    assert run_ranks(3, rank) == [(1,)] * 3


def test_buffers_and_repairs_cannot_be_falsified():
    def rank(group):
        model, optimizer, guard = protected(network(0, nn.BatchNorm1d(16)), group, verify=True)
        me, exchange, norm = group.rank(), guard.mode.exchange, model.module[1]
        if me == 0:
            norm.running_mean.fill_(1e6)
        loss_of(model, 0, me).backward()
        optimizer.step()
        sane = float(norm.running_mean.abs().max())

        # Rank 2 needs a repair. Rank 0 holds the right weights, and sends others.
        if me == 2:
            model.module[0].bias.data.add_(1)
        before, stock = weights(model), exchange.all_to_all
        if me == 0:
            exchange.all_to_all = lambda into, out, *sizes: stock(into, out + (0 in sizes[0]), *sizes)
        with pytest.raises(gradward.WorkerNamedError, match="a repair") as refusal:
            guard.vouch()
        untouched = torch.equal(before, weights(model))
        exchange.all_to_all = stock
        guard.vouch()
        return sane, refusal.value.workers, untouched, weights(model)

    results = run_ranks(3, rank)
    assert all(sane < 10 and liars == (0,) and untouched for sane, liars, untouched, _ in results)
    assert torch.equal(results[2][3], results[1][3])


def test_another_order_of_buckets_stops_the_job_and_names_nobody():
    def rank(group):
        job = Job(group, verify=True)
        if job.rank == 1:
            stock = job.guard.mode._agree_on
            job.guard.mode._agree_on = lambda plan, regrouped: stock(plan[::-1], regrouped)
        with pytest.raises(gradward.QuorumError, match="Rank 1 reports another order"):
            job.step(gradients(1, 3)[0])
        return job.guard.named

    assert run_ranks(3, rank) == [{}] * 3


def test_only_notes_of_files_come_through_the_metadata_queue():
    good = b'["checkpoint", 3, {"path": "a", "sha256": null, "bytes": null}]'
    bad = [b"\xff{", b"[" * 10**4, good.replace(b"checkpoint", b"named"), good.replace(b'"a"', b"1"), b"7"]
    letters = list(CheckedMetadataQueue().parse(b"\n".join([*bad, good])))
    assert letters == [("checkpoint", 3, {"path": "a", "sha256": None, "bytes": None})]


def test_real_processes_record_the_mode_and_the_lie(tmp_path):
    def rank(me):
        job = Job(torch.distributed.group.WORLD, verify=True, run_dir=tmp_path)
        job.run(gradients(3, 3))
        before = job.weights()
        if me == 1:
            SHIFTED(job)
        with pytest.raises(gradward.WorkerNamedError, match="Rank 1 lied"):
            job.step(gradients(1, 3)[0])
        with pytest.raises(gradward.WorkerNamedError):
            job.optimizer.step()
        job.guard.close()
        return torch.equal(before, job.weights()), list(job.guard.named)

    assert run_processes(3, rank) == [(True, [1])] * 3
    assert write_report(tmp_path, None, (), (), False).verification.ok
    page = (tmp_path / "report.html").read_text()
    assert "mode verified" in page
    assert "lied about its share of the update" in page
    assert "A false distance within the error" in page
