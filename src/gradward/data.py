"""Defences against data poisoning: `scan` a data set before training, and check samples as they load."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradward._data.intake.checked_dataset import CheckedDataset
    from gradward._data.intake.sampler import KeyedSampler
    from gradward._data.intake.signed_folder import SignedFolder
    from gradward._data.intake.specs import ImageSpec, LabelSpec, TensorSpec, TextSpec
    from gradward._data.scanner import scan

__all__ = [
    "CheckedDataset",
    "ImageSpec",
    "KeyedSampler",
    "LabelSpec",
    "SignedFolder",
    "TensorSpec",
    "TextSpec",
    "scan",
]

# The wrapper needs torch and the scan needs scikit-learn. Each takes seconds to import.
_HOMES = {
    "CheckedDataset": "_data.intake.checked_dataset",
    "KeyedSampler": "_data.intake.sampler",
    "SignedFolder": "_data.intake.signed_folder",
    "scan": "_data.scanner",
    **dict.fromkeys(("ImageSpec", "LabelSpec", "TensorSpec", "TextSpec"), "_data.intake.specs"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradward.data' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"gradward.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
