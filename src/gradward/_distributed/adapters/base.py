"""What set-up asks of an adapter. To support a new stack, subclass `Adapter` and list it in `set_up.py`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gradward._distributed.exchange import Exchange
from gradward._distributed.job import ModelFacts
from gradward._distributed.mesh import Mesh
from gradward._distributed.modes.base import JobMode


class Adapter:
    """Describes a model to set-up, and then routes its framework's hooks to a mode.

    By itself this class stands for a model that no framework has wrapped, and hooks into nothing.
    """

    torch_parts = ""  # Which of torch's private parts it needs: see `check_torch`.

    def __init__(self, model: object = None) -> None:
        """Must change nothing, and raise nothing: GRADWARD_MODE=off has to work on any job."""
        self._unwrapped = model

    @staticmethod
    def accepts(model: object) -> bool:
        return True

    def exchange(self) -> Exchange | None:
        """All ranks that train this model."""
        return None

    def mesh(self) -> Mesh | None:
        """How those are laid out, if a replica may span several."""
        return None

    def optimizers(self, given: Sequence[Any]) -> Sequence[Any]:
        """Those whose steps the guard is to watch."""
        return given

    def problems(self) -> Iterator[str]:
        """Why this model cannot be protected, each with its fix."""
        yield (
            "protect() takes a DistributedDataParallel model, an FSDP root, a pipeline schedule, a DeepSpeed "
            f"engine or Megatron's DDP, not {type(self._unwrapped).__name__}. Start the script with "
            "torchrun, wrap the model, and pass the wrapper. For gradients of your own, use gradward.Guard."
        )

    def features(self) -> dict[str, str]:
        """Those that the table of refused combinations knows."""
        return {"not_ddp": type(self._unwrapped).__name__}

    def facts(self) -> ModelFacts:
        module = self._unwrapped if isinstance(self._unwrapped, nn.Module) else nn.Module()
        trained: dict[str, torch.Tensor] = {
            name: p for name, p in module.named_parameters() if p.requires_grad
        }
        return ModelFacts(module=module, parameters=trained)

    def attach(self, mode: JobMode) -> None:
        """Install the hooks that this mode needs, if any."""

    def wraps(self, model: object) -> bool:
        return model is self._unwrapped

    def detach(self) -> None:
        """Called when the model has been wrapped anew, and has another guard."""
