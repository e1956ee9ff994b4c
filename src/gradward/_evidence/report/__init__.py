"""A run's audit logs as one page that a person can read. Nothing here imports torch."""

from gradward._evidence.report.writing import Report, destination, write_report

__all__ = ["Report", "destination", "write_report"]
