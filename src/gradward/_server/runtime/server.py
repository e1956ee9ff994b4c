"""Builds a parameter server from its configuration, and runs it to the end."""

import asyncio
import contextlib
import ctypes
import os
import platform
import resource
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc

from gradward._base.errors import ConfigError
from gradward._base.signing import write_pair
from gradward._base.torch_compat import check_torch
from gradward._core import check_outputs
from gradward._server.config import Config
from gradward._server.coordination.authorizer import Authorizer
from gradward._server.coordination.coordinator import Coordinator
from gradward._server.coordination.inbox import Inbox
from gradward._server.coordination.job import Job
from gradward._server.coordination.members import Members
from gradward._server.coordination.plain import PlainCollector, PlainGuard
from gradward._server.coordination.worker_handler import WorkerHandler
from gradward._server.protocol import wire
from gradward._server.protocol.addresses import Address
from gradward._server.protocol.job_spec import incompatible, masking_gaps
from gradward._server.runtime.checkpoints import CheckpointStore, checkpoints_in
from gradward._server.runtime.factory import make_learner
from gradward._server.runtime.honeypot import DecoyEndpoint
from gradward._server.runtime.service import POLL_SECONDS, Service
from gradward._server.runtime.step_loop import StepLoop
from gradward._server.runtime.tls import ServerTls
from gradward._server.secure_aggregation.collector import MaskedCollector, masked_inbox
from gradward._server.secure_aggregation.guard import GroupGuard
from gradward._server.secure_aggregation.handler import MaskedHandler
from gradward._server.secure_aggregation.keys import KeyVerifier
from gradward._server.training.learner import Learner

