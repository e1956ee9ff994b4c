"""The defence itself: screens rows, applies the rule, weighs evidence and keeps the roster."""

from gradward._core.guard.guard import Guard

__all__ = ["Guard"]
