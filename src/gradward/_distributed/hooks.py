"""Something of ours that lives inside the user's model, which must stay free to be copied and saved."""

import functools
from collections.abc import Callable
from typing import Any


class MethodPatch:
    """Replaces one method of one object. In a copy or a pickle, the class's own method is back."""

    def __init__(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._stock, self._function = functools.partial(getattr(type(owner), name), owner), function
        setattr(owner, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """`function` gets the stock method as its first argument."""
        return self._function(self._stock, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._stock.func, *self._stock.args)
