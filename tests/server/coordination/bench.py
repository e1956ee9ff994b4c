"""The protocol in memory, with a clock that the test moves."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from gradward._base.errors import RefusedError
from gradward._core.aggregation.rule import Rule
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.settings import check_settings
from gradward._server.coordination.admin_handler import AdminHandler
from gradward._server.coordination.authorizer import Authorizer, Peer
from gradward._server.coordination.coordinator import Coordinator
from gradward._server.coordination.inbox import Inbox
from gradward._server.coordination.job import Job
from gradward._server.coordination.members import Members
from gradward._server.coordination.plain import PlainCollector, PlainGuard
from gradward._server.coordination.worker_handler import Exchange, WorkerHandler
from gradward._server.identity.authority import Authority
from gradward._server.protocol import wire
from gradward._server.protocol.job_spec import JobSpec, tolerance_and_quorum
from gradward._server.protocol.tensors import chunks
from gradward._server.training.learner import Learner


@cache
def _authority():
    folder = tempfile.TemporaryDirectory()
    return Authority.init(Path(folder.name, "ca")), folder


@cache
def credentials(name, role="worker"):
    authority, folder = _authority()
    return authority.issue(name, role, Path(tempfile.mkdtemp(dir=folder.name), name))


def peer(name, role="worker"):
    return Peer(credentials(name, role).chain_pem, "192.0.2.1:1")


class Vector(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(width))


class Bench:
    """The optimizer is plain SGD at rate 1, so a step's update can be read off the weights."""

    def __init__(self, n=6, width=16, rule="auto", f=None, quorum=None, guard=(), learner=None, **spec):
        self.now, self.events, self.names = 0.0, [], [f"w{at}" for at in range(n)]
        rule, guard = Rule(rule, f), {"action": "exclude", "iid": True, "momentum": 0.0} | dict(guard)
        self.spec = JobSpec(n, 10**6, *tolerance_and_quorum(rule, n, quorum), **{"deadline": 2.0} | spec)
        settings = check_settings(n, rule, None, **guard, seed=0, options={})
        settings = replace(settings, workers=(), tolerance=self.spec.f, planned=n)
        model = Vector(width)
        self.learner = learner or Learner(model, torch.optim.SGD(model.parameters(), lr=1))
        self.guard = PlainGuard(settings, self.learner, Outputs(), [])
        self.membership = self.guard.membership
        self.membership.emit = self.events.append
        inbox = Inbox.for_model(self.learner.schema, n)
        self.job = Job(self.spec, self.learner, self.guard, Members(), inbox, lambda: self.now)
        self.serve(PlainCollector(self.job))

    def serve(self, collector, masking=None):
        self.collector, self.coordinator = collector, Coordinator(self.job, collector)
        authorizer = Authorizer(self.job, lambda _: None, None)
        self.handler = WorkerHandler(self.coordinator, authorizer, masking)
        self.admin = AdminHandler(self.coordinator, authorizer)

    @property
    def weights(self):
        return torch.cat([each.detach().flatten() for each in self.learner.schema.tensors("trained")])

    def header(self, **changes):
        job, schema = self.job, self.learner.schema
        fields = {"op": "exchange", "blueprint": schema.digest, "run": job.run, "step": job.step}
        return wire.encode(**fields | {"bytes": schema.submission_bytes, "process": 1} | changes)

    def call(self, name, frame, body=()):
        try:
            self.handler.admit(peer(name))
            call = self.handler.answer(peer(name), wire.Header(frame))
            for chunk in body:
                if isinstance(call, Exchange) and call.wants_chunk:
                    self.handler.feed(call, chunk)
        except RefusedError as error:
            self.handler.refuse(peer(name), error)
            raise
        return call

    def send(self, name, row, **changes):
        row = torch.as_tensor(row, dtype=torch.float32).expand(len(self.weights))
        return self.call(name, self.header(**changes), chunks([row]))

    def join(self, *names):
        return [self.call(name, self.header(bytes=None)) for name in names or self.names]

    def close(self):
        """The step's update."""
        assert self.coordinator.seconds_left() == 0
        before = self.weights
        self.coordinator.compute(self.coordinator.close_step())
        self.coordinator.open_step()
        return before - self.weights

    def step(self, rows):
        """The barred send nothing, and the deadline passes if it must."""
        for name, row in rows.items() if isinstance(rows, dict) else zip(self.names, rows, strict=False):
            if self.job.bar(name) is None:
                self.send(name, row)
        self.now += self.coordinator.seconds_left()
        return self.close()

    def order(self, op, name):
        return self.admin.execute("ops", wire.Header(wire.encode(op=op, name=name)))

    def kinds(self, *wanted):
        return [event.kind for event in self.events if event.kind in wanted]


def honest(n, step, width=16):
    return 1 + 0.3 * torch.randn(n, width, generator=torch.Generator().manual_seed(step))
