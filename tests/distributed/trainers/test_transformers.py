"""The Transformers Trainer on real processes."""

import logging.handlers
import os

import pytest
import torch

import gradward
from tests.distributed.trainers.regression import STEPS, counts, has_learnt, weights


def trainer_for(*arguments, **keywords):
    from tests.distributed.trainers import hugging_face_jobs

    return hugging_face_jobs.trainer(*arguments, **keywords)


def test_the_bad_rank_is_named(ranks, tmp_path):
    def train(rank):
        trainer = trainer_for(tmp_path, bad=rank == 1, gradient_accumulation_steps=3, bf16=True)
        guard = gradward.protect(trainer)
        trainer.train()
        assert list(guard.named) == [1]
        assert counts(guard) == (STEPS, STEPS)
        assert has_learnt(trainer.model.net)
        return weights(trainer.model), guard.vouch()

    first, *others = ranks(3, train)
    assert others == [first, first]


def test_verdicts_come_back_from_a_checkpoint_that_needs_no_gradward(ranks, tmp_path):
    def train(rank):
        trainer = trainer_for(tmp_path, bad=rank == 0, save_strategy="steps", save_steps=STEPS)
        guard = gradward.protect(trainer)
        trainer.train()
        return guard.named

    def resume(rank):
        trainer_for(tmp_path, max_steps=STEPS + 1).train(resume_from_checkpoint=True)
        trainer = trainer_for(tmp_path, max_steps=STEPS + 5, restore_callback_states_from_checkpoint=True)
        guard = gradward.protect(trainer)
        trainer.train(resume_from_checkpoint=True)
        assert (guard.summary()["steps"], counts(guard)) == (STEPS + 5, (5, 5))
        return guard.named

    def resume_switched_off(rank):
        os.environ["GRADWARD_MODE"] = "off"
        trainer = trainer_for(tmp_path, max_steps=STEPS + 1, save_strategy="steps")
        os.environ["ACCELERATE_USE_MEGATRON_LM"] = "true"
        guard = gradward.protect(trainer)
        trainer.train(resume_from_checkpoint=True)
        assert (guard.summary()["mode"], counts(guard)) == ("off", (0, 1))

    def resume_damaged(rank):
        gradward.protect(trainer := trainer_for(tmp_path))
        with pytest.raises(gradward.ArtefactError, match=r"gradward\.pt cannot be read"):
            trainer.train(resume_from_checkpoint=True)

    def resume_without(rank):
        logging.getLogger("gradward").addHandler(log := logging.handlers.BufferingHandler(100))
        guard = gradward.protect(trainer := trainer_for(tmp_path, max_steps=STEPS + 2))
        trainer.train(resume_from_checkpoint=True)
        assert "no_saved_state" in [record.event.kind for record in log.buffer]
        assert not guard.named

    before = ranks(3, train)
    assert list(before[0]) == [0]
    assert ranks(3, resume) == before

    ranks(3, resume_switched_off)
    path = tmp_path / f"checkpoint-{STEPS + 1}" / "gradward.pt"
    assert [verdict["worker"] for verdict in torch.load(path, weights_only=True)["verdicts"]] == [0]
    path.write_bytes(path.read_bytes()[:500])
    ranks(3, resume_damaged)
    path.unlink()
    ranks(3, resume_without)


def test_later_runs_keep_the_verdicts(ranks, tmp_path):
    def train(rank):
        trainer = trainer_for(tmp_path, bad=rank == 2)
        guard = gradward.protect(trainer)
        trainer.train()
        verdicts, trainer.args.max_steps = guard.named, 5
        assert list(verdicts) == [2]
        trainer.train()
        assert counts(guard) == (STEPS + 5, STEPS + 5)

        trainer.optimizer = None
        trainer.train()
        assert counts(guard) == (STEPS + 10, STEPS + 10)

        trainer.model_wrapped = trainer.model
        trainer.train()
        assert (guard.summary()["steps"], counts(guard)) == (STEPS + 15, (5, 5))
        assert guard.named == verdicts
        assert has_learnt(trainer.model.net)

    ranks(3, train)


