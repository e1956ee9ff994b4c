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
class Entry:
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
    "auto": Entry(distance.auto, "distances"),
    "mean": Entry(coordinate.mean, "columns", _any_row),
    "median": Entry(coordinate.median, "columns"),
    "trimmed_mean": Entry(coordinate.trimmed_mean, "columns", needs_f=True),
    "meamed": Entry(coordinate.meamed, "columns", needs_f=True),
    "phocas": Entry(coordinate.phocas, "columns", needs_f=True),
    "krum": Entry(distance.krum, "distances", _krum, needs_f=True),
    "multi_krum": Entry(distance.multi_krum, "distances", _krum, needs_f=True),
    "bulyan": Entry(distance.bulyan, "distances", _bulyan, needs_f=True),
    "monna": Entry(distance.monna, "distances", needs_f=True),
    "geometric_median": Entry(centre.geometric_median, "norms"),
    "centered_clipping": Entry(centre.centered_clipping, "norms"),
    "mda": Entry(spectral.mda, "distances", needs_f=True, exhaustive=True),
    "smea": Entry(spectral.smea, "distances", needs_f=True, exhaustive=True),
    "caf": Entry(spectral.caf, "distances", needs_f=True),
    "dnc": Entry(spectral.dnc, "norms", needs_f=True),
    "signguard": Entry(trust.signguard, "norms"),
    "fltrust": Entry(trust.fltrust, "norms", _any_row),
}

STAGES = {
    "clip": Entry(stages.clip, "norms", _radius),
    "arc": Entry(stages.arc, "norms", needs_f=True),
    "nnm": Entry(stages.nnm, "distances", needs_f=True),
    "bucketing": Entry(stages.bucketing, "norms", _groups),
}

# The least value of each option that is a whole number. The only other option is a radius.
WHOLE_OPTIONS = {"m": 1, "s": 1, "columns": 1, "own": 0, "seed": 0}
