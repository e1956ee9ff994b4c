"""Serves the metrics.

prometheus_client's own server has no timeout and no limit on its threads, asks DNS for its name as it
starts, and takes half a second to stop.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gradward._base.errors import ConfigError
from gradward._evidence.live.listeners import Prometheus
from gradward._evidence.live.metrics import families
from gradward._evidence.live.receiver import Post, RankInfo, Receiver
from gradward._evidence.live.standing import Standing
from gradward._evidence.live.text import cause

MOST_CLIENTS = 16
# In seconds: how long a client may stay silent, and how long the accepting thread may miss a stop.
_PATIENCE, _TICK = 5.0, 1.0


class Exporter(Receiver, Collector):
    wants_steps = True

    def __init__(
        self, prometheus: Prometheus, place: RankInfo, dropped: Callable[[], Mapping[str, int]]
    ) -> None:
        self.name, self._place, self._dropped = repr(prometheus), place, dropped
        self._standing, self._lock = Standing(), threading.Lock()
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._handler: Any = MetricsHandler.factory(registry)
        self._seats = threading.Semaphore(MOST_CLIENTS)
        self._stopped = threading.Event()
        self._socket = _listen(prometheus)
        threading.Thread(target=self._accept, name="gradward-metrics", daemon=True).start()

    def take(self, post: Post) -> None:
        with self._lock:
            self._standing.follow(post)

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(families(self._standing, self._place, self._dropped()))

    def stop(self) -> None:
        self._stopped.set()
        # On Linux a close alone leaves the port taken for as long as another thread waits on it.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def disown(self) -> None:
        self._socket.close()

    def _accept(self) -> None:
        while not self._stopped.is_set():
            try:
                self._admit(*self._socket.accept())
            except TimeoutError:
                pass
            except (OSError, RuntimeError):  # Stopped, or out of descriptors or threads for now.
                self._stopped.wait(_TICK)

    def _admit(self, client: socket.socket, address: object) -> None:
        if not self._seats.acquire(blocking=False):
            client.close()
            return
        try:
            threading.Thread(target=self._answer, args=(client, address), daemon=True).start()
        except RuntimeError:
            self._seats.release()
            client.close()
            raise

    def _answer(self, client: socket.socket, address: object) -> None:
        try:
            with client, contextlib.suppress(OSError, ValueError):  # It left, or sent no URL.
                client.settimeout(_PATIENCE)
                self._handler(client, address, None)
                client.shutdown(socket.SHUT_WR)  # A child forked meanwhile has the connection open too.
        finally:
            self._seats.release()


def _listen(prometheus: Prometheus) -> socket.socket:
    try:
        found = socket.getaddrinfo(prometheus.host, prometheus.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise ConfigError(
            f"{prometheus!r} cannot listen: {cause(error)}. Choose a free port and an address of this "
            "machine. Each guard on a machine needs its own port, until it is closed."
        ) from None
    listening.settimeout(_TICK)
    return listening
