"""Every rule and stage by name, with what each needs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from gradward._core.aggregation.rules import centre, coordinate, distance, spectral, stages, trust

# The least n, given f, the least n of whatever follows in the chain, and the options.
Needs = Callable[[int, int, dict[str, Any]], int]


def _majority(f: int, after: int, options: dict[str, Any]) -> int:
    return max(2 * f + 1, after)


def _any_row(f: int, after: int, options: dict[str, Any]) -> int:
    return max(f + 1, after)


def _radius(f: int, after: int, options: dict[str, Any]) -> int:
    # The default radius is a median, which only a majority keeps honest.
    return (_any_row if "radius" in options else _majority)(f, after, options)


def _krum(f: int, after: int, options: dict[str, Any]) -> int:
    return max(2 * f + 3, int(options.get("m", 1)) + f)


def _bulyan(f: int, after: int, options: dict[str, Any]) -> int:
    return 4 * f + 3


def _groups(f: int, after: int, options: dict[str, Any]) -> int:
    return int(options.get("s", 2)) * (after - 1) + 1


@dataclass(frozen=True)
class RuleInfo:
    """A rule's or stage's function, and what it needs in order to run."""

    apply: Callable[..., Any]
    # What it does first, so that screening for values that are not finite can share that pass.
    first_pass: Literal["columns", "norms", "distances"]
    needs: Needs = _majority
    needs_f: bool = False
    exhaustive: bool = False

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.apply).parameters)[2:]


RULES = {
    "auto": RuleInfo(distance.auto, "distances"),
    "mean": RuleInfo(coordinate.mean, "columns", _any_row),
    "median": RuleInfo(coordinate.median, "columns"),
    "trimmed_mean": RuleInfo(coordinate.trimmed_mean, "columns", needs_f=True),
    "meamed": RuleInfo(coordinate.meamed, "columns", needs_f=True),
    "phocas": RuleInfo(coordinate.phocas, "columns", needs_f=True),
    "krum": RuleInfo(distance.krum, "distances", _krum, needs_f=True),
    "multi_krum": RuleInfo(distance.multi_krum, "distances", _krum, needs_f=True),
    "bulyan": RuleInfo(distance.bulyan, "distances", _bulyan, needs_f=True),
    "monna": RuleInfo(distance.monna, "distances", needs_f=True),
    "geometric_median": RuleInfo(centre.geometric_median, "norms"),
    "centered_clipping": RuleInfo(centre.centered_clipping, "norms"),
    "mda": RuleInfo(spectral.mda, "distances", needs_f=True, exhaustive=True),
    "smea": RuleInfo(spectral.smea, "distances", needs_f=True, exhaustive=True),
    "caf": RuleInfo(spectral.caf, "distances", needs_f=True),
    "dnc": RuleInfo(spectral.dnc, "norms", needs_f=True),
    "signguard": RuleInfo(trust.signguard, "norms"),
    "fltrust": RuleInfo(trust.fltrust, "norms", _any_row),
}

STAGES = {
    "clip": RuleInfo(stages.clip, "norms", _radius),
    "arc": RuleInfo(stages.arc, "norms", needs_f=True),
    "nnm": RuleInfo(stages.nnm, "distances", needs_f=True),
    "bucketing": RuleInfo(stages.bucketing, "norms", _groups),
}

# The least value of each option that is a whole number. The only other option is a radius.
WHOLE_OPTIONS = {"m": 1, "s": 1, "columns": 1, "own": 0, "seed": 0}
