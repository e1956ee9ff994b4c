"""Reads a data set in any common form, tests it, and reports what is wrong with which sample."""

from gradward._scan.findings import Backdoor, Finding
from gradward._scan.result import Scan
from gradward._scan.scanning import scan

__all__ = ["Backdoor", "Finding", "Scan", "scan"]
