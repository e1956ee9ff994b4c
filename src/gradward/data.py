"""Defences against data poisoning: `scan` a data set before training, and check samples as they load."""

from typing import TYPE_CHECKING

from gradward import _data

if TYPE_CHECKING:
    from gradward._data import (
        CheckedDataset,
        ImageSpec,
        KeyedSampler,
        LabelSpec,
        SignedFolder,
        TensorSpec,
        TextSpec,
        apply_exclusions,
        scan,
    )

__all__ = [
    "CheckedDataset",
    "ImageSpec",
    "KeyedSampler",
    "LabelSpec",
    "SignedFolder",
    "TensorSpec",
    "TextSpec",
    "apply_exclusions",
    "scan",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The wrapper needs torch and the scan needs scikit-learn, so each is imported on first use."""
        if name not in __all__:
            raise AttributeError(f"module 'gradward.data' has no attribute {name!r}")
        return getattr(_data, name)


def __dir__() -> list[str]:
    return list(__all__)
