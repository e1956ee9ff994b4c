"""Serves a worker's requests. A refusal changes nothing that the job relies on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from gradward._base.errors import RefusedError
from gradward._base.text import printable
from gradward._server.coordination.authorizer import Authorizer, Peer, busy
from gradward._server.coordination.coordinator import Coordinator
from gradward._server.coordination.inbox import Upload
from gradward._server.protocol import wire
from gradward._server.protocol.privacy_claims import check_privacy_claim
from gradward._server.protocol.rate_limits import RateLimiter
from gradward._server.protocol.wire import Header, malformed, unmasked

_BURST, _EACH_SECOND = 24, 4
_EARNED = 3  # Calls that a counted gradient pays for, so that a fast job is never slowed.
# Refusals that honest workers get too, and that are not logged.
_ORDINARY = {"attest", "card", "busy", "no_authority", "too_early", "cut", "usage"}
_FIELDS = ("op", "blueprint", "run", "step", "bytes", "loss", "process", "privacy")
_MASKING_FIELDS = ("secure_groups", "card", "withheld")


@dataclass(frozen=True)
class Response:
    """The frames that answer a call."""

    header: bytes
    body: Iterable[bytes] = ()


@dataclass
class Exchange:
    """A call that may upload a gradient, and that ends with the model or with a request to call again."""

    peer: Peer
    since: int
    outcome: str  # counted, duplicate, stale, withheld, or none if it brought no gradient.
    whole: bool  # It needs the frozen parameters too.
    upload: Upload | None = None

    @property
    def wants_chunk(self) -> bool:
        return self.upload is not None and self.upload.live and self.upload.writer.left > 0


class Masking(Protocol):
    """The part of a worker's requests that only a job with secure aggregation has."""

    def register_key(self, peer: Peer, header: Header) -> None: ...
    def validate(self, peer: Peer, header: Header) -> None: ...
    def withhold(self, name: str, header: Header) -> None: ...
    def assignment(self, name: str) -> dict[str, Any]: ...


