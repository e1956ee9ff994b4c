"""The adapter for `torch.distributed._composable.replicate`, which hides a DDP inside the model."""

import weakref
from dataclasses import replace
from typing import Any

from torch import nn

from gradward._base.torch_compat import ddp_inside, is_replicated
from gradward._distributed.adapters.ddp import DDPAdapter
from gradward._distributed.job import ModelFacts
from gradward._distributed.options import is_off


class ReplicateAdapter(DDPAdapter):
    """That DDP wraps only a list of the parameters, so names and buffers come from the model itself."""

    torch_parts = "ddp replicate"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(ddp_inside(model))
        self._outer: Any = weakref.ref(model)

    @property
    def _module(self) -> nn.Module:
        module: nn.Module = self._outer()
        return module

    @staticmethod
    def accepts(model: object) -> bool:
        return is_replicated(model) and not is_off()  # Making its DDP early would change the job.

    def facts(self) -> ModelFacts:
        return replace(super().facts(), shares_buffers=False)

    def wraps(self, model: object) -> bool:
        return model is self._module
