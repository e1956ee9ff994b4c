"""Ways into a trainer that survive pickling, which is how it reaches spawned processes."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def package_of(value: object, class_name: str) -> str | None:
    """The package that defines the most basic class of that name among those of `value`."""
    kinds = (kind for kind in reversed(type(value).__mro__) if kind.__name__ == class_name)
    return next((kind.__module__.partition(".")[0] for kind in kinds), None)


class PicklableCallback:
    """A callback's methods, without the trainer's base class, which is joined to them at run time."""

    _recipe: tuple[type, str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return blank_callback, self._recipe, vars(self)


def blank_callback(hooks: type, module: str, base: str) -> Any:
    """An instance of `hooks` that is also one of `module.base`, and has no attributes yet."""
    return object.__new__(_joined(hooks, module, base))


@functools.cache
def _joined(hooks: type, module: str, base: str) -> type:
    bases = hooks, getattr(importlib.import_module(module), base)
    return type("GradwardCallback", bases, {"_recipe": (hooks, module, base)})


def intercept(owner: object, name: str, function: Callable[..., Any]) -> None:
    """Send calls of one object's method to `function`, which gets that method as its first argument."""
    stock = vars(owner).get(name) or functools.partial(getattr(type(owner), name), owner)
    setattr(owner, name, functools.partial(function, stock))
