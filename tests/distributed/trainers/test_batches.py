"""Trainers supply the loader and the tokens by themselves."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradward
from gradward._core import SOURCE, TOKENS, Source
from gradward._sim.arena.language import CONTEXT, Transformer, language_task
from tests.distributed.jobs.jobs import batches_said

ANSWERS = [{"labels": torch.tensor([-100] * (4 - at % 4) + [1] * (1 + at % 4))} for at in range(96)]


class Counting(nn.Linear):
    """Keeps the true number of tokens of each batch that it trains on."""

    def __init__(self):
        super().__init__(5, 2)
        self.tokens = []

    def forward(self, labels):
        self.tokens += [int((labels >= 0).sum())] * torch.is_grad_enabled()
        return {"loss": super().forward(labels.clamp(0).float()).square().mean()}


def check(results, passes=1):
    """Each rank gives its tables, and its true tokens."""
    true = torch.tensor([tokens for _, tokens in results]).T.unflatten(0, (-1, passes)).sum(1)
    for tables, _ in results:
        assert [each[:, TOKENS].tolist() for each in tables] == true[-len(tables) :].tolist()
        # In the first step a validation loader that has just been read cannot be told from the job's.
        assert {source for each in tables[1:] for source in each[:, SOURCE]} == {Source.POOL}


def hugging_face_trainer(folder, model, data, **keywords):
    from transformers import Trainer, TrainingArguments

    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    arguments = TrainingArguments(str(folder), **quiet | keywords)
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6])


def test_the_trainer_of_transformers(ranks, tmp_path):
    def train(rank):
        from transformers import TrainerCallback

        class Listen(TrainerCallback):
            def on_train_begin(self, *_, **__):
                self.tables = batches_said(guard)

        often = {"eval_strategy": "steps", "eval_steps": 3, "gradient_accumulation_steps": 2}
        trainer = hugging_face_trainer(
            tmp_path, model := Counting(), ANSWERS, max_steps=10, per_device_train_batch_size=4, **often
        )
        guard = gradward.protect(trainer)
        trainer.add_callback(listener := Listen())
        trainer.train()
        return listener.tables, model.tokens

    check(ranks(3, train), passes=2)


def test_lightning(ranks, tmp_path):
    def train(rank):
        from tests.distributed.trainers.lightning_jobs import pl, trainer

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Counting()

            def on_train_start(self):
                self.tables = batches_said(guard)

            def training_step(self, batch):
                return self.net(**batch)

            def validation_step(self, batch):
                self.net(**batch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        guard = gradward.protect(job := trainer(tmp_path, max_steps=20))
        job.fit(module := Module(), DataLoader(ANSWERS, 4, shuffle=True), DataLoader(ANSWERS, 4))
        return module.tables, module.net.tokens

    check(ranks(3, train))


def test_accelerate(ranks):
    def train(rank, given):
        from accelerate import Accelerator

        accelerator, net = Accelerator(cpu=True), Counting()
        parts = net, torch.optim.SGD(net.parameters(), lr=0.01), DataLoader(ANSWERS, 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*parts)
        tables = batches_said(gradward.protect(model, optimizer, loader=loader if given else None))
        for _ in range(3):
            for batch in loader:
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        return tables, net.tokens

    for results in zip(*ranks(3, lambda rank: (train(rank, False), train(rank, True))), strict=True):
        check(results)


class Answering(Transformer):
    """Sums its loss over the tokens of all ranks, as the language models of Transformers do."""

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        scores = super().forward(input_ids).flatten(0, 1)
        total = nn.functional.cross_entropy(scores, labels.flatten(), reduction="sum")
        return {"loss": total / num_items_in_batch}


def test_long_answers_among_short_ones_are_not_dropped(ranks, tmp_path):
    text = language_task()
    x, y = text.train_x[::10].clone(), text.train_y[::10].clone()
    lengths = torch.where(torch.rand(len(x)) < 0.7, torch.randint(1, 3, (len(x),)), CONTEXT - 2)
    y[torch.arange(CONTEXT) < CONTEXT - lengths[:, None]] = -100

    def train(rank):
        data = [{"input_ids": ids, "labels": labels} for ids, labels in zip(x, y, strict=True)]
        trainer = hugging_face_trainer(
            tmp_path, Answering(), data, max_steps=80, per_device_train_batch_size=2, learning_rate=3e-3
        )
        guard = gradward.protect(trainer, seed=0)
        trainer.train()
        return guard.named, guard.summary()["left_out"]

    assert ranks(4, train) == [({}, [])] * 4
