"""What a rank knows of its own batches: where they come from, their tokens, and the parameters they reach.

No gradient's values can fake any of it, so it may excuse a rank for being different.
"""

import gc
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from gradward._base.torch_compat import LOADER_ITERATOR, batches_yielded, reads_with
from gradward._core import BATCH_FIELDS, REACHED, SAMPLES, SOURCE, TOKENS, Source, Value

_IGNORED_LABEL = -100  # That of torch's and Transformers' cross-entropy.
# A search goes through all of the process's objects. So while no loader is known to be in use, the steps
# between searches grow by this factor, or are this many if somebody is suspect.
_BACKOFF, _SUSPECT_PAUSE = 4, 10
_IDLE = 3  # An iterator that has not advanced for this many steps is not what the job trains on.


class Batches:
    """Makes this rank's line of `StepInputs.batches`. Unless given a loader, it finds the one in use."""

    def __init__(self, loader: object, private: bool, traced: bool = False) -> None:
        """`traced` says that `samples_of` will be asked, which needs the loader's iterator."""
        self._finder, self._given = _LoaderFinder() if loader is None or traced else None, loader is not None
        self._source, self._private = Source.UNKNOWN if loader is None else source_of(loader), private
        self._samples = _count_samples(getattr(loader, "dataset", None))
        self._step: int | None = None
        self._tokens: Value | None = None  # As the script or its trainer has given them,
        self._counted: Value | None = None  # and as the model's inputs show them.
        self.reached: set[int] = set()  # Positions among the parameters.

    @property
    def tokens(self) -> Value | None:
        """Those behind this backward pass, as far as they are known by now."""
        return self._counted if self._tokens is None else self._tokens

    def add_tokens(self, count: Value) -> None:
        self._tokens = count if self._tokens is None else self._tokens + count

    def note_inputs(self, arguments: Iterable[object], keywords: object) -> None:
        """Count the tokens in a call of the model, if it is one for training."""
        if torch.is_grad_enabled() and (count := count_tokens(keywords, *arguments)) is not None:
            self._counted = count if self._counted is None else self._counted + count

    def samples_of(self, rank: int, ranks: int, step: int) -> list[int] | None:
        """The indices that a rank was dealt at a step, if the job's loader has a `KeyedSampler`."""
        reader = self._finder.current if self._finder else None
        if not reader or not reader.pace or reader.batches is None or (batches := reader.batches()) is None:
            return None
        sampler: Any = batches.sampler
        if not _is_keyed(sampler) or sampler.num_replicas != ranks:
            return None
        terms = {"batch_size": batches.batch_size, "accumulate": reader.pace, "drop_last": batches.drop_last}
        return list(sampler.seen(rank, step, **terms))

    def take(self, step: int, has_suspect: bool, device: torch.device) -> torch.Tensor:
        """The line for this backward pass. It waits for no device."""
        if self._finder is not None and step != self._step:
            source, self._step = self._finder.follow(has_suspect), step
            if not self._given:
                self._source, self._samples = source, self._finder.samples
        line = torch.zeros(BATCH_FIELDS, dtype=torch.float64, device=device)
        line[SOURCE : SOURCE + 1].fill_(int(self._source))
        tokens = self.tokens
        if not self._private:  # These depend on the samples, and have no noise.
            line[SAMPLES : SAMPLES + 1].fill_(self._samples)
            line[REACHED : REACHED + 1].fill_(zlib.crc32(repr(sorted(self.reached)).encode()))
            if isinstance(tokens, torch.Tensor):  # Copying one from the CPU would wait for the device.
                tokens = float(tokens) if tokens.is_cpu else tokens.to(device)
            line[TOKENS : TOKENS + 1].add_(0 if tokens is None else tokens)
        self._tokens, self._counted, self.reached = None, None, set()
        return line