_MAINTENANCE_SECONDS = 1.0
_WARN_EVERY = 3600.0
_OWN_DESCRIPTORS, _MOST_CONNECTIONS = 256, 8192
_M_ARENA_MAX = -8
_OPTIONS = {
    "grpc.max_receive_message_length": wire.CHUNK,
    "grpc.max_concurrent_streams": 4,
    # Left to tune its window, gRPC buffers whole gradients that have not been read yet.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 * wire.CHUNK,
    "grpc.compression_enabled_algorithms_bitset": 1,  # None: a small message could unpack into a large one.
    "grpc.so_reuseport": 0,  # Or a second server would share the port, and the workers.
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.max_connection_idle_ms": 60_000,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


class Server:
    """A parameter server for one job.

    Making one checks everything and opens the log. `learner` takes the place of the job's factory.
    """

    def __init__(self, config: Config, learner: Learner | None = None) -> None:
        check_torch()
        self._config, spec, storage = config, config.spec, config.storage
        tls = self._tls = ServerTls(config.tls)
        learner = learner or make_learner(config)
        if spec.group_size and learner.auditor:
            raise incompatible("replay")
        if storage.makes_key and not storage.key.exists() and not checkpoints_in(storage.run_dir).exists():
            write_pair(storage.key)
        outputs = check_outputs(storage.log_dir, storage.key, storage.heads_dir, list(config.listeners))
        if outputs.signer is None:
            raise ConfigError("A server needs run_dir.")
        self._store = CheckpointStore(storage, outputs.signer)
        saved, roster = self._store.load(learner)
        members = Members.restored(roster) if roster else Members()
        if spec.weights and (unweighted := members.admitted - spec.weights.keys()):
            members.admitted -= unweighted  # They come back once job.toml lists them, with a weight.
        members.joined += [name for name in spec.listed if name not in members.joined]
        settings = replace(config.settings, workers=tuple(members.joined))
        guard = (GroupGuard if spec.group_size else PlainGuard)(settings, learner, outputs, self._gaps())
        if roster:
            guard.resume(saved and saved["guard"], roster["verdicts"])
        inbox = (masked_inbox if spec.group_size else Inbox.for_model)(learner.schema, spec.planned)
        job = self.job = Job(spec, learner, guard, members, inbox, time.monotonic)
        job.resume(saved and saved["progress"], roster.get("witnesses", ()) if roster else ())
        masking = None
        if isinstance(guard, GroupGuard):
            collector = MaskedCollector(job, guard)
            masking = MaskedHandler(job, collector, lambda: KeyVerifier(tls.roots, tls.trust.check))
            self.coordinator = Coordinator(job, collector)
        else:
            self.coordinator = Coordinator(job, PlainCollector(job))
        authorizer = Authorizer(job, tls.trust.check, config.policy, tls.authorities)
        self._handler = WorkerHandler(self.coordinator, authorizer, masking)
        for message in learner.changes:
            job.log.always("settings_changed", message)
        if job.step and not job.finished and learner.is_idle:
            job.log.always(
                "settings_changed",
                f"The job goes on from step {job.step:,} with a learning rate of 0. If you have raised "
                "steps, raise the length of the factory's schedule too.",
            )
        self._warned: dict[str, float] = {}
        self.stop: Callable[[], object] = lambda: None  # Safe from any thread, once it listens.

    @property
    def model_file(self) -> Path | None:
        return self._store.model_file

    def run(self, listening: Callable[[Address], object]) -> None:
        """Until the job is finished, or stopped by a signal. A later run goes on from there."""
        if threading.current_thread() is threading.main_thread():  # Then the process is the server's.
            _share_one_heap()
        try:
            asyncio.run(self._run(listening))
        finally:
            self.job.guard.close()

    async def _run(self, listening: Callable[[Address], object]) -> None:
        job, loop, step_loop = self.job, asyncio.get_running_loop(), StepLoop(self.coordinator, self._store)
        self._store.tidy()
        service = Service(self._handler, step_loop, self._tls)
        options = _OPTIONS | {"grpc.max_allowed_incoming_connections": _room_for_connections()}
        server = grpc.aio.server(handlers=[service.handler()], options=list(options.items()))
        async with contextlib.AsyncExitStack() as stack:
            for endpoint in self._config.endpoints:
                stack.callback((await DecoyEndpoint(endpoint, job.log).start()).close)
            address = self._bind(server)
            await server.start()
            stack.push_async_callback(_shut_down, server)
            stack.callback(asyncio.create_task(self._maintain()).cancel)
            self.stop = lambda: loop.call_soon_threadsafe(step_loop.stop)
            if threading.current_thread() is threading.main_thread():
                # A terminal that closes sends SIGHUP, unless nohup has had it ignored.
                hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
                for number in signal.SIGINT, signal.SIGTERM, *hang_up:
                    loop.add_signal_handler(number, step_loop.stop)
            listening(address)
            await step_loop.run()
            if job.finished:
                await step_loop.wait_for_stragglers(lambda: service.busy)

    def _bind(self, server: Any) -> Address:
        listen = self._config.listen
        try:
            return listen._replace(port=server.add_secure_port(str(listen), self._tls.grpc_credentials()))
        except RuntimeError:
            raise ConfigError(
                f"Cannot listen on {listen}: the port is taken, or the address is not this machine's. Change "
                "listen in job.toml."
            ) from None

    async def _maintain(self) -> None:
        while True:
            warnings: dict[str, str] = {}
            await asyncio.to_thread(self._tls.maintain, warnings.__setitem__)
            if (policy := self._config.policy) is not None:
                await asyncio.to_thread(policy.maintain, warnings.__setitem__)
            now = self.job.clock()
            self._warned = {kind: at for kind, at in self._warned.items() if kind in warnings and now < at}
            for kind in warnings.keys() - self._warned.keys():
                self._warned[kind] = now + _WARN_EVERY
                self.job.log(kind, warnings[kind])
            await asyncio.sleep(_MAINTENANCE_SECONDS)

    def _gaps(self) -> list[str]:
        spec, policy = self._config.spec, self._config.policy
        least = spec.quorum * (spec.group_size or 1)
        gaps = [
            "A hostile server. Every worker also sees the whole model until it is barred.",
            f"Progress while fewer than {least} workers answer: the job then waits.",
        ]
        if spec.group_size:
            gaps += masking_gaps(spec, self._tls.renews)
        if spec.weights:
            gaps.append("Bad workers that hold half of a step's weight.")
        gaps += policy.gaps() if policy else ["What code a worker runs: nothing is attested."]
        if self._tls.crl is None:
            gaps.append("Revoked certificates: there is no revocation list. Set tls.crl.")
        return gaps


async def _shut_down(server: Any) -> None:
    """gRPC prints a traceback for each call that is still winding up when the event loop closes."""
    await server.stop(1)
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=2 * POLL_SECONDS)


def _share_one_heap() -> None:
    """glibc gives each of gRPC's threads a heap, and each heap keeps the most that it has ever buffered."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _room_for_connections() -> int:
    """A flood of connections must leave the descriptors that a checkpoint needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_CONNECTIONS + _OWN_DESCRIPTORS
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(soft - _OWN_DESCRIPTORS, soft // 2)
    return _MOST_CONNECTIONS
