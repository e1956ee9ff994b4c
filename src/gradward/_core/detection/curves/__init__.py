"""Alarms on a job's training loss and validation metric."""

from gradward._core.detection.curves.watch import Alarm, LossWatch, MetricWatch

__all__ = ["Alarm", "LossWatch", "MetricWatch"]
