"""A masked job in memory: the real handlers and real maskers, with a clock that the test moves."""

import copy
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from gradward._base.errors import RefusedError
from gradward._core.aggregation.rule import Rule
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.settings import check_settings
from gradward._server.coordination.job import Job
from gradward._server.coordination.members import Members
from gradward._server.protocol.job_spec import JobSpec, group_limits
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import TensorWriter, chunks
from gradward._server.protocol.wire import Header, encode
from gradward._server.runtime.signed_state import Packer, unpack
from gradward._server.secure_aggregation.collector import MaskedCollector, masked_inbox
from gradward._server.secure_aggregation.guard import GroupGuard
from gradward._server.secure_aggregation.handler import MaskedHandler
from gradward._server.secure_aggregation.keys import KeyVerifier
from gradward._server.secure_aggregation.masker import Masker, Submission
from gradward._server.training.learner import Learner
from tests.server.coordination.bench import Bench, Vector, credentials

GARBAGE = object()


class MaskedWorker:
    def __init__(self, bench, name, folder=None):
        """With an earlier worker's `folder`, this is that worker after a restart."""
        self.bench, self.name, self.model = bench, name, copy.deepcopy(bench.learner.schema.model)
        shared = credentials(name, "worker")
        self.folder = folder or Path(tempfile.mkdtemp(dir=shared.folder))
        self.schema, self.credentials = ModelSchema.of(self.model), replace(shared, folder=self.folder)
        self.masker, self.call, self.header = Masker(self.schema, None), None, None

    def send(self, submission=None):
        bench, masker, card = self.bench, self.masker, self.masker.signed_key(self.credentials)
        fields = {"bytes": None, "run": None, "card": card and card.digest}
        if submission is not None:
            fields |= {
                "run": self.header.fields["run"],
                "step": self.header.fields["step"],
                **submission.fields,
            }
        try:
            self.call = bench.call(
                self.name, bench.header(**fields), chunks(submission.body if submission else ())
            )
        except RefusedError as error:
            if error.reason != "card":
                raise
            masker.begin(str(error))
            bench.call(
                self.name, encode(op="card", run=masker.run, card=asdict(masker.signed_key(self.credentials)))
            )
            self.send(submission)
        return self.call.outcome

    def fetch(self):
        """Whether it got a model."""
        if self.call is None or self.bench.job.bar(self.name) or not self.bench.handler.ready(self.call):
            return False
        answer, self.call = self.bench.handler.conclude(self.call), None
        self.header = Header(answer.header)
        writer = TensorWriter(self.schema.tensors("trained", "buffer", "frozen"))
        for chunk in answer.body:
            writer.feed(chunk)
        self.masker.accept_assignment(self.header)
        return True

    def wrap(self, row, loss=None):
        sizes = list(self.schema.sizes.values())
        if row is GARBAGE:
            size = self.bench.job.inbox.submission_bytes
            return Submission({"bytes": size}, [torch.randint(256, (size,), dtype=torch.uint8)])
        return self.masker.wrap([*row.split(sizes), *self.schema.tensors("buffer")], loss)


class MaskedBench(Bench):
    def __init__(
        self,
        n=12,
        size=3,
        rule="auto",
        f=None,
        model=None,
        action="exclude",
        saved=None,
        workers=None,
        iid=True,
        **spec,
    ):
        """`workers` are those that outlive an earlier bench."""
        self.now, self.events, self.names = 0.0, [], [f"w{at}" for at in range(n)]
        rule, model = Rule(rule, f), Vector(16) if model is None else model
        limits = group_limits(rule, n, size, None)
        self.spec = JobSpec(n, 10**6, *limits, **{"deadline": 2.0, "group_size": size} | spec)
        settings = check_settings(n, rule, None, action, iid, 0.0, 0, {})
        checks = {"secure_groups": {"size": size, "groups": n // size}}
        settings = replace(
            settings, workers=tuple(self.names), tolerance=self.spec.f, planned=n, checks=checks
        )
        self.learner = Learner(model, torch.optim.SGD(model.parameters(), lr=1))
        self.guard = GroupGuard(settings, self.learner, Outputs(), [])
        self.membership = self.guard.membership
        if saved is not None:
            self.guard.resume(saved, [])
        self.membership.guard.engine.roster.listener = self.events.append
        self.membership.emit, members = self.events.append, Members(list(self.names))
        inbox = masked_inbox(self.learner.schema, n)
        self.job = Job(self.spec, self.learner, self.guard, members, inbox, lambda: self.now)
        collector, roots = MaskedCollector(self.job, self.guard), credentials("w0", "worker").ca_pem
        self.serve(collector, MaskedHandler(self.job, collector, lambda: KeyVerifier(roots, lambda _: None)))
        self.workers = {name: MaskedWorker(self, name) for name in self.names}
        self.workers = self.workers if workers is None else workers
        for worker in self.workers.values():
            worker.bench = self
        self.join_all()

    @property
    def groups(self):
        return self.coordinator.status()["groups"]

    def group_of(self, name):
        return next((group for group in self.groups if name in group), ())

    def join_all(self):
        for worker in self.workers.values():
            worker.send()
        self.coordinator.seconds_left()
        self.fetch()

    def fetch(self):
        for worker in self.workers.values():
            worker.fetch()

    def send_all(self, rows, losses=None):
        for name, row in rows.items():
            if not self.job.bar(name):
                self.workers[name].send(self.workers[name].wrap(row, losses and losses.get(name)))

    def step(self, rows, losses=None):
        """Those without a row are silent, and the deadline passes if it must. Returns the update."""
        self.send_all(rows, losses)
        self.now += self.coordinator.seconds_left()
        updates, apply = [torch.zeros(len(self.weights))], self.learner.apply
        self.learner.apply = lambda update, *more: updates.append(update.clone()) or apply(update, *more)
        try:
            self.close()
        finally:
            self.learner.apply = apply
        self.fetch()
        return updates[-1]

    def restart(self, name):
        self.workers[name] = MaskedWorker(
            self, name, self.workers[name].folder if name in self.workers else None
        )
        self.workers[name].send()

    def wait(self):
        """Lets time pass until the step has its groups. Returns how long that took."""
        start = self.now
        while (left := self.coordinator.seconds_left()) and not self.groups:
            self.now += left
        self.fetch()
        return self.now - start

    def saved(self):
        packer = Packer()
        return unpack(packer.pack(self.guard.state_dict(), ""), packer.tensors)

    def rows(self, scale=1.0, **others):
        """Honest ones, but for `others`. None leaves that worker's out."""
        generator = torch.Generator().manual_seed(self.job.step)
        noise = torch.randn(len(self.names), len(self.weights), generator=generator)
        rows = dict(zip(self.names, scale * (1 + 0.3 * noise), strict=True)) | others
        return {name: row for name, row in rows.items() if row is not None}


def mean(rows, without=()):
    return torch.stack([row for name, row in rows.items() if name not in without]).double().mean(0).float()
