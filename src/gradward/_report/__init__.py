"""A run's audit logs as one page that a person can read. Nothing here imports torch."""

from gradward._report.writing import Report, write_report

__all__ = ["Report", "write_report"]
