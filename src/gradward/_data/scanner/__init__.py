"""Reads a data set in any common form, tests it, and reports what is wrong with which sample."""

from gradward._data.scanner.findings import Backdoor, Finding
from gradward._data.scanner.pipeline import scan
from gradward._data.scanner.result import Scan

__all__ = ["Backdoor", "Finding", "Scan", "scan"]
