"""The tamper-evident audit log. docs/audit.md gives the format. Nothing here imports torch."""

from gradward._audit.files import log_name
from gradward._audit.lines import Keeper
from gradward._audit.log import AuditLog
from gradward._audit.reading import read
from gradward._audit.results import LogResult, Problem, Verification
from gradward._audit.verification import verify

__all__ = ["AuditLog", "Keeper", "LogResult", "Problem", "Verification", "log_name", "read", "verify"]
