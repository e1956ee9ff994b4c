import hashlib
from collections import Counter

import pytest
import torch
from torch import nn

import gradward
from gradward._distributed.modes.replay.comparison import audit_rounds
from gradward._evidence import write_report
from tests.core.replay.jobs import noisy, normed, rebuild, run, take_turns
from tests.distributed.jobs.jobs import batch, loss_of, network, protected, train
from tests.processes import run_processes
from tests.ranks import run_ranks

ALWAYS = {"replay": rebuild, "replay_share": 1}
NEVER = {"replay": rebuild, "replay_share": 1e-12}  # On the same path, which rounds unlike DDP's all-reduce.


def test_audits_move_neither_weights_nor_buffers():
    plain, _, _ = run_ranks(3, lambda group: run(group, **NEVER))[0]
    state, guard, _ = run_ranks(3, lambda group: run(group, **ALWAYS))[0]
    assert torch.equal(state, plain)
    assert (guard.named, guard.summary()["replay"]["audited"]) == ({}, 12)
    assert "Replay audits: 100% of gradients, to within 0.1%" in str(guard.summary())


def test_a_faint_change_is_named_and_left_out_under_dropout(monkeypatch, tmp_path):
    take_turns(monkeypatch)

    def job(by, **more):
        def factor(rank, step):
            return by if rank == 3 and step >= 2 else 1

        return run_ranks(4, lambda group: run(group, make=noisy, factor=factor, **ALWAYS, **more))

    results, loud = job(1.01, run_dir=tmp_path), job(-1e6)
    for state, guard, _ in results:
        assert [(v.worker, v.kind, v.since, v.step) for v in guard.named.values()] == [(3, "replay", 2, 2)]
        assert torch.equal(state, loud[0][0])
    assert "3 other ranks computed" in write_report(tmp_path).path.read_text()


def test_lying_auditors_frame_nobody_and_do_not_save_themselves():
    def job(group, cheats):
        liar = group.rank() >= 3

        def replay(model, worker, step):
            return rebuild(model, worker, step) * (1.5 if liar and worker < 3 else 1)

        return run(
            group, 3, replay=replay, replay_share=1, factor=lambda rank, _: 1.02 if rank in cheats else 1
        )

    _, guard, kinds = run_ranks(5, lambda group: job(group, ()))[0]
    assert not guard.named
    assert "auditor_wrong" in kinds
    assert set(run_ranks(5, lambda group: job(group, (3, 4)))[0][1].named) == {3, 4}


def test_lying_auditors_are_no_majority_once_honest_ranks_are_named():
    def job(group):
        me, late = group.rank(), False

        def replay(model, worker, step):
            return rebuild(model, worker, step) * (1.5 if late and me >= 3 else 1)

        model, optimizer, guard = protected(network(), group, replay=replay, replay_share=1)
        train(model, optimizer, me, range(2))
        for rank in 0, 1:
            guard.mode.engine.policy(2).name(rank, 2, "angle", "wrongly", ())
        late = True
        # The draw may have one liar audit the other, which then passes for one step.
        train(model, optimizer, me, range(2, 4), 1.5 if me >= 3 else 1)
        return guard.mode.engine.roster.proven

    assert run_ranks(5, job) == [{3, 4}] * 5


def test_a_passing_nan_and_padding_name_nobody():
    def factor(rank, step):
        return float("nan") if (rank, step) in ((3, 1), (1, 3)) else not (rank == 2 and step > 1)

    plain = run_ranks(4, lambda group: run(group, 5, network, factor, **NEVER))[0][0]
    state, guard, kinds = run_ranks(4, lambda group: run(group, 5, network, factor, **ALWAYS))[0]
    assert torch.equal(state, plain)
    assert (guard.named, kinds.count("not_finite"), guard.summary()["replay"]["audited"]) == ({}, 2, 15)


@pytest.mark.parametrize(
    ("replay", "words"),
    [
        (lambda model, worker, step: loss_of(model, step + 1, worker), "the same batch"),
        (lambda model, worker, step: 1 / 0, "ZeroDivisionError"),
        (lambda model, worker, step: batch(step, worker), "It must return the loss"),
    ],
)
def test_a_wrong_function_is_an_error_at_the_start(replay, words):
    def job(group):
        model, _, guard = protected(network(), group, replay=replay)
        with pytest.raises(gradward.ConfigError, match=words):
            loss_of(model, 0, group.rank()).backward()
        return guard.named

    assert run_ranks(3, job) == [{}] * 3


def test_a_function_that_goes_wrong_later_is_an_alarm():
    def replay(model, worker, step):
        return loss_of(model, min(step, 2), worker)

    _, guard, kinds = run_ranks(3, lambda group: run(group, replay=replay, replay_share=1))[0]
    assert "replay_failed" in kinds
    assert not guard.named
    assert "DID NOT MATCH" in str(guard.summary())


