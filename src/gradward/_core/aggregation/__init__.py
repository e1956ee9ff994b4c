"""Robust aggregation: pure rules over rows, the same whole or sharded."""

from gradward._core.aggregation.aggregate import aggregate
from gradward._core.aggregation.rule import Rule

__all__ = ["Rule", "aggregate"]
