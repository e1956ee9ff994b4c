"""A masked job in memory: the real desk and real maskers, with a clock that the test moves."""

import copy
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from gradward._base.errors import RefusedError
from gradward._core.aggregation import Rule
from gradward._core.guard.outputs import Outputs
from gradward._core.guard.settings import check_settings
from gradward._server.protocol.blueprint import ModelSchema
from gradward._server.protocol.bodies import Filler, chunks
from gradward._server.protocol.coordinator import Coordinator
from gradward._server.protocol.gate import Gate
from gradward._server.protocol.learner import Learner
from gradward._server.protocol.masked.cards import CardReader
from gradward._server.protocol.masked.coordinator import GroupCoordinator
from gradward._server.protocol.masked.desk import GroupDesk
from gradward._server.protocol.masked.guard import GroupGuard
from gradward._server.protocol.masked.masker import Masker, Parcel
from gradward._server.protocol.masked.terms import group_terms
from gradward._server.protocol.members import Members
from gradward._server.protocol.office import Office
from gradward._server.protocol.terms import Terms
from gradward._server.protocol.wire import Head, encode
from gradward._server.trees import Packer, unpack
from tests.server.protocol.bench import Bench, Vector, credentials

GARBAGE = object()


class Player:
    def __init__(self, table, name, folder=None):
        """With an earlier player's `folder`, this is that worker after a restart."""
        self.table, self.name, self.model = table, name, copy.deepcopy(table.learner.blueprint.model)
        shared = credentials(name, "worker")
        self.folder = folder or Path(tempfile.mkdtemp(dir=shared.folder))
        self.blueprint, self.credentials = ModelSchema.of(self.model), replace(shared, folder=self.folder)
        self.masker, self.call, self.head = Masker(self.blueprint, None), None, None

    def send(self, parcel=None):
        table, masker, card = self.table, self.masker, self.masker.card(self.credentials)
        fields = {"bytes": None, "run": None, "card": card and card.digest}
        if parcel is not None:
            fields |= {"run": self.head.fields["run"], "step": self.head.fields["step"], **parcel.fields}
        try:
            self.call = table.call(self.name, table.head(**fields), chunks(parcel.body if parcel else ()))
        except RefusedError as error:
            if error.reason != "card":
                raise
            masker.begin(str(error))
            table.call(
                self.name, encode(op="card", run=masker.run, card=asdict(masker.card(self.credentials)))
            )
            self.send(parcel)
        return self.call.outcome

    def fetch(self):
        """Whether it got a model."""
        if self.call is None or self.table.job.bar(self.name) or not self.table.desk.ready(self.call):
            return False
        answer, self.call = self.table.desk.conclude(self.call), None
        self.head = Head(answer.head)
        filler = Filler(self.blueprint.tensors("trained", "buffer", "frozen"))
        for chunk in answer.body:
            filler.feed(chunk)
        self.masker.sit(self.head)
        return True

    def wrap(self, row, loss=None):
        sizes = list(self.blueprint.sizes.values())
        if row is GARBAGE:
            size = self.table.job.inbox.submission_bytes
            return Parcel({"bytes": size}, [torch.randint(256, (size,), dtype=torch.uint8)])
        return self.masker.wrap([*row.split(sizes), *self.blueprint.tensors("buffer")], loss)


class Table(Bench):
    job: Coordinator

    def __init__(
        self,
        n=12,
        size=3,
        rule="auto",
        f=None,
        model=None,
        action="exclude",
        saved=None,
        players=None,
        **terms,
    ):
        """`players` are those that outlive an earlier table."""
        self.now, self.events, self.names = 0.0, [], [f"w{at}" for at in range(n)]
        rule, model = Rule(rule, f), Vector(16) if model is None else model
        limits = group_terms(rule, n, size, None)
        self.terms = Terms(n, 10**6, *limits, **{"deadline": 2.0, "group_size": size} | terms)
        settings = check_settings(n, rule, None, action, True, 0.0, 0, {})
        checks = {"secure_groups": {"size": size, "groups": n // size}}
        settings = replace(
            settings, workers=tuple(self.names), tolerance=self.terms.f, planned=n, checks=checks
        )
        self.learner = Learner(model, torch.optim.SGD(model.parameters(), lr=1))
        self.guard = GroupGuard(settings, self.learner.blueprint, Outputs(), [])
        if saved is not None:
            self.guard.resume(saved, [])
        self.guard._engine.roster.listener = self.events.append
        self.guard.tell, members = self.events.append, Members(list(self.names))
        self.job = job = GroupCoordinator(
            self.terms, rule, self.learner, self.guard, members, lambda: self.now
        )
        self.gate = Gate(self.terms, members, lambda _: None, job.bar, None, job.cry, job.clock)
        self.desk = GroupDesk(
            job, self.gate, lambda: CardReader(credentials("w0", "worker").ca_pem, lambda _: None)
        )
        self.office, self.players = Office(job, self.gate), {name: Player(self, name) for name in self.names}
        self.players = self.players if players is None else players
        for player in self.players.values():
            player.table = self
        self.seat_all()

    @property
    def groups(self):
        return self.job.status()["groups"]

    def group_of(self, name):
        return next((group for group in self.groups if name in group), ())

    def seat_all(self):
        for player in self.players.values():
            player.send()
        self.job.seconds_left()
        self.fetch()

    def fetch(self):
        for player in self.players.values():
            player.fetch()

    def send_all(self, rows, losses=None):
        for name, row in rows.items():
            if not self.job.bar(name):
                self.players[name].send(self.players[name].wrap(row, losses and losses.get(name)))

    def step(self, rows, losses=None):
        """Those without a row are silent, and the deadline passes if it must. Returns the update."""
        self.send_all(rows, losses)
        self.now += self.job.seconds_left()
        updates, apply = [torch.zeros(len(self.weights))], self.learner.apply
        self.learner.apply = lambda update, *more: updates.append(update.clone()) or apply(update, *more)
        try:
            self.close()
        finally:
            self.learner.apply = apply
        self.fetch()
        return updates[-1]

    def restart(self, name):
        self.players[name] = Player(self, name, self.players[name].folder if name in self.players else None)
        self.players[name].send()

    def wait(self):
        """Lets time pass until the step has its groups. Returns how long that took."""
        start = self.now
        while (left := self.job.seconds_left()) and not self.groups:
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
