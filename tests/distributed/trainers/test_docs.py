"""The manual's examples for the trainers, run as they are written."""

import os

import torch
from torch.utils.data import DataLoader

import gradward
from tests.distributed.trainers.regression import counts, network, samples
from tests.docs.pages import examples


def test_the_lightning_example_runs(ranks, tmp_path):
    def train(rank):
        import lightning

        from tests.distributed.trainers.lightning_jobs import Module

        class Brief(Module):
            def on_train_batch_end(self, *_):
                self.trainer.should_stop = True

        os.chdir(tmp_path)
        (source,) = examples("lightning.Trainer(")
        exec(source, names := {"gradward": gradward, "lightning": lightning, "module": Brief()})
        return counts(names["guard"])

    assert ranks(4, train) == [(1, 1)] * 4


def test_the_accelerate_example_runs(ranks):
    def train(rank):
        from accelerate import Accelerator

        model, (x, _) = network(), samples(8).tensors
        names = {"gradward": gradward, "accelerator": Accelerator(cpu=True), "batches": DataLoader(samples())}
        names |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
        (source,) = examples("accelerator.prepare(")
        exec(source, names)
        names["accelerator"].backward(names["model"](x + rank).sum())
        names["optimizer"].step()
        return counts(names["guard"])

    assert ranks(3, train) == [(1, 1)] * 3
