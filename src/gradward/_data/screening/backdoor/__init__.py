"""Finds samples that share a planted trigger, without being told the class, the rate or the trigger."""

from gradward._data.screening.backdoor.search import find_backdoors

__all__ = ["find_backdoors"]
