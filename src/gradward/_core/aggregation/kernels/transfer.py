"""Small arrays on their way to the device."""

from typing import Any

import torch
from numpy.typing import NDArray


def to_device(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy on `device`. From pageable memory, the host would wait for all the work queued before it."""
    tensor = torch.tensor(values, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
