"""Accelerate on real processes."""

import os
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import gradward
from tests.distributed.trainers.regression import (
    STEPS,
    counts,
    has_learnt,
    network,
    samples,
    spoiled,
    weights,
)


class Job:
    def __init__(self, **keywords):
        from accelerate import Accelerator

        self.accelerator, self.net = Accelerator(cpu=True, **keywords), network()
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.5)
        parts = self.accelerator.prepare(self.net, optimizer, DataLoader(samples(8192), batch_size=16))
        self.model, self.optimizer, self.batches = parts

    def protect(self, **keywords):
        guard = gradward.protect(self.model, self.optimizer, **keywords)
        self.accelerator.register_for_checkpointing(guard)
        return guard

    def train(self, steps, bad=False):
        accelerator = self.accelerator
        for x, y in islice(self.batches, steps * accelerator.gradient_accumulation_steps):
            with accelerator.accumulate(self.model):
                accelerator.backward(spoiled(torch.nn.functional.mse_loss(self.model(x), y), bad))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()


@pytest.mark.parametrize("rule", [{}, {"rule": "median", "momentum": 0.5}], ids=["auto", "momentum"])
def test_the_bad_rank_is_named_and_stays_named_after_a_restart(ranks, tmp_path, rule):
    def train(rank):
        job = Job(gradient_accumulation_steps=3, mixed_precision="bf16")
        guard = job.protect(**rule)
        job.train(STEPS, bad=rank == 1)
        assert list(guard.named) == [1]
        assert counts(guard) == (STEPS, STEPS)
        assert has_learnt(job.net)
        job.accelerator.save_state(tmp_path)
        return guard.named

    def resume(rank):
        job = Job(gradient_accumulation_steps=3, mixed_precision="bf16")
        guard = job.protect(**rule)
        job.accelerator.load_state(tmp_path)
        job.train(5)
        assert guard.summary()["steps"] == STEPS + 5
        assert has_learnt(job.net)
        return guard.named, weights(job.net)

    before = ranks(3, train)
    after = ranks(3, resume)
    assert after == [(before[0], after[0][1])] * 3
    assert torch.load(tmp_path / "custom_checkpoint_0.pkl", weights_only=True)["steps"] == STEPS


def test_every_problem_is_listed(ranks):
    def refuse(rank):
        from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs

        job = Job(kwargs_handlers=[DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)])
        with pytest.raises(gradward.ConfigError, match="already has a communication hook"):
            job.protect()
        with pytest.raises(gradward.ConfigError, match="not Sequential"):
            gradward.protect(job.net, job.optimizer)
        os.environ["ACCELERATE_USE_MEGATRON_LM"] = "true"
        everything = r"(?s)Unknown action.*Megatron.*communication hook"
        with pytest.raises(gradward.ConfigError, match=everything):
            job.protect(action="wach")

    ranks(3, refuse)


def test_one_process_trains_and_says_that_it_has_no_majority(alone):
    def train():
        job = Job()
        guard = job.protect()
        job.train(STEPS)
        assert has_learnt(job.net)
        assert counts(guard) == (0, STEPS)
        assert "no majority" in str(guard.summary())
        with pytest.raises(gradward.ConfigError, match="not Sequential"):
            gradward.protect(job.net, job.optimizer.optimizer)
        os.environ["WORLD_SIZE"] = "3"
        with pytest.raises(gradward.ConfigError, match=r"each would train alone.*cpu=True"):
            job.protect()

    alone(train)
