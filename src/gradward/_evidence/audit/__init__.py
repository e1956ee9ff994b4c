"""The tamper-evident audit log: hash-chained, signed records, and their verification.

docs/audit.md gives the format. Nothing here imports torch.
"""

from gradward._evidence.audit.files import log_name
from gradward._evidence.audit.lines import WriterIdentity
from gradward._evidence.audit.log import AuditLog
from gradward._evidence.audit.results import LogResult, Problem, Verification
from gradward._evidence.audit.rotation import read
from gradward._evidence.audit.verification import verify

__all__ = ["AuditLog", "LogResult", "Problem", "Verification", "WriterIdentity", "log_name", "read", "verify"]