class WorkerHandler:
    """Serves a worker's calls: `admit`, `answer`, and for an exchange `feed`, `ready` and `conclude`."""

    def __init__(
        self, coordinator: Coordinator, authorizer: Authorizer, masking: Masking | None = None
    ) -> None:
        self.coordinator, self._collector = coordinator, coordinator.collector
        self._job, self.authorizer, self._masking = coordinator.job, authorizer, masking
        self._limiter = RateLimiter(_BURST, _EACH_SECOND, self._job.clock)
        self._processes: dict[str, tuple[int | None, int]] = {}  # Each name's latest sender, and the step.
        for name, record in self._job.members.privacy.items():
            self._job.membership.hear_privacy(name, record or None)

    def admit(self, peer: Peer) -> str:
        """The peer's role. This comes before anything is read from it."""
        role = self.authorizer.role(peer)
        if self._limiter.spend(self.caller(peer, role)) is None:
            raise busy()
        return role

    def caller(self, peer: Peer, role: str) -> tuple[str, str, bool]:
        """Whose limits a call counts against. A stolen key must not use up those of the attested process."""
        return role, peer.identity.name, self.authorizer.holds_name(peer)

    def answer(self, peer: Peer, header: Header) -> Response | Exchange:
        identity, authorizer, op = peer.identity, self.authorizer, header.need("op", str)
        if op == "challenge":
            return Response(wire.encode(challenge=authorizer.challenge(peer, header.need("offer", dict))))
        if op == "attest":
            authorizer.verify(peer, header.need("evidence", dict))
            return Response(wire.encode())
        if op == "leave":
            if authorizer.end_session(peer):
                self._leave(identity.name)
            return Response(wire.encode())
        authorizer.need_session(peer)
        if op == "exchange":
            return self._exchange(peer, header)
        if op == "card" and self._masking:
            self._masking.register_key(peer, header)
            return Response(wire.encode())
        if op == "blueprint":
            return Response(wire.encode(), wire.pieces(self._job.learner.schema.text))
        raise RefusedError(
            f"A worker cannot ask for {op[:40]!a}. It may need an operator's certificate.", "role"
        )

    def feed(self, exchange: Exchange, chunk: bytes) -> None:
        name, upload = exchange.peer.identity.name, exchange.upload
        if upload is not None:
            self.authorizer.keep_session(exchange.peer)
            if upload.writer.left <= len(chunk):
                self.authorizer.role(exchange.peer)  # An upload can be drawn out past a revocation.
            self._job.inbox.feed(name, upload, chunk)
            if upload.live and not upload.writer.left:
                exchange.outcome = "counted"
                self._limiter.refund(self.caller(exchange.peer, "worker"), _EARNED)

    def ready(self, exchange: Exchange) -> bool:
        name = exchange.peer.identity.name
        return self._collector.may_fetch(name, exchange.since) or self._job.bar(name) is not None

    def conclude(self, exchange: Exchange) -> Response:
        """The model if the exchange is ready, and otherwise the reason to wait."""
        job = self._job
        self.authorizer.role(exchange.peer)  # It may have been barred, or revoked, while it waited.
        self.authorizer.keep_session(exchange.peer)
        if not self.ready(exchange):
            return Response(
                wire.encode(outcome=exchange.outcome, waiting=True, trouble=self.coordinator.trouble)
            )
        header = wire.encode(
            outcome=exchange.outcome,
            run=job.run,
            step=job.step,
            steps=job.spec.steps,
            finished=job.finished,
            local_steps=job.spec.local_steps,
            whole=exchange.whole,
            **({"failure": job.failure} if job.failure else {}),
            **self._extras(exchange.peer.identity.name),
        )
        return Response(header, self._model(exchange.whole, job.step))

    def refuse(self, peer: Peer, error: RefusedError) -> None:
        """Log a refusal. A failed attestation also removes the worker from the step."""
        job = self._job
        try:
            name = peer.identity.name
        except RefusedError:
            name = "?"
        if error.reason not in _ORDINARY:
            kind = "attestation_failed" if error.reason.startswith("attestation:") else "turned_away"
            message = f"{name!r} at {peer.address} was turned away. {printable(error)[:1000]}"
            job.log(kind, message, name, reason=error.reason, address=peer.address)
            if kind == "attestation_failed" and self.authorizer.end_session(peer):
                job.dismiss(name)

    def _model(self, whole: bool, step: int) -> Iterator[bytes]:
        """It stops short once the step has closed, since the model then changes."""
        job = self._job
        for chunk in job.learner.snapshot:
            if job.closing or job.step != step:
                return
            yield chunk
        if whole:
            yield from job.learner.frozen()

    def _extras(self, name: str) -> dict[str, Any]:
        if self._masking:
            return {"masking": self._masking.assignment(name)}
        auditor = self._job.learner.auditor
        return {"seed": auditor and auditor.seed(name, self._job.step)}

    def _exchange(self, peer: Peer, header: Header) -> Exchange:
        job, name = self._job, peer.identity.name
        run, step, process = header.get("run", str), header.get("step", int), header.get("process", int)
        brings = header.get("bytes", int) is not None or header.get("withheld", str) is not None
        self._validate(peer, header)
        spent = check_privacy_claim(name, job.members.privacy.get(name), header)
        self.coordinator.join(name, peer.address)
        self.authorizer.join(peer)
        if spent is None:
            job.members.privacy.pop(name, None)
        else:
            job.members.privacy[name] = spent
        job.membership.hear_privacy(name, header.get("privacy", dict))
        exchange = Exchange(peer, job.step, "stale" if brings else "none", run != job.run)
        if not brings or (run, step) != (job.run, job.step) or job.closing or job.finished:
            return exchange
        self._note_process(name, process)
        if name in job.inbox.whole:
            exchange.outcome = "duplicate"
        elif self._collector.expects(name):
            self._take(exchange, header)
        return exchange

    def _validate(self, peer: Peer, header: Header) -> None:
        job, size, least = self._job, header.get("bytes", int), header.get("secure_groups", int)
        header.only(*_FIELDS, *_MASKING_FIELDS, *(["sent_to"] if self._masking else []))
        header.get("loss", float)
        if header.need("blueprint", str) != job.learner.schema.digest:
            raise RefusedError("The worker's model is not the server's.", "blueprint")
        # A gradient for an earlier run is only stale, though that run may have had other settings.
        if size not in (None, job.inbox.submission_bytes) and header.get("run", str) == job.run:
            raise malformed(f"a gradient has {job.inbox.submission_bytes:,} bytes, not {size:,}")
        if least is not None and least > job.spec.group_size:
            raise unmasked(least, job.spec.group_size or None)
        if header.get("privacy", dict) is not None and job.learner.auditor:
            raise RefusedError(
                "This job audits gradients by replay, which needs a worker's samples and would name it for "
                "its noise. Turn off replay, or make_private().",
                "privacy",
            )
        if self._masking:
            self._masking.validate(peer, header)

    def _take(self, exchange: Exchange, header: Header) -> None:
        name = exchange.peer.identity.name
        if self._masking and header.get("withheld", str) is not None:
            self._masking.withhold(name, header)
            exchange.outcome = "withheld"
        else:
            header.need("bytes", int)
            exchange.upload = self._job.inbox.begin(name, header.get("loss", float))

    def _note_process(self, name: str, process: int | None) -> None:
        job = self._job
        before, step = self._processes.get(name, (process, -1))
        self._processes[name] = process, job.step
        if before != process and step == job.step:
            job.log(
                "shared_certificate",
                f"Two processes sent a gradient as {name!r} in step {job.step}, and they have one vote. Give "
                "each worker its own certificate. If you did, this one was stolen: revoke it.",
                name,
            )

    def _leave(self, name: str) -> None:
        job = self._job
        job.members.left.add(name)
        if name in job.attendance.active:
            job.attendance.leave(name, None if name in job.inbox.whole else job.step)
            job.log("departed", f"Worker {name!r} left.", name)
