import io

import pytest
import torch

import gradward
from gradward._distributed import set_up
from gradward._distributed.modes.plain import PlainMode
from gradward._distributed.topology.voting_groups import voting_group
from gradward._evidence import write_report
from tests.core.replay.jobs import noisy, run, take_turns
from tests.distributed.jobs.jobs import Job, loss_of, network, protected, weights
from tests.distributed.topology.rows import honest
from tests.ranks import run_ranks


def voted(n, r, attack=None, steps=5, **keywords):
    """`attack` maps ranks to the factor on their loss, from step 1 on."""

    def factor(rank, step):
        return (attack or {}).get(rank, 1) if step else 1

    def job(group):
        lot = voting_group(r, group).group
        return run(group, steps, factor=factor, lot=lot, redundancy=r, **keywords)

    return run_ranks(n, job)


def test_a_bad_minority_in_every_group_changes_no_bit(monkeypatch, tmp_path):
    take_turns(monkeypatch)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    clean, guard, kinds = voted(9, 3, steps=4, make=noisy)[0]
    assert not guard.named
    assert not {"copying", "identical", "split_vote"} & set(kinds)
    attack = {0: -50, 4: float("nan"), 8: 1 + 1e-6}
    for state, guard, _ in voted(9, 3, attack, 4, make=noisy, run_dir=tmp_path):
        assert torch.equal(state, clean)
        assert {v.worker: (v.kind, v.step) for v in guard.named.values()} == {
            0: ("dissent", 1),
            4: ("not_finite", 3),
            8: ("dissent", 3),
        }
    assert "from the same batch" in write_report(tmp_path).path.read_text()


