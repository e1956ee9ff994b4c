"""With no liar, verified mode gives what the unverified mode gives, or refuses the job."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

import gradward
from gradward._core import TOKENS
from gradward._distributed import set_up
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.modes.plain import PlainMode
from gradward._distributed.modes.verified import claims
from gradward._distributed.options import JobOptions
from gradward._distributed.refusals import conflicts
from gradward._distributed.set_up import _features
from tests.distributed.jobs.jobs import Job, batches_said, network, protected, same_on_all
from tests.distributed.verified.liars import alter_messages, gradients
from tests.ranks import run_ranks

GOLDEN = Path(__file__).parent / "golden" / "verified-v1.pt"
RULES = "krum", "monna", "mda", "smea", "caf", "nnm+multi_krum", "arc+bucketing+mean", "clip(radius=9)+mean"


@pytest.fixture(autouse=True)
def _all_to_all(monkeypatch):
    """The mode to compare with. The framework's own reduction rounds differently."""
    monkeypatch.setattr(set_up, "NativeReplicatedMode", PlainMode)


def both(group, steps, **keywords):
    """Asserts that the modes agree to the bit, and returns the verified job."""
    plain, job = (Job(group, seed=1, verify=verify, **keywords) for verify in (False, True))
    assert torch.equal(job.run(steps), plain.run(steps))
    assert job.guard.named == plain.guard.named
    return job


def test_static_rules_give_the_same_bits():
    steps = gradients(1, 5)
    steps[:, 3] *= -1e30
    audits = run_ranks(5, lambda g: [both(g, steps, rule=r, f=1).guard.summary()["audits"] for r in RULES])
    assert audits[0] == [0] * len(RULES)


def test_auto_gives_the_same_bits_evidence_and_verdicts():
    steps = gradients(16, 5)
    steps[:, 3] *= -30
    steps[2:5, 1, 7] = torch.nan

    def rank(group):
        plain, job = (Job(group, seed=1, verify=verify, view=True) for verify in (False, True))
        assert torch.equal(job.run(steps), plain.run(steps))
        assert job.guard.named == plain.guard.named
        assert set(job.guard.named) == {1, 3}
        theirs, ours = (each.guard.mode.engine.detector.directions.own for each in (plain, job))
        torch.testing.assert_close(ours, theirs)
        return job.guard.summary()

    summary = run_ranks(5, rank)[0]
    assert (summary["mode"], summary["protected_steps"]) == ("verified", 16)
    assert summary["audits"] < 8  # Of 160 shards checked, each so narrow that its sketch may be far off.
    assert "on, in verified collective mode" in str(summary)
    assert "kills or stalls the job" in str(summary)


@pytest.mark.parametrize("audited", [False, True])
def test_odd_types_and_rows_blame_nobody_even_in_an_audit(audited, monkeypatch):
    if audited:
        monkeypatch.setattr(
            claims.SketchNoise, "doubts", lambda _, errors: 2 + 0 * errors[:, 0, 0].clip(0, 1)
        )
    mixed = [torch.float16, torch.float32, torch.bfloat16, torch.float32]
    steps = gradients(2, 3) * torch.tensor([1e-7, 0])[:, None, None]
    wide = gradients(1, 3).double() * torch.tensor([1, 1, 1e300], dtype=torch.float64)[:, None]

    def rank(group):
        both(group, wide, dtypes=[torch.float64] * 4)
        both(group, gradients(1, 3, 2), sizes=(2,))  # Rank 2 owns nothing.
        return both(group, steps, dtypes=mixed).guard.summary()["audits"]

    assert run_ranks(3, rank) == [12 * audited] * 3


def test_loss_scaling_skips_and_then_steps_as_unverified():
    def rank(group):
        found = []
        for verify in False, True:
            job = Job(group, verify=verify, rule="clip(radius=3)+mean", f=1)
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=0.75 * 2.0**-120)
            for rows in gradients(2, 3):
                job.optimizer.zero_grad()
                scaler.scale(job.model(rows[job.rank])).backward()
                scaler.step(job.optimizer)
                scaler.update()
                group.barrier().wait()  # Until it has stepped, a guard may read another thread's scaler.
            found.append(job.weights())
            del scaler
            group.barrier().wait()
        assert job.guard.summary()["audits"] == 0
        assert not job.guard.named
        return found

    plain, verified = run_ranks(3, rank)[0]
    assert verified.any()
    assert torch.equal(plain, verified)


