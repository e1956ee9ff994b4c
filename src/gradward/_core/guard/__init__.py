"""The guard, which turns each step's gradients into one update and decides which workers are bad.

`guard` owns a step, `engine` goes through its phases, `policy` gives the verdicts that `roster` keeps, and
`monitor` and `recorder` report them.
"""

from gradward._core.guard.guard import Guard

__all__ = ["Guard"]