def test_accumulation_loss_scale_autocast_and_channels_last():
    def losses(model, worker, step):
        for part in range(2):
            x, y = batch(2 * step + part, worker)
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x.view(-1, 3, 2, 2)), y) / 2
            yield loss

    def job(group):
        module = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 2)), nn.Flatten())
        model, optimizer, guard = protected(
            module.to(memory_format=torch.channels_last), group, replay=losses
        )
        scaler, fired = torch.amp.GradScaler("cpu"), []
        module[0].bias.register_hook(lambda _: fired.append(1))
        scaler.scale(torch.zeros(()))
        for step in range(2):
            optimizer.zero_grad()
            parts = losses(model, group.rank(), step)
            with model.no_sync():
                scaler.scale(next(parts)).backward()
            scaler.scale(next(parts)).backward()
            scaler.step(optimizer)
            scaler.update()
        return guard.named, guard.summary()["replay"]["audited"], len(fired)

    assert run_ranks(3, job) == [({}, 6, 4)] * 3


def test_a_rank_that_swaps_its_share_of_the_coin_is_named():
    def job(group):
        model, _, guard = protected(network(), group, replay=rebuild)
        if group.rank() == 1:
            guard.mode._coin._share = bytes(32)
        loss_of(model, 0, group.rank()).backward()
        return {worker: verdict.kind for worker, verdict in guard.named.items()}

    assert run_ranks(4, job) == [{1: "lie"}] * 4


def test_only_a_share_of_the_steps_is_audited():
    _, guard, _ = run_ranks(3, lambda group: run(group, 4, replay=rebuild, replay_share=1e-9))[0]
    assert guard.summary()["replay"]["audited"] == 6


def test_every_other_rank_is_as_likely_an_auditor():
    seen = Counter()
    for turn in range(900):
        pairs = [
            p
            for each in audit_rounds(hashlib.sha256(b"%d" % turn).digest(), range(5), range(4))
            for p in each.items()
        ]
        assert sorted(target for _, target in pairs) == list(range(5))
        seen.update(auditor for auditor, target in pairs if target == 0)
    assert set(seen) == {1, 2, 3}
    assert min(seen.values()) > 250


@pytest.mark.parametrize(
    ("n", "keywords", "words"),
    [
        (3, {"replay_share": 0.1}, "Give replay too"),
        (3, {"replay": lambda step: 0}, r"function of \(model, worker, step\)"),
        (3, {"replay": rebuild, "replay_share": 10}, "at most 1"),
        (3, {"replay": rebuild, "verify": True}, "verify=True cannot go with replay"),
        (3, {"replay": rebuild, "redundancy": 3}, "Choose one"),
        (3, {"replay": rebuild, "topology": "gossip"}, "one exchange among all ranks"),
        (2, {"replay": rebuild}, "3 ranks or more"),
    ],
)
def test_refusals(n, keywords, words):
    with pytest.raises(gradward.ConfigError, match=words):
        run_ranks(n, lambda group: protected(normed(), group, **keywords))


def test_calling_the_ddp_model_is_an_error_and_no_hang():
    def job(group):
        model, _, _ = protected(network(), group, replay=lambda _, worker, step: rebuild(model, worker, step))
        with pytest.raises(gradward.ConfigError, match="the model that it is handed"):
            loss_of(model, 0, group.rank()).backward()

    run_ranks(3, job)


def test_recurrent_and_unused_layers_under_join():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.cell, self.unused = nn.Embedding(2, 4), nn.LSTM(4, 3), nn.Linear(2, 2)

        def forward(self, x):
            return self.cell(self.table((x.T > 0).long()))[0][-1]

    def job(rank):
        model, optimizer, guard = protected(Net(), None, {"find_unused_parameters": True}, **ALWAYS)
        with model.join():
            train(model, optimizer, rank, range(2 + min(rank, 1) + (rank > 2)))
        return guard.named, guard.summary()["replay"]["audited"]

    assert run_processes(5, job) == [({}, 5 + 5 + 4)] * 5


def test_a_pass_that_raised_and_was_tried_again_names_nobody(monkeypatch):
    take_turns(monkeypatch)

    def job(group):
        model, optimizer, guard = protected(noisy(), group, {"broadcast_buffers": False}, replay=rebuild)
        if group.rank() == 1:
            with pytest.raises(RuntimeError, match="shapes"):
                model(torch.ones(2, 1))
        train(model, optimizer, group.rank(), range(1))
        return guard.named

    assert run_ranks(3, job) == [{}] * 3
