import logging

import deepspeed
import torch

from tests.distributed.stacks.flat_jobs import FlatJob, Network

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++ for CPUs.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for a CPU on which that is fast.
deepspeed.utils.logger.setLevel(logging.ERROR)


def configuration(stage, dtype=None, passes=1, zero=None, more=None):
    return {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 22, "hysteresis": 1},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **(zero or {})},
        **(more or {}),
    }


class Job(FlatJob):
    def __init__(
        self,
        protect=True,
        stage=2,
        dtype=None,
        passes=1,
        zero=None,
        more=None,
        lr=1e-3,
        betas=(0.9, 0.999),
        **keywords,
    ):
        super().__init__()
        module, self.passes, self.dtype = Network(), passes, dtype or torch.float32
        groups = [{"params": [each for each in module.parameters() if each.dim() == dim]} for dim in (1, 2)]
        self.model, *_ = deepspeed.initialize(
            model=module,
            optimizer=torch.optim.AdamW(groups, lr, betas, weight_decay=0),
            config=configuration(stage, dtype, passes, zero, more),
        )
        if protect:
            self.protect(self.model, **keywords)

    def backward(self, step, factor=1):
        for part in range(self.passes):
            if part:
                self.model.step()
            self.model.backward(self.loss(self.model, step * self.passes + part, self.dtype) * factor)

    def backward_around_the_guard(self):
        self.model.enable_backward_allreduce = False
        self.backward(0)

    def step(self):
        self.model.step()

    def gathered(self):
        return deepspeed.zero.GatheredParameters(list(self.model.parameters()))

    def scale(self):
        return self.model._get_optimizer_loss_scale()

    def save(self, folder):
        self.model.save_checkpoint(folder, client_state={"epoch": 3})

    def load(self, folder):
        assert self.model.load_checkpoint(folder)[1]["epoch"] == 3
