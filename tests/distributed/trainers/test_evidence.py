"""A trainer hands its loss and its checkpoints to the guard by itself."""

import gradward
from gradward._base.files import digest_of
from gradward._evidence import verify
from gradward._evidence.audit.rotation import read


def check_the_record(folder, checkpoints):
    assert verify(folder).status == "intact"
    log = list(read(folder / "audit-rank0.jsonl"))
    noted = {each["data"]["path"]: each["data"]["sha256"] for each in log if each["kind"] == "checkpoint"}
    assert noted == {str(path): digest_of(path)[0] for path in checkpoints}
    assert len(noted) >= 2
    assert sum("loss" in each["data"] for each in log if each["kind"] == "step") >= 10
    assert [each["kind"] for each in log].count("manifest") == 1


def turn_bad_at(module, step, rank):
    calls = iter(range(10**6))
    module.register_forward_pre_hook(lambda owner, _: setattr(owner, "turned", next(calls) >= step))
    for parameter in module.parameters():
        parameter.register_hook(lambda gradient: -100 * gradient if rank == 2 and module.turned else gradient)


def test_lightning(ranks, tmp_path):
    def work(rank):
        from lightning.pytorch.callbacks import ModelCheckpoint

        from tests.distributed.trainers import lightning_jobs as jobs

        saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=5, save_top_k=-1)
        trainer = jobs.trainer(tmp_path, enable_checkpointing=True, callbacks=[saver], max_steps=36)
        guard, module = gradward.protect(trainer, run_dir=tmp_path / "run"), jobs.Module()
        if rank == 0:
            guard.note_manifest(__file__)
        turn_bad_at(module.net, 12, rank)
        trainer.fit(module)
        guard.close()
        return list(guard.named), guard.last_clean_checkpoint().name

    assert ranks(3, work) == [([2], "step=10.ckpt")] * 3
    check_the_record(tmp_path / "run", (tmp_path / "saved").iterdir())


def test_transformers(ranks, tmp_path):
    def work(rank):
        from tests.distributed.trainers import hugging_face_jobs as jobs

        trainer = jobs.trainer(tmp_path / "saved", save_strategy="steps", save_steps=5, max_steps=36)
        guard = gradward.protect(trainer, run_dir=tmp_path / "run")
        if rank == 0:
            guard.note_manifest(__file__)
        turn_bad_at(trainer.model.net, 12, rank)
        trainer.train()
        guard.close()
        return list(guard.named), guard.last_clean_checkpoint().name

    assert ranks(3, work) == [([2], "checkpoint-10")] * 3
    check_the_record(tmp_path / "run", (tmp_path / "saved").glob("checkpoint-*"))
