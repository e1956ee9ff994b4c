"""Decoy ports, which look like a worker's, and which no honest machine has a reason to call."""

import asyncio
import contextlib

from gradward._base.errors import explaining_os_errors
from gradward._server.protocol.addresses import Address
from gradward._server.protocol.rate_limits import RateLimitedLogger

_LISTEN_SECONDS = 2.0
_FIRST_BYTES = 64
_MOST_AT_ONCE = 32


class DecoyEndpoint:
    """Listens on a port, logs whoever connects, and never answers."""

    def __init__(self, address: Address, log: RateLimitedLogger) -> None:
        self._address, self._log, self._open = address, log, 0

    async def start(self) -> asyncio.Server:
        with explaining_os_errors(
            f"honeypot.endpoints: cannot listen on {self._address}", "Choose a free port."
        ):
            return await asyncio.start_server(self._answer, *self._address, limit=_FIRST_BYTES)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port, *_ = writer.get_extra_info("peername") or ("?", 0)
        first, self._open = b"", self._open + 1
        try:
            if self._open <= _MOST_AT_ONCE:
                with contextlib.suppress(TimeoutError, OSError):
                    first = await asyncio.wait_for(reader.read(_FIRST_BYTES), _LISTEN_SECONDS)
        finally:
            self._open -= 1
            writer.transport.abort()
        caller = str(Address(host, port))
        self._log(
            "honeypot",
            f"{caller} called the decoy endpoint {self._address}, and sent "
            f"{repr(first)[1:] if first else 'nothing'}.",
            source=host,
            address=caller,
            endpoint=str(self._address),
            first_bytes=first.hex(),
        )
