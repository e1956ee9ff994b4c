"""The gRPC service: reads each call from the network, and passes it to a request handler."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

import grpc

from gradward._base.errors import ArtefactError, RefusedError
from gradward._server.coordination.admin_handler import COMMANDS, AdminHandler
from gradward._server.coordination.authorizer import Peer
from gradward._server.coordination.worker_handler import Exchange, Response, WorkerHandler
from gradward._server.protocol import wire
from gradward._server.protocol.addresses import peer_address
from gradward._server.protocol.wire import Header
from gradward._server.runtime.step_loop import StepLoop
from gradward._server.runtime.tls import ServerTls

POLL_SECONDS = 5.0  # A waiting worker is answered this often, so that it can renew, attest and say why.
_CALLS_EACH = 3
_HEADER_SECONDS = 30.0


class Service:
    """Serves the one streaming method through which workers and operators call."""

    def __init__(self, handler: WorkerHandler, step_loop: StepLoop, tls: ServerTls) -> None:
        self._handler, self._step_loop, self._tls = handler, step_loop, tls
        self._job, self._authorizer = handler.coordinator.job, handler.authorizer
        self._admin = AdminHandler(handler.coordinator, handler.authorizer)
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
            role = self._handler.admit(peer)
        except RefusedError as error:
            # In the status, which needs no reader: a peer that is refused cannot keep its call open.
            self._end(context, peer, error)
            return
        # The oldest call gives way, since it may be on a link that is dead.
        calls = self._calls[self._handler.caller(peer, role)]
        task = asyncio.create_task(self._serve(context, peer, role))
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
            async with asyncio.timeout(_HEADER_SECONDS):
                header = Header(await _read(context))
            self._authorizer.role(peer)  # A call that was opened early must not keep its rights.
            answer = await (
                self._operator(peer, header) if role == "operator" else self._worker(context, peer, header)
            )
            await context.write(answer.header)
            for chunk in answer.body:
                await context.write(chunk)
        except RefusedError as error:
            self._end(context, peer, error)
        except (grpc.aio.InternalError, TimeoutError):  # The peer has gone, or says nothing.
            return

    def _end(self, context: Any, peer: Peer, error: RefusedError) -> None:
        self._handler.refuse(peer, error)
        self._step_loop.wake()
        context.set_code(grpc.StatusCode.PERMISSION_DENIED)
        context.set_details(wire.refusal(error))

    async def _worker(self, context: Any, peer: Peer, header: Header) -> Response:
        handler, step_loop = self._handler, self._step_loop
        if header.need("op", str) == "renew":
            return await self._renew(peer)
        exchange = handler.answer(peer, header)
        step_loop.wake()
        if not isinstance(exchange, Exchange):
            return exchange
        while exchange.wants_chunk:
            handler.feed(exchange, await _read(context))
        step_loop.wake()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while not handler.ready(exchange):
                    await step_loop.changed()
        return handler.conclude(exchange)

    async def _renew(self, peer: Peer) -> Response:
        identity = peer.identity
        self._authorizer.need_session(peer)
        chain, new = await asyncio.to_thread(self._tls.renew, identity, peer.certificate)
        if new:
            self._job.log("renewed", f"The certificate of {identity.name!r} was renewed.", identity.name)
        return Response(wire.encode(chain=chain.decode()))

    async def _operator(self, peer: Peer, header: Header) -> Response:
        if (op := header.need("op", str)) == "status":
            return Response(wire.encode(), wire.pieces(wire.encode(**self._admin.status())))
        if op not in COMMANDS:
            raise RefusedError(
                f"An operator cannot ask for {op[:40]!a}. Workers need certificates of their own.", "role"
            )
        # Once begun, a command is carried out and saved, though the operator hangs up.
        return Response(wire.encode(done=await asyncio.shield(self._command(peer, header))))

    async def _command(self, peer: Peer, header: Header) -> str:
        step_loop = self._step_loop
        async with step_loop.between_steps:
            self._authorizer.role(peer)
            done = self._admin.execute(peer.identity.name, header)
            try:
                await step_loop.save_roster()
            except ArtefactError as error:
                raise RefusedError(
                    f"{done} But that will not outlast a restart. {error}", "not_saved"
                ) from None
            finally:
                step_loop.wake()
                step_loop.notify()
        return done


async def _read(context: Any) -> bytes:
    frame = await context.read()
    if not isinstance(frame, bytes):
        raise RefusedError("The call ended before its last chunk.", "cut")
    return frame