def test_a_rank_with_rare_rows_and_many_tokens_counts_as_it_does_unverified():
    def rank(group):
        gradients = []
        for verify in False, True:
            model, _, guard = protected(nn.Embedding(40, 4), group, verify=verify)
            ids = torch.arange(30, 40).repeat(3) if group.rank() == 2 else torch.arange(10 + group.rank())
            said = batches_said(guard)
            guard.observe(tokens=len(ids))
            model(ids).sum().backward()
            assert said[0][:, TOKENS].tolist() == [10, 11, 30]
            gradients.append(model.module.weight.grad)
        return gradients

    for plain, verified in run_ranks(3, rank):
        assert torch.equal(verified, plain)
        torch.testing.assert_close(verified[30:], torch.ones(10, 4))


def test_extra_traffic_does_not_grow_with_the_model_and_rule_mean_is_checked_too():
    def rank(group):
        extra = []
        for width in 600, 60_000:
            job, sent = Job(group, sizes=(width,), verify=True, rule="mean"), []
            job.run(steps := gradients(2, 3, width))
            alter_messages(job, lambda _, copies, sent=sent: sent.extend(each.nbytes for each in copies))
            torch.testing.assert_close(job.step(steps[0]), steps[0].mean(0))
            extra.append(sum(sent) - 2 * 4 * width)
        return extra

    small, large = run_ranks(3, rank)[0]
    assert 0 < small == large


def test_one_ranks_saved_state_keeps_all_evidence_on_every_rank():
    steps, states = gradients(4, 3), {}

    def rank(group):
        whole, resumed, plain = (
            Job(group, cap=25, verify=v, seed=s) for v, s in [(True, 1), (True, 2), (False, 1)]
        )
        for job in whole, resumed:
            job.run(steps[:2])
        state = torch.load(GOLDEN, weights_only=True)
        state["seats"] = whole.guard.state_dict()["seats"]
        for damage, match in ({"version": 3}, "Upgrade"), ({"keys": ["00"]}, "damaged"):
            with pytest.raises(gradward.ArtefactError, match=match):
                resumed.guard.load_state_dict(state | {"verified": state["verified"] | damage})
        resumed.guard.load_state_dict(state)
        plain.guard.load_state_dict(state)
        assert resumed.guard.state_dict()["verified"]["keys"] == state["verified"]["keys"]
        states[group.rank()] = whole.guard.state_dict()
        group.barrier().wait()
        resumed.guard.load_state_dict(states[0])
        for job in whole, resumed:
            job.run(steps[2:])
        ours, theirs = (job.guard.state_dict() for job in (resumed, whole))
        assert ours["verified"] == theirs["verified"]
        torch.testing.assert_close(ours["away"], theirs["away"])
        resumed.guard.load_state_dict(plain.guard.state_dict())
        return resumed.step(steps[0])

    same_on_all(run_ranks(3, rank))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"rule": "median"}, "rule median: it sorts each column"),
        ({"rule": "nnm+trimmed_mean", "f": 1}, "rule trimmed_mean: it sorts"),
        ({"rule": "geometric_median"}, "starts from the median"),
        ({"rule": "signguard"}, "counts signs"),
        ({"rule": "mda", "f": 1, "momentum": 0.9}, "worker momentum"),
        ({"action": "watch"}, "DDP's own all-reduce"),
        ({"verify": 1}, "True or False"),
    ],
)
def test_settings_that_cannot_be_checked_are_refused(keywords, reason):
    with pytest.raises(gradward.ConfigError, match=reason):
        JobOptions(**{"verify": True} | keywords).check(5)


def test_jobs_that_cannot_be_checked_are_refused():
    verify = JobOptions(verify=True).features()
    assert "needs DDP" in conflicts(verify, {"fsdp": "FSDP2"})[0]
    for n in 2, 65:
        assert f"3 to 64 ranks, not {n}" in conflicts(verify, _features(Adapter(), [], n, private=False))[0]

    def rank(group):
        with pytest.raises(gradward.ConfigError, match="find_unused_parameters"):
            protected(network(), group, {"find_unused_parameters": True}, verify=True)
        with pytest.raises(gradward.ConfigError, match=r"call protect\(\) alike"):
            protected(network(), group, verify=group.rank() == 0)
        model, *_ = protected(network(), group, verify=True)
        with pytest.raises(gradward.ConfigError, match="cannot go with Join"):
            Join([model])

    run_ranks(3, rank)
