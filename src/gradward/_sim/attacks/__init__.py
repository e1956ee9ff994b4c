"""Byzantine and data-poisoning attacks on distributed training, for the demo, the arena and the tests.

In the docstrings, mu and sigma are the mean and standard deviation of the honest gradients, by coordinate.
"""

from gradward._sim.attacks.base import Attack, LocalStep, Tactic, TextTrigger, Trigger, View, stamp_corner
from gradward._sim.attacks.catalogue import ARENA_ATTACKS, ATTACKS, make_attack

__all__ = [
    "ARENA_ATTACKS",
    "ATTACKS",
    "Attack",
    "LocalStep",
    "Tactic",
    "TextTrigger",
    "Trigger",
    "View",
    "make_attack",
    "stamp_corner",
]