def test_the_last_bits_name_nobody_where_threads_may_add_in_any_order(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    clean, _, _ = voted(3, 3, steps=4, rule="mean")[0]
    state, guard, _ = voted(3, 3, {0: 1 + 1e-6}, 4, rule="mean")[0]
    assert torch.equal(state, clean)
    assert not guard.named


def test_a_rank_whose_optimizer_rounds_otherwise_is_no_dissenter(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def job(group):
        model, optimizer, guard = protected(network(), group, redundancy=3)
        for step in range(8):
            optimizer.zero_grad()
            loss_of(model, step, 0).backward()
            optimizer.step()
            model.module[0].weight.data.mul_(1 + 2.0**-23 * (group.rank() == 1))
        return guard.named

    assert run_ranks(3, job) == [{}] * 3


def puppets(n, r, steps, wrongly=(), **keywords):
    """`steps` has each rank's gradient. The `wrongly` named ranks or groups are so from step 4 on."""

    def work(group):
        events = []
        job = Job(group, redundancy=r, seed=0, on_event=events.append, **keywords)
        first, engine = job.run(steps[:4]), job.guard.mode.engine
        for name in wrongly:
            ranks = [name] if isinstance(name, int) else engine.members[int(name[-1])].tolist()
            if not isinstance(name, int):
                engine.groups.policy(4).name(int(name[-1]), 4, "angle", "wrongly", ())
            for rank in ranks:
                engine.policy(4).name(rank, 4, "angle", "wrongly", ())
        updates = torch.cat([first, job.run(steps[4:])])
        job.guard.close()
        return updates, job.guard, events

    return run_ranks(n, work)[0]


def test_a_bad_member_does_not_own_a_group_whose_honest_members_are_named():
    groups = honest(6, 1)
    steps = groups.repeat(1, 3, 1)
    steps[4:, 0] *= -1e4
    assert torch.equal(puppets(3, 3, steps, [1, 2])[0], groups[:, 0])


def test_a_bad_group_does_not_own_the_update_once_an_honest_group_is_named():
    groups = honest(7, 3)
    steps = groups.repeat(1, 2, 1)
    steps[4:, [0, 3]] *= -100
    torch.testing.assert_close(puppets(6, 2, steps, ["group 1"])[0][4:], groups[4:, 2])


@pytest.mark.parametrize(("n", "r"), [(4, 2), (3, 3)])
def test_a_passing_nan_is_outvoted_and_reported_and_names_nobody(n, r):
    groups = honest(6, n // r)
    steps = groups.repeat(1, r, 1)
    steps[1, 2, 0] = steps[4, 1, 0] = torch.nan
    updates, guard, events = puppets(n, r, steps)
    torch.testing.assert_close(updates, groups.mean(1))
    assert [(each.step, each.workers) for each in events if each.kind == "not_finite"] == [
        (1, (2,)),
        (4, (1,)),
    ]
    assert guard.summary()["left_out"] == [{"worker": 1, "steps": 1}, {"worker": 2, "steps": 1}]
    assert not guard.named


def test_a_group_may_pad_its_epoch_and_meet_a_bad_sample():
    groups = honest(24, 3)
    groups[4:, 1] = 0
    groups[2, 0, 0] = torch.nan
    updates, guard, _ = puppets(6, 2, groups.repeat(1, 2, 1))
    torch.testing.assert_close(updates[3:], groups[3:].mean(1))
    torch.testing.assert_close(updates[2], groups[2, 1:].mean(0))
    assert not guard.named


def test_where_members_round_differently_none_can_add_to_weights_that_the_others_leave_at_zero():
    groups = honest(5, 1)
    groups[..., :9] = 0
    steps = groups * torch.tensor([1, 1 + 1e-6, 1 - 1e-6])[:, None]
    steps[:, 0, :9] = 1e-3
    updates = puppets(3, 3, steps)[0]
    torch.testing.assert_close(updates, groups[:, 0])
    assert not updates[:, :9].any()


def test_the_run_is_that_of_one_rank_for_each_group(monkeypatch):
    monkeypatch.setattr(
        set_up, "NativeReplicatedMode", PlainMode
    )  # The framework's own sum rounds differently.
    state, guard, _ = voted(7, 2, steps=3)[0]
    assert torch.equal(state, run_ranks(3, lambda group: run(group, 3))[0][0])
    assert "groups of 2 or more. The rule runs over 3" in str(guard.summary())


def test_a_group_without_a_majority_is_left_out_and_nobody_is_named():
    _, guard, kinds = voted(6, 2, {0: 3}, 3)[0]
    assert "split_vote" in kinds
    assert not guard.named


def test_the_rule_catches_a_bad_majority_and_its_dissenter_is_spared():
    results = voted(9, 3, {0: -1000, 3: -1000}, 17, make=network)
    assert set(results[0][1].named) == {0, 3}
    assert results[0][1].summary()["tolerance"] == 3


@pytest.mark.parametrize("lot", [lambda rank: rank, lambda rank: rank // 3])
def test_members_with_other_data_are_an_error(lot):
    def job(group):
        model, _, guard = protected(network(), group, redundancy=3)
        with pytest.raises(gradward.ConfigError, match="voting_group"):
            loss_of(model, 0, lot(group.rank())).backward()
        return guard.named

    assert run_ranks(6, job) == [{}] * 6


def test_a_resumed_run_is_the_same():
    def job(group, pause):
        module, lot = network(), voting_group(2, group).group
        model, optimizer, guard = protected(module, group, redundancy=2, rule="median", momentum=0.5)
        for step in range(5):
            if step == pause:
                torch.save(guard.state_dict(), file := io.BytesIO())
                guard.mode.engine.groups.momentum = None
                guard.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            optimizer.zero_grad()
            loss_of(model, step, lot).backward()
            optimizer.step()
        return weights(model)

    assert torch.equal(run_ranks(6, lambda g: job(g, 3))[0], run_ranks(6, lambda g: job(g, None))[0])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"redundancy": 4}, "at least 4 ranks"),
        ({"redundancy": 0}, "redundancy"),
        ({"redundancy": 3, "rule": "krum", "f": 1}, "the rule's workers are the 1 groups"),
        ({"redundancy": 3, "verify": True}, "verify=True cannot go with redundancy"),
        ({"redundancy": 3, "topology": "tree"}, "one exchange among all ranks"),
    ],
)
def test_refusals(keywords, words):
    with pytest.raises(gradward.ConfigError, match=words):
        run_ranks(3, lambda group: protected(network(), group, **keywords))


def test_watching_names_dissenters_and_stopping_stops():
    assert set(voted(3, 3, {1: 2}, 2, action="watch")[0][1].named) == {1}
    _, guard, kinds = run_ranks(3, lambda group: run(group, 2, redundancy=3, action="watch"))[0]
    assert "split_vote" in kinds
    assert not guard.named
    with pytest.raises(gradward.WorkerNamedError, match="Worker 1 was named"):
        voted(3, 3, {1: 2}, 2, action="stop")


def test_a_loss_scale_finds_its_level_and_nobody_is_blamed():
    def job(group):
        model, optimizer, guard = protected(network(), group, redundancy=2)
        scaler, before = torch.amp.GradScaler("cpu", init_scale=2.0**127), weights(model)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(8 * loss_of(model, step, voting_group(2, group).group)).backward()
            scaler.step(optimizer)
            scaler.update()
        return guard.named, scaler.get_scale() < 2.0**127, torch.equal(before, weights(model))

    assert run_ranks(6, job) == [({}, True, False)] * 6