def test_the_guard_before_training_starts(ranks, tmp_path):
    def train(rank):
        trainer = trainer_for(tmp_path, bad=rank in (1, 3))
        guard = gradward.protect(trainer)
        waiting = guard.summary()
        assert (waiting["mode"], waiting["tolerance"], guard.named) == ("waiting", 0, {})
        assert "nothing is protected yet" in str(waiting)
        guard.load_state_dict(guard.state_dict())
        for call in guard.vouch, lambda: guard.pardon(1):
            with pytest.raises(gradward.ConfigError, match="started"):
                call()
        trainer.train()
        assert waiting.keys() == guard.summary().keys()
        assert sorted(guard.named) == [1, 3]

        later = gradward.protect(trainer := trainer_for(tmp_path, max_steps=3))
        later.load_state_dict(guard.state_dict())
        for unfit in {"weight": 1}, None, guard.state_dict() | {"away": ()}:
            with pytest.raises(gradward.ArtefactError):
                later.load_state_dict(unfit)
        assert later.named == guard.named
        later.pardon(3)
        trainer.train()
        assert (list(later.named), later.summary()["steps"]) == ([1], STEPS + 3)

    ranks(5, train)


def test_training_without_the_callback_is_an_error(ranks, tmp_path):
    def train(rank):
        gradward.protect(trainer := trainer_for(tmp_path))
        del trainer.callback_handler.callbacks[0]
        with pytest.raises(gradward.ConfigError, match="has not protected"):
            trainer.train()
        assert trainer.state.global_step == 0

    ranks(3, train)


def test_what_shows_only_once_training_starts_is_listed_together(ranks, tmp_path):
    def train(rank):
        trainer = trainer_for(tmp_path)
        trainer.accelerator.ddp_handler.comm_hook = type(trainer.accelerator.ddp_handler.comm_hook).FP16
        private = type("DistributedDPOptimizer", (torch.optim.SGD,), {"__module__": "opacus.optimizers"})
        trainer.optimizer = private(trainer.model.parameters())
        gradward.protect(trainer)
        with pytest.raises(gradward.ConfigError, match=r"(?s)Opacus.*already has a communication hook"):
            trainer.train()

    ranks(3, train)


def test_what_is_only_configured_is_refused_at_the_call(ranks, tmp_path):
    def refuse(rank):
        trainer = trainer_for(tmp_path)
        os.environ["ACCELERATE_USE_MEGATRON_LM"] = "true"
        with pytest.raises(gradward.ConfigError, match=r"(?s)'action'.*Megatron"):
            gradward.protect(trainer, acton="watch")

    ranks(2, refuse)


def test_processes_that_would_each_train_alone_are_refused(ranks, tmp_path):
    def refuse(rank):
        trainer = trainer_for(tmp_path, use_cpu=False)
        if trainer.args.device.type == "cpu":  # With a GPU, the Trainer does wrap the model.
            with pytest.raises(gradward.ConfigError, match=r"each would train alone.*use_cpu=True"):
                gradward.protect(trainer)

    ranks(3, refuse)


def test_evaluating_first_never_leaves_the_ranks_to_train_alone(ranks, tmp_path):
    def train(rank):
        guard = gradward.protect(trainer := trainer_for(tmp_path, max_steps=2, prediction_loss_only=True))
        trainer.evaluate(trainer.train_dataset[:6])
        try:
            trainer.train()
        except gradward.ConfigError as error:
            return "eval_on_start=True" in str(error)
        return counts(guard) == (2, 2)  # A release that wraps the model all the same.

    assert all(ranks(3, train))


def test_one_process_trains_and_says_that_it_has_no_majority(alone, tmp_path):
    def train():
        guard = gradward.protect(trainer := trainer_for(tmp_path))
        trainer.train()
        assert has_learnt(trainer.model.net)
        assert counts(guard) == (0, STEPS)
        assert "no majority" in str(guard.summary())

    alone(train)
