"""What a rank knows of its own batches: where they come from, their tokens, and the parameters they reach.

No gradient's values can fake any of it, so it may excuse a rank for being different.
"""

import gc
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from gradward._base.torch_compat import LOADER_ITERATOR, reads_with
from gradward._core import BATCH_FIELDS, REACHED, SOURCE, TOKENS, Source, Value

_IGNORED_LABEL = -100  # That of torch's and Transformers' cross-entropy.
_LOOK_EVERY = 10  # Steps, at the most: a look goes through all of the process's objects.


class Batches:
    """Makes this rank's line of `StepInputs.batches`. Unless given a loader, it finds the one in use."""

    def __init__(self, loader: object, private: bool) -> None:
        self._source = None if loader is None else source_of(loader)
        self._given, self._private = loader is not None, private
        self._iterators: list[weakref.ref[Any]] = []
        self._looked = 0
        self._tokens: Value | None = None  # As the script or its trainer has given them,
        self._counted: Value | None = None  # and as the model's inputs show them.
        self.reached: set[int] = set()  # Positions among the parameters.

    def add_tokens(self, count: Value) -> None:
        self._tokens = count if self._tokens is None else self._tokens + count

    def note_inputs(self, inputs: object) -> None:
        if (count := count_tokens(inputs)) is not None:
            self._counted = count if self._counted is None else self._counted + count

    def take(self, step: int, has_suspect: bool, device: torch.device) -> torch.Tensor:
        """The line for this backward pass. It waits for no device."""
        ended = not any(reference() for reference in self._iterators)
        # The script may have moved on to other data, which matters only once somebody is suspect.
        if self._source is None or (has_suspect and ended and step >= self._looked + _LOOK_EVERY):
            self._look(step)
        line = torch.zeros(BATCH_FIELDS, dtype=torch.float64, device=device)
        line[SOURCE : SOURCE + 1].fill_(int(self._source or 0))
        tokens = self._counted if self._tokens is None else self._tokens
        if not self._private:  # These depend on the samples, and have no noise.
            line[REACHED : REACHED + 1].fill_(zlib.crc32(repr(sorted(self.reached)).encode()))
            line[TOKENS : TOKENS + 1].add_(
                tokens.to(device) if isinstance(tokens, torch.Tensor) else tokens or 0
            )
        self._tokens, self._counted, self.reached = None, None, set()
        return line

    def _look(self, step: int) -> None:
        """Only loaders that are being read count, so that one for validation is not taken for the job's."""
        if self._given:
            return
        kinds = [LOADER_ITERATOR]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # Not gc.get_objects(): holding a tuple that another thread is still building breaks that thread.
        found = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), LOADER_ITERATOR)]
        reading = [(each, parts) for each in found if (parts := reads_with(each))]
        sources = {_source(*parts) for _, parts in reading}
        self._source = Source.OWN if Source.OWN in sources else min(sources, default=Source.UNKNOWN)
        self._iterators, self._looked = [weakref.ref(each) for each, _ in reading], step


def source_of(loader: object) -> Source:
    """Of a `DataLoader` or a sampler. Anything else that yields batches is a stream."""
    if isinstance(loader, DataLoader):
        return _source(
            loader.dataset, loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
    return _source(None, loader) if isinstance(loader, torch.utils.data.Sampler) else Source.OWN


def _source(dataset: object, sampler: Any) -> Source:
    if isinstance(dataset, IterableDataset):
        return Source.OWN
    dealt = False
    while type(sampler).__name__ in ("BatchSampler", "BatchSamplerShard", "SkipBatchSampler"):
        dealt |= getattr(sampler, "num_processes", 1) > 1  # Accelerate deals out one sampler's batches.
        sampler = getattr(sampler, "batch_sampler", None) or sampler.sampler
    if type(sampler).__name__ == "KeyedSampler" and type(sampler).__module__.startswith("gradward."):
        return Source.POOL if sampler.num_replicas > 1 else Source.UNKNOWN
    # A subclass with an order of its own may sort by length or by domain.
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        return Source.POOL if sampler.shuffle and sampler.num_replicas > 1 else Source.UNKNOWN
    if isinstance(sampler, RandomSampler):
        return Source.POOL if dealt else Source.UNKNOWN
    return Source.OWN if isinstance(sampler, SequentialSampler) and not dealt else Source.UNKNOWN


def count_tokens(inputs: object) -> torch.Tensor | None:
    """The tokens behind a batch's loss, if it is a mapping as Transformers' models take."""
    if not isinstance(inputs, Mapping):
        return None
    labels, mask = inputs.get("labels"), inputs.get("attention_mask")
    if type(labels) is torch.Tensor and not labels.is_floating_point():
        return (labels != _IGNORED_LABEL).sum()
    return mask.count_nonzero() if type(mask) is torch.Tensor and mask.ndim == 2 else None
