"""The guard's numbers reach the trainers' own logs, and so whichever tracker reads those."""

import csv

import gradward


def test_transformers_logs_them_to_every_callback_and_to_its_history(ranks, tmp_path):
    def work(rank):
        from transformers import TrainerCallback

        from tests.distributed.trainers import hugging_face_jobs as jobs

        class Tracker(TrainerCallback):
            def on_log(self, *_, logs, **__):
                seen.append(dict(logs))

        trainer, seen = jobs.trainer(tmp_path, rank == 2, max_steps=4, logging_steps=2), []
        guard = gradward.protect(trainer)
        assert guard.metrics()["gradward/steps"] == 0
        trainer.callback_handler.callbacks.insert(0, Tracker())  # Ahead of gradward's own.
        result = trainer.train()
        return seen, trainer.state.log_history, guard.metrics(), result.metrics

    seen, history, last, result = ranks(3, work)[0]
    for logs in seen, history:
        assert [each.get("gradward/left_out_total") for each in logs] == [2, 4, None]
        assert last.items() <= logs[1].items()
    assert not last.keys() & result.keys()


def test_lightning_logs_them_at_its_own_steps(ranks, tmp_path):
    def work(rank):
        from lightning.pytorch.loggers import CSVLogger

        from tests.distributed.trainers import lightning_jobs as jobs

        class Logging(jobs.Module):
            def training_step(self, batch):
                self.log("loss", loss := super().training_step(batch))
                return loss

        logger = CSVLogger(tmp_path, "", "")
        keywords = {"max_steps": 4, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
        trainer = jobs.trainer(tmp_path, logger=logger, **keywords)
        guard = gradward.protect(trainer)
        trainer.fit(Logging(bad=2))
        return guard.metrics()

    last = ranks(3, work)[0]
    lines = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    ours = [line for line in lines if line["gradward/steps"]]
    assert [line["step"] for line in ours] == [line["step"] for line in lines if line["loss"]] == ["1", "3"]
    assert {name: float(ours[1][name]) for name in last} == last
    assert last["gradward/left_out_total"] == 4
