"""The tamper-evident audit log: hash-chained, signed records, and their verification.

docs/audit.md gives the format. Nothing here imports torch.
"""
