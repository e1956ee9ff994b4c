"""The demo on a parameter server: the last process makes a CA and serves, and the others are its workers."""

import json
import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gradward._base.errors import RefusedError, WorkerLostError
from gradward._base.files import write_atomically
from gradward._core import ReplaySettings, Rule
from gradward._server import Auditor, Authority, Learner
from gradward._sim.demo.attacker import Attacker, assumed_defence
from gradward._sim.demo.messages import LogForwarder, MessageFile
from gradward._sim.demo.plan import PHASES, DemoPlan
from gradward._sim.demo.task import BatchSource, DemoTask, optimizer_for

_TIMEOUT_SECONDS, _POLL_SECONDS = 120.0, 0.02
_TRUSTED_SAMPLES = 256


def run_on_server(plan: DemoPlan, task: DemoTask, rank: int, scratch: Path) -> None:
    """Run all phases as the worker `rank`, or as the server if `rank` is the last process."""
    if rank == plan.workers:
        authority = Authority.init(scratch / "ca")
        authority.issue("server", "server", scratch / "server")
        for name in _names(plan):
            authority.issue(name, "worker", scratch / name)
    for phase in PHASES:
        if rank == plan.workers:
            _serve(phase, plan, task, scratch)
        else:
            _work(phase, plan, task, rank, scratch)


def _names(plan: DemoPlan) -> list[str]:
    return [f"worker-{rank}" for rank in range(plan.workers)]


def _group_size(phase: str, plan: DemoPlan) -> int | None:
    return plan.secure_groups if phase == "defended" else None


def _divergence(phase: str, name: str, scratch: Path) -> Path:
    return scratch / f"{phase}.{name}.diverged"


def _job_file(phase: str, plan: DemoPlan, scratch: Path) -> Path:
    guard: dict[str, object] = {"rule": "mean", "action": "watch"}
    if phase == "defended":
        guard = {"rule": plan.rule, "f": plan.f, "iid": True, "seed": plan.seed}
    top = {"model": "demo:unused", "steps": plan.steps, "workers": _names(plan), "listen": "127.0.0.1:0"}
    settings = top | {"tls.credentials": "server", "tls.authority": "ca", "checkpoints.every": plan.steps}
    settings |= {f"guard.{key}": value for key, value in guard.items() if value is not None}
    if size := _group_size(phase, plan):
        settings["secure_groups"] = size
    path = scratch / f"{phase}.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return path


def _serve(phase: str, plan: DemoPlan, task: DemoTask, scratch: Path) -> None:
    # gRPC is imported only now, since it must not be there when the processes fork.
    from gradward._server import Server, read_config

    started, send, model = time.monotonic(), MessageFile(scratch).send, task.model()
    config, validation = read_config(_job_file(phase, plan, scratch)), None
    if phase == "defended":
        logging.getLogger("gradward").addHandler(LogForwarder(send))
        if plan.out:
            config = replace(config, storage=replace(config.storage, log_dir=Path(plan.out)))
        if plan.out or Rule(plan.rule).needs_reference:
            x, y = task.data.train_x[-_TRUSTED_SAMPLES:], task.data.train_y[-_TRUSTED_SAMPLES:]

            def validation(model: nn.Module) -> torch.Tensor:
                return cross_entropy(model(x), y)

    auditor, (optimizer, scheduler) = None, optimizer_for(model, plan.steps)
    if phase == "defended" and plan.replay:
        terms = ReplaySettings(
            lambda net, name, step: task.loss(net, _names(plan).index(name), step), plan.replay, None
        )
        auditor = Auditor(terms, model, plan.seed, optimizer)
    server = Server(config, Learner(model, optimizer, scheduler, validation, auditor=auditor))
    ended = threading.Event()

    def diverged() -> dict[str, int]:
        marks = {name: _divergence(phase, name, scratch) for name in _names(plan)}
        return {name: int(mark.read_text()) for name, mark in marks.items() if mark.exists()}

    def stop_if_diverged() -> None:
        """Goes by the marker files, since a worker's request to leave may be lost on a busy machine."""
        while not ended.wait(_POLL_SECONDS):
            if (gone := diverged()) and set(server.job.attendance.active) <= gone.keys():
                server.stop()
                return

    threading.Thread(target=stop_if_diverged, daemon=True).start()
    server.run(lambda address: write_atomically(scratch / f"{phase}.address", str(address).encode()))
    ended.set()
    named = server.job.membership.named if phase == "defended" else {}
    send(
        "trained",
        phase=phase,
        accuracy=task.accuracy(model),
        diverged_at=min(diverged().values(), default=None),
        seconds=time.monotonic() - started,
        verdicts=[(_names(plan).index(str(worker)), str(verdict)) for worker, verdict in named.items()],
    )


def _work(phase: str, plan: DemoPlan, task: DemoTask, rank: int, scratch: Path) -> None:
    from gradward._server import connect

    model, attacker, send = task.model(), None, MessageFile(scratch).send
    if phase != "clean" and rank in plan.attacking_ranks:
        attacker = Attacker(model, plan, task, rank, assumed_defence(phase, plan))
    optimizer = torch.optim.SGD(model.parameters())
    batches = BatchSource(plan, task, rank, model, optimizer)
    address, credentials = _read_when_written(scratch / f"{phase}.address"), scratch / _names(plan)[rank]
    try:
        with connect(
            address,
            model,
            optimizer,
            credentials=credentials,
            timeout=_TIMEOUT_SECONDS,
            secure_groups=_group_size(phase, plan),
        ) as link:
            while not link.finished:
                if attacker:
                    attacker.prepare(link.step)
                x, y = batches.batch(link.step)
                loss = cross_entropy(model(x), y)
                loss.backward()
                if plan.epsilon is None:
                    link.observe(loss)
                optimizer.step()
                if rank == 0:
                    send("step", phase=phase, done=link.step, loss=loss.item())
                if not all(weight.isfinite().all() for weight in model.parameters()):
                    write_atomically(_divergence(phase, credentials.name, scratch), str(link.step).encode())
                    return
    except RefusedError as error:
        if error.reason != "barred":
            raise
    finally:
        send("spent", phase=phase, epsilon=batches.epsilon)


def _read_when_written(path: Path) -> str:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise WorkerLostError(f"The server did not start within {_TIMEOUT_SECONDS:g} s.")
        time.sleep(_POLL_SECONDS)
    return path.read_text()
