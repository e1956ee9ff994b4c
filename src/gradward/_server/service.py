"""Carries one gRPC call between the network and the protocol."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

import grpc

from gradward._base.errors import ArtefactError, RefusedError
from gradward._server.addresses import peer_address
from gradward._server.protocol import wire
from gradward._server.protocol.coordinator import Coordinator
from gradward._server.protocol.desk import Answer, Desk, Exchange
from gradward._server.protocol.gate import Gate, Peer
from gradward._server.protocol.office import ORDERS, Office
from gradward._server.protocol.wire import Head
from gradward._server.stepper import Stepper
from gradward._server.tls import Keyring

POLL_SECONDS = 5.0  # A waiting worker is answered this often, so that it can renew, attest and say why.
_CALLS_EACH = 3
_HEAD_SECONDS = 30.0


class Service:
    def __init__(self, job: Coordinator, gate: Gate, desk: Desk, stepper: Stepper, keyring: Keyring) -> None:
        self._job, self._gate, self._stepper, self._keyring = job, gate, stepper, keyring
        self._desk, self._office = desk, Office(job, gate)
        self._calls: dict[tuple[str, str, bool], list[asyncio.Task[None]]] = defaultdict(list)

    @property
    def busy(self) -> bool:
        return any(calls for (role, *_), calls in self._calls.items() if role == "worker")

    def handler(self) -> Any:
        service, _, method = wire.METHOD.lstrip("/").partition("/")
        return grpc.method_handlers_generic_handler(
            service, {method: grpc.stream_stream_rpc_method_handler(self._call)}
        )

    async def _call(self, _: object, context: Any) -> None:
        certificates = context.auth_context().get("x509_pem_cert") or [b""]
        session = dict(context.invocation_metadata() or ()).get(wire.SESSION, "")
        peer = Peer(certificates[0], peer_address(context.peer()), session)
        try:
            role = self._desk.admit(peer)
        except RefusedError as error:
            # In the status, which needs no reader: a peer that is refused cannot keep its call open.
            self._end(context, peer, error)
            return
        # The oldest call gives way, since it may be on a link that is dead.
        calls, task = (
            self._calls[self._desk.caller(peer, role)],
            asyncio.create_task(self._serve(context, peer, role)),
        )
        calls.append(task)
        if len(calls) > _CALLS_EACH:
            calls.pop(0).cancel()
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            if task in calls:
                calls.remove(task)
        if task.cancelled():
            context.set_code(grpc.StatusCode.ABORTED)
        else:
            task.result()

    async def _serve(self, context: Any, peer: Peer, role: str) -> None:
        try:
            async with asyncio.timeout(_HEAD_SECONDS):
                head = Head(await _read(context))
            self._gate.role(peer)  # A call that was opened early must not keep its rights.
            answer = await (
                self._operator(peer, head) if role == "operator" else self._worker(context, peer, head)
            )
            await context.write(answer.head)
            for chunk in answer.body:
                await context.write(chunk)
        except RefusedError as error:
            self._end(context, peer, error)
        except (grpc.aio.InternalError, TimeoutError):  # The peer has gone, or says nothing.
            return

    def _end(self, context: Any, peer: Peer, error: RefusedError) -> None:
        self._desk.refuse(peer, error)
        self._stepper.poke()
        context.set_code(grpc.StatusCode.PERMISSION_DENIED)
        context.set_details(wire.refusal(error))

    async def _worker(self, context: Any, peer: Peer, head: Head) -> Answer:
        desk, stepper = self._desk, self._stepper
        if head.need("op", str) == "renew":
            return await self._renew(peer)
        exchange = desk.answer(peer, head)
        stepper.poke()
        if not isinstance(exchange, Exchange):
            return exchange
        while exchange.wants_chunk:
            desk.feed(exchange, await _read(context))
        stepper.poke()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while not desk.ready(exchange):
                    await stepper.news()
        return desk.conclude(exchange)

    async def _renew(self, peer: Peer) -> Answer:
        identity = peer.identity
        self._gate.need_session(peer)
        chain, new = await asyncio.to_thread(self._keyring.renew, identity, peer.certificate)
        if new:
            self._job.cry("renewed", f"The certificate of {identity.name!r} was renewed.", identity.name)
        return Answer(wire.encode(chain=chain.decode()))

    async def _operator(self, peer: Peer, head: Head) -> Answer:
        if (op := head.need("op", str)) == "status":
            return Answer(wire.encode(), wire.pieces(wire.encode(**self._office.status())))
        if op not in ORDERS:
            raise RefusedError(
                f"An operator cannot ask for {op[:40]!a}. Workers need certificates of their own.", "role"
            )
        # Once begun, an order is carried out and saved, though the operator hangs up.
        return Answer(wire.encode(done=await asyncio.shield(self._order(peer, head))))

    async def _order(self, peer: Peer, head: Head) -> str:
        stepper = self._stepper
        async with stepper.between_steps:
            self._gate.role(peer)
            done = self._office.carry_out(peer.identity.name, head)
            try:
                await stepper.keep_roster()
            except ArtefactError as error:
                raise RefusedError(
                    f"{done} But that will not outlast a restart. {error}", "not_saved"
                ) from None
            finally:
                stepper.poke()
                stepper.announce()
        return done


async def _read(context: Any) -> bytes:
    frame = await context.read()
    if not isinstance(frame, bytes):
        raise RefusedError("The call ended before its last chunk.", "cut")
    return frame
