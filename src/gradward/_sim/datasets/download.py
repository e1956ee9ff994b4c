"""One HTTP download, bounded in size and in time."""

import http.client
import queue
import threading
import urllib.request

_CHUNK = 1 << 16


def fetch(url: str, *, limit: int, seconds: float) -> bytes:
    """The body at `url`. Raises OSError if it fails, is over `limit` bytes or takes over `seconds`."""
    outcome: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
    abandoned = threading.Event()

    def run() -> None:
        try:
            outcome.put(_read(url, limit, seconds, abandoned))
        except Exception as error:
            outcome.put(error)

    # A socket's timeout bounds one read only: not a name look-up, nor a server that sends a byte a minute.
    threading.Thread(target=run, name="gradward-download", daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"timed out after {seconds:g} s") from None
    finally:
        abandoned.set()
    if isinstance(result, http.client.HTTPException):
        raise OSError(f"the server's answer was broken ({result!r})") from result
    if isinstance(result, Exception):
        raise result
    return result


def _read(url: str, limit: int, seconds: float, abandoned: threading.Event) -> bytes:
    body = bytearray()
    with urllib.request.urlopen(url, timeout=seconds) as response:
        while not abandoned.is_set() and (chunk := response.read1(_CHUNK)):
            body += chunk
            if len(body) > limit:
                raise OSError(f"the server sent more than {limit:,} bytes")
    return bytes(body)
