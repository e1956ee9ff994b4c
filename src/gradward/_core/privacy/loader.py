"""Poisson batches of a worker's own samples, for as long as its budget lasts."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from gradward._base.errors import ConfigError
from gradward._core.privacy import randomness
from gradward._core.privacy.registry import is_from_opacus

if TYPE_CHECKING:
    from gradward._core.privacy.mechanism import GaussianMechanism

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
_KEPT_TOO = ("multiprocessing_context", "generator", "persistent_workers")
_MOST_EMPTY_PASSES = 100_000


class PoissonSampler(data.Sampler[list[int]]):
    """Draws Poisson batches from the samples of `loader`. One pass has as many batches as `loader` has."""

    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, data.DataLoader):
            raise ConfigError(f"The third argument must be a torch DataLoader, not {type(loader).__name__}.")
        if is_from_opacus(loader):
            raise ConfigError(
                "Pass the plain DataLoader, not Opacus's. make_private() draws its own batches."
            )
        if isinstance(loader.dataset, data.IterableDataset) or loader.batch_size is None:
            raise ConfigError(
                "Batches are drawn at random by index, so the loader needs a data set with a length and a "
                "batch_size, and no batch_sampler."
            )
        self._samples, count = _samples_of(loader.sampler)
        if not len(self._samples):
            raise ConfigError("The loader has no samples for this worker.")
        self.batch = min(loader.batch_size, count)
        self.rate, self._length = self.batch / count, max(len(loader), 1)
        self.sizes: deque[int] = deque()  # Of the batches that are drawn, and not yet handed out.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        self.sizes.clear()
        for _ in range(self._length):
            chosen = self._samples[randomness.poisson_sample(len(self._samples), self.rate)]
            self.sizes.append(len(chosen))
            # Many models and losses fail on an empty batch. It gets one sample, whose gradient is dropped.
            yield (chosen if len(chosen) else self._samples[:1]).tolist()


def _samples_of(sampler: Any) -> tuple[torch.Tensor, int]:
    """The worker's indices, and a count of them that is the same on all ranks."""
    kind = type(sampler)
    if kind is data.SequentialSampler or (kind is data.RandomSampler and not sampler.replacement):
        return torch.arange(len(sampler.data_source)), len(sampler.data_source)
    if kind is data.SubsetRandomSampler:
        indices = torch.as_tensor(sampler.indices).unique()
        return indices, len(indices)
    if kind is data.DistributedSampler:
        first = copy.copy(sampler)
        first.set_epoch(0)
        # Without the padding, whose samples are other ranks' too.
        own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return torch.tensor(list(first)[:own], dtype=torch.int64), len(first)
    raise ConfigError(
        f"Every sample must have the same chance to be in a batch, which this {kind.__name__} does not "
        "promise. Use no sampler or a DistributedSampler, on a Subset if need be."
    )


class PrivateLoader:
    """The batches for private training, as `make_private` returns them.

    Iterate over it as over the DataLoader. Once the budget allows no more steps, it yields nothing.
    """

    def __init__(self, loader: Any, sampler: PoissonSampler, mechanism: "GaussianMechanism") -> None:
        # For loops that read them. The sampler's `set_epoch` changes nothing.
        self.dataset, self.batch_size, self.sampler = loader.dataset, sampler.batch, loader.sampler
        kept = {name: getattr(loader, name) for name in (*_KEPT, *_KEPT_TOO)}
        self._loader = data.DataLoader(loader.dataset, batch_sampler=sampler, **kept)
        self._sampler, self._mechanism, self._account = sampler, mechanism, mechanism.account
        self._passes = self._empty_passes = 0

    def __repr__(self) -> str:
        settings = self._account.settings
        return (
            f"<gradward private loader: epsilon {self.epsilon:.3g} of {settings.epsilon:g} at delta "
            f"{settings.delta:g}, {self.steps_left:,} steps left>"
        )

    @property
    def epsilon(self) -> float:
        """What this worker has spent, earlier runs on its ledger included."""
        return self._account.epsilon

    @property
    def steps_left(self) -> int:
        """After `protect`, the least of all ranks."""
        return self._account.steps_left

    @property
    def noise_multiplier(self) -> float:
        return self._account.settings.noise_multiplier

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        account = self._account
        if not account.steps_left:
            self._empty_passes += 1
            if self._empty_passes > _MOST_EMPTY_PASSES:
                raise ConfigError(f"{account.ending} End the loop when loader.steps_left is 0.")
        self._passes = this = self._passes + 1
        batches: Iterator[Any] = iter(self._loader if account.steps_left else ())
        for _ in range(len(self)):
            if not account.steps_left:
                account.warn("spent", f"{account.ending} The loader yields nothing from now on.")
                return
            if this != self._passes:  # Its sizes are another pass's by now.
                raise ConfigError("A private loader allows one pass at a time. Evaluate with the plain one.")
            batch = next(batches)
            self._mechanism.batch = [self._sampler.sizes.popleft()]
            yield batch
