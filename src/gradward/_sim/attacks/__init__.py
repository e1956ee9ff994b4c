"""Attacks on distributed training, for the demo, the arena and the tests."""

from gradward._sim.attacks.base import Attack, Tactic, View
from gradward._sim.attacks.catalogue import ATTACKS, make_attack
from gradward._sim.attacks.trigger import Trigger, stamp_corner

__all__ = ["ATTACKS", "Attack", "Tactic", "Trigger", "View", "make_attack", "stamp_corner"]
