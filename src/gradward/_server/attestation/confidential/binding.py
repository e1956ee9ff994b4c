"""What a worker has its hardware sign, which ties the evidence to one challenge, one key and one session."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MOST_GPUS, MOST_AUTHORITIES = 8, 64
_COVERED = ("kind", "authorities", "gpus", "code", "packages")


@dataclass(frozen=True)
class Binding:
    """The server's nonce, the digest of the worker's TLS key, and its session's token."""

    nonce: bytes = field(repr=False)
    holder: bytes
    token: str = field(repr=False)

    @property
    def worker(self) -> bytes:
        """The first half of the report data. It stands alone, so that a refusal can say whose it is not."""
        return _digest("worker", self.holder.hex())

    @property
    def gpu_nonce(self) -> bytes:
        return _digest("gpu", self.nonce.hex(), self.holder.hex(), self.token)

    def report_data(self, evidence: Mapping[str, Any]) -> bytes:
        """The 64 bytes that the processor signs. They cover the rest of `evidence`, such as GPUs' reports."""
        covered = [evidence.get(key) for key in _COVERED]
        return self.worker + _digest("session", self.nonce.hex(), self.token, *covered)


def _digest(purpose: str, *values: object) -> bytes:
    return hashlib.sha256(json.dumps([f"gradward {purpose} 1", *values], sort_keys=True).encode()).digest()
