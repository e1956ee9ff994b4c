"""DeepSpeed and both FSDPs, as Accelerate and the Transformers Trainer set them up."""

import math
import os
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import gradward
from tests.distributed.trainers.regression import counts, network, samples

STEPS = 8
each_stack = pytest.mark.parametrize("stack", ["zero2", "zero3", "fsdp1", "fsdp2"])


def as_on_gpus():
    """On CPUs Accelerate always chooses DDP."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    # The first FSDP crashes if it offloads a whole state to the CPU that it runs on.
    os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))


def zero(stack):
    from tests.distributed.stacks.deepspeed_jobs import configuration

    return configuration(int(stack[-1]), passes=2) | {"train_micro_batch_size_per_gpu": 16}


def local_weights(model):
    parts = (getattr(each, "ds_tensor", getattr(each, "_local_tensor", each)) for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in parts])


def accelerated(stack, protect, steps, bad=False, resume=None):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    if stack.startswith("zero"):
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=zero(stack))}
    else:
        plugin = {
            "fsdp_plugin": FullyShardedDataParallelPlugin(
                fsdp_version=int(stack[-1]), use_orig_params=True if stack == "fsdp1" else None
            )
        }
    accelerator, net = Accelerator(gradient_accumulation_steps=2, **plugin), network()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
    model, optimizer, batches = accelerator.prepare(net, optimizer, DataLoader(samples(8192), batch_size=16))
    guard = protect and gradward.protect(model, optimizer)
    if guard and stack.startswith("fsdp"):
        accelerator.register_for_checkpointing(guard)
    if resume:
        accelerator.load_state(resume)
    for x, y in islice(batches, 2 * steps):
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y) * (math.nan if bad else 1))
            optimizer.step()
            optimizer.zero_grad()
    return accelerator, model, guard


@each_stack
def test_under_accelerate(ranks, stack, tmp_path):
    def healthy(protect):
        as_on_gpus()
        return local_weights(accelerated(stack, protect, 4)[1]).tolist()

    def attacked(rank):
        as_on_gpus()
        accelerator, _, guard = accelerated(stack, True, STEPS, bad=rank == 1)
        assert counts(guard) == (STEPS, STEPS)
        accelerator.save_state(str(tmp_path))

    def resumed(rank):
        as_on_gpus()
        return list(accelerated(stack, True, 1, resume=str(tmp_path))[2].named)

    assert ranks(3, lambda _: healthy(False)) == ranks(3, lambda _: healthy(True))
    ranks(3, attacked)
    assert ranks(3, resumed) == [[1]] * 3


@each_stack
def test_under_the_trainer(ranks, stack, tmp_path):
    def run(protect, steps, bad=False, resume=False):
        from tests.distributed.trainers import hugging_face_jobs

        as_on_gpus()
        sharding = {
            "fsdp": True,
            "fsdp_config": {
                "version": int(stack[-1]),
                "sync_module_states": False,
                "state_dict_type": "SHARDED_STATE_DICT",
            },
        }
        keywords = {"deepspeed": zero(stack)} if stack.startswith("zero") else sharding
        saving = {"save_strategy": "steps"} if steps == STEPS else {}
        trainer = hugging_face_jobs.trainer(
            tmp_path, use_cpu=False, max_steps=steps, gradient_accumulation_steps=2, **keywords, **saving
        )
        if bad:
            trainer.model.net.register_forward_hook(lambda _, __, output: output * math.nan)
        del trainer.model.unused  # FSDP2 cannot load the optimizer's state without all of it.
        guard = protect and gradward.protect(trainer)
        trainer.train(resume_from_checkpoint=resume)
        return local_weights(trainer.model).tolist(), guard and (list(guard.named), counts(guard))

    stock, healthy = (ranks(3, lambda _, protect=protect: run(protect, 4)) for protect in (False, True))
    assert healthy == [(weights, ([], (4, 4))) for weights, _ in stock]
    assert ranks(3, lambda rank: run(True, STEPS, bad=rank == 1)[1]) == [([1], (STEPS, STEPS))] * 3
    assert ranks(3, lambda _: run(True, STEPS + 1, resume=True)[1]) == [([1], (1, 1))] * 3
