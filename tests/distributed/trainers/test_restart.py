"""A trainer ends at its own next checkpoint once a host is listed."""

import os

import pytest

import gradward


def protect(trainer, rank, folder):
    os.environ["GRADWARD_MACHINE"] = f"node{rank}"
    return gradward.protect(trainer, iid=True, drain_dir=folder / "drain", restart=True)


def test_transformers(ranks, tmp_path):
    def work(rank):
        from tests.distributed.trainers import hugging_face_jobs as jobs

        trainer = jobs.trainer(tmp_path, rank == 2, save_strategy="steps", save_steps=10)
        guard = protect(trainer, rank, tmp_path)
        with pytest.raises(gradward.WorkerNamedError, match="ends after its checkpoint"):
            trainer.train()
        return guard.named[2].step, trainer.state.global_step

    ((named, ended),) = set(ranks(3, work))
    assert ended == named // 10 * 10 + 10
    assert {"gradward.pt", "trainer_state.json"} < set(os.listdir(tmp_path / f"checkpoint-{ended}"))
    assert os.listdir(tmp_path / "drain") == ["node2"]


def test_lightning_waits_for_a_checkpoint_that_it_can_resume_from(ranks, tmp_path):
    def work(rank):
        from lightning.pytorch.callbacks import ModelCheckpoint

        from tests.distributed.trainers import lightning_jobs as jobs

        savers = [
            ModelCheckpoint(tmp_path / "weights", every_n_train_steps=4, save_weights_only=True),
            ModelCheckpoint(tmp_path / "whole", "{step}", every_n_train_steps=30),
        ]
        trainer = jobs.trainer(tmp_path, enable_checkpointing=True, callbacks=savers)
        guard = protect(trainer, rank, tmp_path)
        with pytest.raises(gradward.WorkerNamedError, match="ends after its checkpoint"):
            trainer.fit(jobs.Module(bad=2))
        return guard.named[2].step < 28, trainer.global_step

    assert ranks(3, work) == [(True, 30)] * 3
    assert (os.listdir(tmp_path / "whole"), os.listdir(tmp_path / "drain")) == (["step=30.ckpt"], ["node2"])
