"""Robust medians of the nodes' metrics. A minority can neither add one, remove one, nor move it far."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import MetricRecord, RecordDict

_LOSSES = ("train_loss", "loss")


def median_metrics(contents: Sequence[RecordDict], count_key: str) -> dict[str, MetricRecord]:
    """The lower median of each metric that most of `contents` have, by the name of its record."""
    sent = [
        {
            (name, key, len(value) if isinstance(value, list) else None): value
            for name, record in content.metric_records.items()
            for key, value in record.items()
        }
        for content in contents
    ]
    records: dict[str, MetricRecord] = {}
    for form, senders in Counter(form for each in sent for form in each).items():
        if 2 * senders > len(sent):
            name, key, length = form
            given: list[Any] = [each[form] for each in sent if form in each]
            records.setdefault(name, MetricRecord())[key] = (
                _median(given, len(sent))
                if length is None
                else _alike([_median(column, len(sent)) for column in zip(*given, strict=True)])
            )
    records = records or {"metrics": MetricRecord()}
    for record in records.values():  # The strategy divides the one reply's count by itself.
        count = record.get(count_key, 0)
        record[count_key] = count if not isinstance(count, list) and 0 < count < math.inf else 1
    return records


def training_loss(content: RecordDict) -> float | None:
    found = (record.get(key) for key in _LOSSES for record in content.metric_records.values())
    return next((float(_bounded(value)) for value in found if isinstance(value, int | float)), None)


def relative_counts(answers: Mapping[str, RecordDict], count_key: str) -> dict[str, float]:
    """Each node's count of samples, as it reports it, over the median count."""
    counts = {
        node: float(min(count, sys.float_info.max))
        for node, content in answers.items()
        for record in content.metric_records.values()
        if isinstance(count := record.get(count_key), int | float) and 0 < count < math.inf
    }
    typical = statistics.median_low(counts.values() or [0])
    return {node: count / typical for node, count in counts.items()}


def _median(values: Sequence[float], voters: int) -> float:
    """NaN and missing values sort last: among the senders alone, the bad might be the majority."""
    numbers = sorted(_bounded(value) for value in values if value == value)
    return numbers[(voters - 1) // 2] if 2 * len(numbers) >= voters else math.nan


def _alike(values: list[float]) -> list[float]:
    """Flower refuses a list that mixes whole numbers and floats."""
    return values if all(isinstance(value, int) for value in values) else list(map(float, values))


def _bounded(value: float) -> float:
    """A whole number may be too large to be a float."""
    return math.inf if value > sys.float_info.max else -math.inf if value < -sys.float_info.max else value
