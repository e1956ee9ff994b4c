"""Robust aggregation: pure rules over rows, the same whole or sharded."""

from gradward._aggregation.aggregate import aggregate
from gradward._aggregation.rule import Rule

__all__ = ["Rule", "aggregate"]
