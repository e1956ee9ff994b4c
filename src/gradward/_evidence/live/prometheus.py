"""Serves a job's state as Prometheus metrics. They are made at a scrape, so a step costs next to nothing.

prometheus_client's own server has no timeout and no limit on its threads, asks DNS for its name as it starts,
and takes half a second to stop.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gradward._base.errors import ConfigError
from gradward._evidence.live.job_state import FIGURES, JobState
from gradward._evidence.live.listeners import Prometheus
from gradward._evidence.live.receiver import QueuedEvent, RankInfo, Receiver, cause_of

MOST_CLIENTS = 16
# In seconds: how long a client may stay silent, and how long the accepting thread may miss a stop.
_CLIENT_TIMEOUT, _TICK = 5.0, 1.0
# increase() cannot see a counter's first event unless the counter was there before it, at zero.
_FROM_ZERO = (
    *("named", "pardoned", "late", "lost", "rolled_back", "no_snapshot", "log_failed", "receiver_failed"),
    *("loss_spike", "loss_plateau", "metric_drop", "metric_plateau", "diverged", "bypassed", "refused"),
    *("repaired", "replicas_differ", "too_many_suspects", "tolerance_spent", "long_suspect", "lie"),
    *("no_quorum", "honeypot", "turned_away", "attestation_failed", "step_rejected", "checkpoint_failed"),
    *("group_named", "replay_failed", "split_vote", "job_failed", "outlier", "left_out", "not_finite"),
    *("idle", "log_truncated", "backward_collective", "uncovered", "no_optimizer", "few_groups"),
    *("shared_certificate", "differs", "drain", "not_drained", "recomputed"),
)


class PrometheusExporter(Receiver, Collector):
    """A receiver that serves `/metrics` over HTTP, to a limited number of clients at once."""

    wants_steps = True

    def __init__(
        self, prometheus: Prometheus, rank_info: RankInfo, dropped: Callable[[], Mapping[str, int]]
    ) -> None:
        self.name, self._rank_info, self._dropped = repr(prometheus), rank_info, dropped
        self._state, self._lock = JobState(), threading.Lock()
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._handler: Any = MetricsHandler.factory(registry)
        self._client_slots = threading.Semaphore(MOST_CLIENTS)
        self._stopped = threading.Event()
        self._socket = _listen(prometheus)
        threading.Thread(target=self._accept, name="gradward-metrics", daemon=True).start()

    def deliver(self, queued: QueuedEvent) -> None:
        with self._lock:
            self._state.update(queued)

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(_metric_families(self._state, self._rank_info, self._dropped()))

    def stop(self) -> None:
        self._stopped.set()
        # On Linux a close alone leaves the port taken for as long as another thread waits on it.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def close_in_child(self) -> None:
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
        if not self._client_slots.acquire(blocking=False):
            client.close()
            return
        try:
            threading.Thread(target=self._answer, args=(client, address), daemon=True).start()
        except RuntimeError:
            self._client_slots.release()
            client.close()
            raise

    def _answer(self, client: socket.socket, address: object) -> None:
        try:
            with client, contextlib.suppress(OSError, ValueError):  # It left, or sent no URL.
                client.settimeout(_CLIENT_TIMEOUT)
                self._handler(client, address, None)
                client.shutdown(socket.SHUT_WR)  # A child forked meanwhile has the connection open too.
        finally:
            self._client_slots.release()


def _listen(prometheus: Prometheus) -> socket.socket:
    try:
        found = socket.getaddrinfo(prometheus.host, prometheus.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise ConfigError(
            f"{prometheus!r} cannot listen: {cause_of(error)}. Choose a free port and an address of this "
            "machine. Each guard on a machine needs its own port, until it is closed."
        ) from None
    listening.settimeout(_TICK)
    return listening


def _metric_families(state: JobState, rank_info: RankInfo, dropped: Mapping[str, int]) -> Iterator[Metric]:
    yield from _guard_metrics(state, rank_info)
    yield from _worker_metrics(state)
    for key, (name, meaning) in FIGURES.items():
        if key in state.figures:
            yield GaugeMetricFamily(f"gradward_{name}", meaning, state.figures[key])
    events = dict.fromkeys(_FROM_ZERO, 0) | state.events
    yield CounterMetricFamily("gradward_steps", "Steps since the guard started.", events.pop("step", 0))
    yield _labelled(CounterMetricFamily, "events", "Events other than steps.", "kind", events)
    yield _labelled(
        CounterMetricFamily, "dropped_events", "Events that a receiver missed.", "receiver", dropped
    )


def _guard_metrics(state: JobState, rank_info: RankInfo) -> Iterator[Metric]:
    if not (summary := state.summary):
        return
    facts = {key: summary.get(key) for key in ("mode", "rule", "action", "topology")}
    facts |= {"run": rank_info.run, "attempt": rank_info.attempt, "version": state.start.get("gradward")}
    info = GaugeMetricFamily("gradward_info", "What is running, and in which mode.", labels=list(facts))
    info.add_metric([_label(fact or "") for fact in facts.values()], 1)
    yield info
    for name, meaning, value in (
        ("workers", "Workers in the job.", summary.get("n")),
        ("named_workers", "Workers currently named as faulty.", len(state.named)),
        ("tolerance", "Faulty workers that the rule tolerates.", summary.get("tolerance")),
        ("tolerance_left", "The tolerance, less the named workers.", state.tolerance_left),
        ("audit_log_failing", "1 while this rank cannot write its audit log.", int(state.log_failing)),
    ):
        if value is not None:
            yield GaugeMetricFamily(f"gradward_{name}", meaning, value)


def _worker_metrics(state: JobState) -> Iterator[Metric]:
    workers = state.workers
    named = dict.fromkeys(state.named, 1)
    left_out = {worker: state.left_out[worker] for worker in workers}
    distances = {w: d / 100 for w, d in zip(workers, state.distances, strict=False) if d is not None}
    yield _labelled(
        GaugeMetricFamily, "worker_named", "1 for each worker currently named as faulty.", "worker", named
    )
    yield _labelled(
        CounterMetricFamily, "worker_left_out", "Steps that excluded its gradient.", "worker", left_out
    )
    meaning = "Its distance from the others at the latest step, over the typical worker's."
    yield _labelled(GaugeMetricFamily, "worker_distance_ratio", meaning, "worker", distances)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"gradward_{name}", meaning, labels=[label])
    for text, value in {_label(key): value for key, value in values.items()}.items():
        family.add_metric([text], value)
    return family


def _label(value: object) -> str:
    """The library escapes quotes and newlines, but a lone surrogate would fail the whole scrape."""
    return str(value).encode(errors="backslashreplace").decode()
