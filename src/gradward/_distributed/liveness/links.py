"""What a process group's backend can tell about its connections."""

import contextlib
import re
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradward._base.errors import GradwardError
from gradward._distributed.exchange import Exchange

# Gloo raises a bare RuntimeError, which starts with the path of its source file.
_BROKEN = re.compile(r"gloo[/\\]transport|pair closure|nccl (error|communicator)", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_UNUSED_TAG = 0x67726164


def is_broken_link(error: BaseException) -> bool:
    if isinstance(error, GradwardError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or bool(_BROKEN.search(str(error)))


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(str(error)))


class Links:
    def __init__(self, exchange: Exchange) -> None:
        self._backend = exchange.backend
        self.can_probe = type(self._backend).__name__ == "ProcessGroupGloo"
        self._peers = [rank for rank in range(exchange.size) if rank != exchange.rank and self.can_probe]

    def closed(self) -> set[int]:
        """The ranks that have closed their end, as the system does for a dead process."""
        closed = set()
        for peer in self._peers:
            try:
                self._listen(peer)
            except RuntimeError as error:
                if not is_timeout(error):  # After a timeout it is Gloo that has closed our own ends.
                    closed.add(peer)
        return closed

    def hang_up(self) -> None:
        """Fail the ranks that wait for this one. Gloo has no call for that, but one timeout closes all."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._listen(peer).wait(timedelta(milliseconds=1))

    def _listen(self, peer: int) -> Any:
        return self._backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
