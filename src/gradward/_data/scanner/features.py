"""Features from a model: given as an array, or computed batch by batch as the samples go by."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.scanner.arrays import as_array, is_tensor, numbers
from gradward._data.scanner.source import Item

_BATCH = 64


class Features:
    def __init__(
        self, count: int, model: Callable[[list[Item]], Any] | None = None, given: Any = None
    ) -> None:
        self._count, self._model = count, model
        self._waiting: dict[int, Item] = {}
        self._seen: list[int] = []
        self._rows = None if model else _matrix(given, count)

    def add(self, place: int, item: Item) -> None:
        self._seen.append(place)
        if self._model:
            self._waiting[place] = item
            if len(self._waiting) == _BATCH:
                self._flush()

    def finish(self) -> dict[int, str]:
        """The places whose features cannot be used, and why."""
        self._flush()
        if self._rows is None:
            return {}
        finite = np.asarray(np.isfinite(self._rows).all(axis=1))
        return {place: "Its features are NaN or infinite." for place in self._seen if not finite[place]}

    def of(self, places: Sequence[int]) -> NDArray[np.float32] | None:
        return self._rows if self._rows is None or len(places) == self._count else self._rows[list(places)]

    def _flush(self) -> None:
        if not (self._model and self._waiting):
            return
        rows = _matrix(self._model(list(self._waiting.values())), len(self._waiting))
        if self._rows is None:
            self._rows = np.zeros((self._count, rows.shape[1]), np.float32)
        if rows.shape[1] != self._rows.shape[1]:
            raise ConfigError(
                f"features gave {self._rows.shape[1]:,} values a sample, then {rows.shape[1]:,}. "
                "Pool them to one width."
            )
        self._rows[list(self._waiting)] = rows
        self._waiting.clear()


def _matrix(given: Any, count: int) -> NDArray[np.float32]:
    try:
        rows = numbers(given)
    except ArtefactError:
        raise ConfigError(f"features must give an array or a tensor, not a {type(given).__name__}.") from None
    if rows.shape[:1] != (count,) or not rows.size:
        raise ConfigError(f"features must have one row for each of {count:,} samples, not {rows.shape}.")
    with np.errstate(over="ignore"):
        return rows.reshape(count, -1).astype(np.float32, copy=False)


def over_batches(function: Callable[[Any], Any], tensors: bool) -> Callable[[list[Item]], Any]:
    """Arrays of one shape are stacked, as tensors if that is what the data or the model has."""

    def call(items: list[Item]) -> Any:
        batch: Any = [item.value if item.given is None else item.given for item in items]
        if all(isinstance(each, np.ndarray | list) or is_tensor(each) for each in batch):
            arrays = [as_array(each) for each in batch]
            batch = np.stack(arrays) if len({each.shape for each in arrays}) == 1 else arrays
        if "torch" not in sys.modules:
            return function(batch)
        import torch

        module = function if isinstance(function, torch.nn.Module) else None
        if isinstance(batch, np.ndarray) and (tensors or module is not None):
            batch = torch.from_numpy(batch)
            if module is not None and (weight := next(module.parameters(), None)) is not None:
                batch = batch.to(weight.device, weight.dtype if batch.is_floating_point() else None)
        with torch.no_grad(), _evaluating(module):
            try:
                return function(batch)
            except (AttributeError, RuntimeError, TypeError) as error:
                if module is None:
                    raise
                raise _misfit(batch, error) from error

    return call


def _misfit(batch: Any, error: Exception) -> ConfigError:
    if is_tensor(batch):
        given = f"a {batch.dtype} tensor of shape {tuple(batch.shape)}"
    else:
        given = f"a list of {type(batch[0]).__name__} objects"
    return ConfigError(
        f"The model failed on {given}: {printable(str(error)[:200]).rstrip('.')}. Scan a dataset that "
        "gives what the model takes, or give as `features` a function that prepares the batch."
    )


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Or dropout would blur the features, and the suspect data would move BatchNorm's statistics."""
    modes = {} if module is None else {part: part.training for part in module.modules()}
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
