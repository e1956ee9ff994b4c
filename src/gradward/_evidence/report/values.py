"""Reads values safely from a record, whatever it holds, and formats them for the report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gradward._base.events import Worker
from gradward._base.text import printable

MOST_WORKERS = 16_384
FOREVER = 2**53  # Beyond any step, and still exact in a script's numbers.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LARGEST = 1e300  # Sums and differences of such values stay finite.
_YEAR_3000 = 32_503_680_000


def text(value: object, limit: int = 400) -> str:
    """At most `limit` characters, with those that steer a terminal or the text's direction spelt out."""
    if not isinstance(value, str | int | float):
        return ""
    shown = printable(str(value)[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def whole(value: object) -> int:
    return min(max(value, 0), FOREVER - 1) if type(value) is int else 0


def number(value: object) -> float | None:
    if type(value) is float and not math.isfinite(value):
        return value
    if type(value) is float or type(value) is int:
        return float(min(max(value, -_LARGEST), _LARGEST))
    return _NOT_FINITE.get(value) if isinstance(value, str) else None


def mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> Sequence[Any]:
    return value if isinstance(value, list) else ()


def workers(value: object) -> tuple[Worker, ...]:
    return tuple(worker for worker in sequence(value)[:MOST_WORKERS] if type(worker) in (int, str))


class FormerWorker(NamedTuple):
    """A worker that the latest attempt lacks. Its rank may be another's now."""

    worker: Worker
    attempt: int


def label(worker: Worker | FormerWorker, limit: int = 40) -> str:
    """Names are quoted, so that one cannot pass for a part of the sentence around it."""
    if isinstance(worker, FormerWorker):
        return f"{label(worker.worker, limit)} of attempt {worker.attempt}"
    return f"“{text(worker, limit)}”" if isinstance(worker, str) else text(worker, limit)


def fit_names(names: Iterable[str], room: int = 60) -> str:
    """'a, b and 3 more': as many different names as fit into `room` characters, and at least one."""
    distinct = list(dict.fromkeys(names))
    shown = distinct[:1]
    for name in distinct[1:]:
        if sum(len(other) + 2 for other in shown) + len(name) > room:
            shown.append(f"{len(distinct) - len(shown):,} more")
            break
        shown.append(name)
    return " and ".join([", ".join(shown[:-1]), shown[-1]]) if len(shown) > 1 else "".join(shown)


def name_workers(who: Iterable[Worker | FormerWorker], room: int = 60) -> str:
    """'worker 3', or 'workers 3 and 5'."""
    distinct = list(dict.fromkeys(who))
    return f"worker{'s' * (len(distinct) != 1)} {fit_names(map(label, distinct), room)}"


def capitalized(words: str) -> str:
    return words[:1].upper() + words[1:]


def format_number(value: float) -> str:
    if 1e3 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("nan", "NaN")


def format_time(seconds: float | None) -> str:
    if seconds is None or not 0 < seconds < _YEAR_3000:
        return ""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