@dataclass
class _Reader:
    """A `DataLoader`'s iterator, and for how many steps running it has advanced, or has not."""

    iterator: weakref.ref[Any]
    source: Source
    samples: int
    yielded: int
    batches: weakref.ref[BatchSampler] | None  # The loader's, which outlives the iterator.
    pace: int = 0  # The most batches that it has yielded for one step, if that is known.
    active: int = 1
    idle: int = 0

    @classmethod
    def of(cls, iterator: Any, yielded: int) -> Self:
        dataset, sampler = reads_with(iterator)
        batches = weakref.ref(sampler) if type(sampler) is BatchSampler else None
        return cls(
            weakref.ref(iterator), _source(dataset, sampler), _count_samples(dataset), yielded, batches
        )

    def follow(self) -> None:
        if (iterator := self.iterator()) is None:
            self.active = 0
            return
        before, self.yielded = self.yielded, batches_yielded(iterator)
        self.pace = max(self.pace, self.yielded - before)
        self.active, self.idle = (0, self.idle + 1) if self.yielded == before else (self.active + 1, 0)


class _LoaderFinder:
    """Finds the loader that the job trains on: the one that advances step after step.

    The iterator of one for validation may live as long, as it does with `persistent_workers`.
    """

    def __init__(self) -> None:
        self._readers: list[_Reader] = []
        self._source = Source.UNKNOWN
        self.samples = self._waited = self._pause = 0
        self.current: _Reader | None = None  # The latest that was taken for the job's.

    def follow(self, has_suspect: bool) -> Source:
        """Call it once in each step. Between searches, a new epoch is taken to be like the last."""
        self._waited += 1
        for reader in self._readers:
            reader.follow()
        if steady := {each.source for each in self._readers if each.active > 1}:
            self._source = _least_alike(steady)
        elif self._waited >= (min(self._pause, _SUSPECT_PAUSE) if has_suspect else self._pause):
            if self._waited >= self._pause:
                self._pause = _BACKOFF * self._pause or 1
            self._search()
        elif self._source == Source.POOL and all(each.idle >= _IDLE for each in self._readers):
            self._source = Source.UNKNOWN
        # Ranks may find a new loader at different steps, so the last count stands until then.
        if active := [each for each in self._readers if each.source == self._source and each.active]:
            now, before = max(active, key=lambda each: (each.active, each.samples)), self.current
            if before is None and self._pause <= 1:  # All that it has yielded was for the job's first step.
                now.pace = now.pace or now.yielded
            elif before is not None and before.batches is now.batches:  # A new epoch of the same loader.
                now.pace = max(now.pace, before.pace)
            self.current, self.samples = now, now.samples
        return self._source

    def _search(self) -> None:
        kinds = [LOADER_ITERATOR]
        for kind in kinds:
            kinds += kind.__subclasses__()
        known = {id(each.iterator()): each for each in self._readers}
        # Not gc.get_objects(): holding a tuple that another thread is still building breaks that thread.
        self._readers = [
            known.get(id(each)) or _Reader.of(each, yielded)
            for each in gc.get_referrers(*kinds)
            if issubclass(type(each), LOADER_ITERATOR) and (yielded := batches_yielded(each))
        ]
        sources, self._waited = {each.source for each in self._readers if each.idle < _IDLE}, 0
        if self._source not in sources:  # Otherwise the next step shows which of them is the job's.
            self._source = _least_alike(sources)


def _count_samples(dataset: object) -> int:
    return len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else 0


def _least_alike(sources: set[Source]) -> Source:
    return Source.OWN if Source.OWN in sources else min(sources, default=Source.UNKNOWN)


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
    if _is_keyed(sampler):
        return Source.POOL if sampler.num_replicas > 1 else Source.UNKNOWN
    # A subclass with an order of its own may sort by length or by domain.
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        return Source.POOL if sampler.shuffle and sampler.num_replicas > 1 else Source.UNKNOWN
    if isinstance(sampler, RandomSampler):
        return Source.POOL if dealt else Source.UNKNOWN
    return Source.OWN if isinstance(sampler, SequentialSampler) and not dealt else Source.UNKNOWN


def _is_keyed(sampler: object) -> bool:
    return type(sampler).__name__ == "KeyedSampler" and type(sampler).__module__.startswith("gradward.")


def count_tokens(*arguments: object) -> torch.Tensor | None:
    """The tokens behind a loss, from the first argument that is a batch as Transformers' models take."""
    for batch in (each for each in arguments if isinstance(each, Mapping)):
        labels, mask = batch.get("labels"), batch.get("attention_mask")
        if type(labels) is torch.Tensor and not labels.is_floating_point():
            return (labels != _IGNORED_LABEL).sum()
        if type(mask) is torch.Tensor and mask.ndim == 2:
            return mask.count_nonzero()
    return None
