"""State that can be saved as plain numbers under fixed keys."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Self

from gradward._base.errors import ArtefactError

# Values are cut to this size, so that their squares stay finite.
LARGEST = 1e100


@dataclass
class Record:
    """Its fields are floats, flags, counts that are never negative, and other records."""

    def state(self) -> dict[str, float]:
        return {
            key: float(getattr(owner, name)) if kind is float else int(getattr(owner, name))
            for key, owner, name, kind in self._leaves()
        }

    @classmethod
    def restored(cls, state: Mapping[str, float]) -> Self:
        fresh = cls()
        if not isinstance(state, Mapping) or set(state) != set(fresh.state()):
            raise ArtefactError(f"This is not the saved state of a {cls.__name__}: its keys differ.")
        for key, owner, name, kind in fresh._leaves():
            if not _fits(state[key], kind):
                raise ArtefactError(f"The saved state of a {cls.__name__} is damaged at {key!r}.")
            setattr(owner, name, kind(state[key]))
        return fresh

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, "Record", str, type]]:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Record):
                yield from value._leaves(f"{prefix}{field.name}_")
            else:
                yield prefix + field.name, self, field.name, type(field.default)


def _fits(value: object, kind: type) -> bool:
    if not isinstance(value, int | float) or not abs(value) <= LARGEST**2.5:
        return False
    return kind is float or (value == math.floor(value) and 0 <= value <= (1 if kind is bool else 2**63))
