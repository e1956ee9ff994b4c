"""Lightning Fabric, whose models and optimizers are wrappers around torch's own."""

import os

import torch
from torch import nn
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


def train(devices, protect=True, bad=False):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto")
    fabric.launch()
    model, optimizer = fabric.setup(net := network(), torch.optim.SGD(net.parameters(), lr=0.2))
    guard = protect and gradward.protect(model, optimizer)
    for x, y in fabric.setup_dataloaders(DataLoader(samples(devices * 16 * STEPS), 16)):
        optimizer.zero_grad()
        fabric.backward(spoiled(nn.functional.mse_loss(model(x), y), bad))
        optimizer.step()
    return fabric, net, guard


def test_a_healthy_job_keeps_its_bits_and_a_verdict_survives_the_checkpoint(ranks, tmp_path):
    def work(rank):
        os.environ["TORCHELASTIC_RUN_ID"], os.environ["GROUP_RANK"] = "test", "0"
        os.environ["MASTER_PORT"] = "1"  # The group exists already, so nothing connects.
        (_, stock, _), (_, net, healthy) = train(3, protect=False), train(3)
        assert weights(net) == weights(stock)
        assert counts(healthy) == (STEPS, STEPS)
        fabric, net, guard = train(3, bad=rank == 1)
        assert has_learnt(net)
        fabric.save(tmp_path / "job.ckpt", {"guard": guard})
        fabric.load(tmp_path / "job.ckpt", {"guard": healthy})
        return list(healthy.named)

    assert ranks(3, work) == [[1]] * 3


def test_one_process_trains_unprotected_and_says_so(alone):
    def work():
        _, net, guard = train(1)
        assert has_learnt(net)
        assert counts(guard) == (0, STEPS)

    alone(work)
