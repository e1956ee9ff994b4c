"""Private ranks under `protect`, as threads over real Gloo."""

import json

import opacus
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._distributed.exchange import Exchange
from gradward._evidence import write_report
from tests.core.privacy import parts
from tests.core.privacy.parts import BATCH, batches, clipped_sum, private, samples, step
from tests.distributed.jobs.jobs import network, same_on_all, weights
from tests.ranks import run_ranks


def job(group, module=None, terms=None, ddp=None, **keywords):
    model = DistributedDataParallel(module or network(), process_group=group, **ddp or {})
    optimizer, loader = private(model, samples(group.rank()), **terms or {})
    return model, optimizer, loader, gradward.protect(model, optimizer, **keywords)


@pytest.fixture
def wire(monkeypatch):
    """Everything that each rank hands to Gloo through the guard."""
    sent = {}

    def overhear(name, position):
        def overheard(self, *arguments):
            sent.setdefault(self.rank, []).append(arguments[position].clone())
            return stock(self, *arguments)

        stock = getattr(Exchange, name)
        monkeypatch.setattr(Exchange, name, overheard)

    overhear("all_to_all", 1)
    overhear("all_reduce", 0)
    overhear("all_gather", 0)
    return sent


def test_the_noise_on_the_wire_is_what_each_ledger_says_and_no_seed_repeats_it(wire, tmp_path):
    def wide():
        model = nn.Linear(12, 300, bias=False)  # One parameter, so that a bucket is a row.
        nn.init.zeros_(model.weight)
        return model

    def train(group):
        terms = {"epsilon": 3, "steps": 20, "clip": 0.5, "ledger": tmp_path / f"{group.rank()}.json"}
        model, optimizer, loader, _ = job(group, wide(), terms)
        sums = []
        for x, y in batches(loader):
            torch.default_generator.manual_seed(0)
            step(model, optimizer, x, y)
            sums.append(clipped_sum(wide(), x, y, 0.5))
        return torch.stack(sums)

    noises = []
    for rank, sums in enumerate(run_ranks(3, train)):
        (run,) = json.loads((tmp_path / f"{rank}.json").read_text())["history"]
        # DDP divides by the number of ranks before it sends.
        rows = [3 * out for out in wire[rank] if out.dtype == torch.float32 and len(out) == 3600]
        assert (run["steps"], run["sample_rate"]) == (len(rows), BATCH / 128)
        noises.append((BATCH * torch.stack(rows) - sums) / (run["noise_multiplier"] * 0.5))
        parts.assert_standard_normal(noises[-1])
    parts.assert_unrelated(torch.cat(noises))


class Branching(nn.Module):
    """Which rows and which branch it uses follow from the data."""

    def __init__(self):
        super().__init__()
        self.table, self.heads = nn.Embedding(50, 4), nn.ModuleList(nn.Linear(4, 3) for _ in range(2))
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.1)

    def forward(self, x):
        return self.heads[int(x.sum() > 0)](self.table((x.abs() * 9).long() % 50).mean(1))


@pytest.mark.parametrize("rule", ["auto", "median"])
def test_nothing_else_on_the_wire_depends_on_the_samples(wire, monkeypatch, rule):
    """With the noised sums pinned, two jobs on different data must send the same bytes."""

    def pinned(values, _):
        values.copy_(torch.arange(len(values)).sin())

    monkeypatch.setattr("gradward._core.privacy.randomness.add_noise", pinned)
    monkeypatch.setattr("secrets.token_hex", lambda _: "the key of the replicas' sums")

    def overhear(seed):
        def train(group):
            model = DistributedDataParallel(Branching(), process_group=group, bucket_cap_mb=0.0001)
            optimizer, loader = private(model, samples(seed + group.rank()), lr=0.1)
            guard = gradward.protect(model, optimizer, rule=rule, seed=0)
            wire[group.rank()].clear()
            for x, y in batches(loader, 4):
                guard.observe(loss=step(model, optimizer, x, y)[1])

        run_ranks(3, train)
        return [[out.numpy().tobytes() for out in wire[rank]] for rank in range(3)]

    first = overhear(0)
    assert len(first[0]) > 8
    assert first == overhear(10)


def test_noise_names_nobody_and_a_rank_that_flips_is_named_and_undone_but_its_steps_stay_spent():
    def train(group):
        terms = {"lr": 0.3, "epsilon": 8, "steps": 60}
        # Under auto the flipped gradients would be left out from the first, with nothing to undo.
        options = {"rule": "mean", "rollback": True, "on_event": heard.append}
        model, optimizer, loader, guard = job(group, terms=terms, **options)
        for at, (x, y) in enumerate(batches(loader)):
            if at == 20 and group.rank() == 3:
                for weight in model.parameters():
                    weight.register_hook(lambda gradient: -10 * gradient)
            step(model, optimizer, x, y)
        x, y = samples(9).tensors
        guard.close()
        return list(guard.named), at, loader.epsilon, (model(x).argmax(1) == y).float().mean()

    heard = []
    for named, last, epsilon, accuracy in run_ranks(4, train):
        assert (named, last) == ([3], 59)
        assert 7.98 < epsilon <= 8
        assert accuracy > 0.55  # About 0.75, and guessing gives a third.
    assert {event.kind for event in heard} >= {"named", "rolled_back", "privacy"}


@pytest.mark.parametrize("verify", [False, True])
def test_all_ranks_stop_where_the_poorest_does_and_each_epsilon_is_reported(tmp_path, verify, caplog):
    optimizer, loader = private(model := network(), ledger=tmp_path / "1.json")
    for x, y in batches(loader, 5):  # An earlier run, which only this rank's ledger knows of.
        step(model, optimizer, x, y)

    def train(group):
        terms = {"lr": 0.1, "epsilon": 1, "ledger": tmp_path / f"{group.rank()}.json"}
        model, optimizer, loader, guard = job(group, terms=terms, run_dir=tmp_path / "run", verify=verify)
        steps = len([step(model, optimizer, x, y) for _ in range(5) for x, y in loader])
        guard.close()
        return steps, loader.epsilon, guard.summary(), weights(model)

    steps, epsilons, summaries, ends = zip(*run_ranks(3, train), strict=True)
    same_on_all(ends)
    assert caplog.text.count("ledger is empty, and another's counts 5 steps") == 2
    assert set(steps) == {private(network(), epsilon=1)[1].steps_left - 5}
    assert epsilons[0] == epsilons[2] < epsilons[1] <= 1
    report = write_report(tmp_path / "run")
    assert report.verification.ok
    for claims in report.document()["privacy"], *(summary["privacy"] for summary in summaries):
        assert [claim["worker"] for claim in claims] == [0, 1, 2]
        assert [claim["epsilon"] for claim in claims] == pytest.approx(epsilons, rel=1e-4)
    assert f"epsilon {epsilons[1]:.3g} of 1, at delta 1e-05" in str(summaries[0])
    assert f"<td>1</td><td>{epsilons[1]:.3g}</td>" in report.path.read_text()


def with_opacus(group, _):
    model = DistributedDataParallel(network(), process_group=group)
    terms = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 1}
    gradward.protect(model, opacus.optimizers.DPOptimizer(torch.optim.SGD(model.parameters()), **terms))


def inside_ddp(group, _):
    """DDP would send the raw gradients, before Opacus has clipped them."""
    model = DistributedDataParallel(opacus.GradSampleModule(network()), process_group=group)
    gradward.protect(model, torch.optim.SGD(model.parameters()))


def partly(group, ranks, part=lambda model: model):
    model = DistributedDataParallel(network(), process_group=group)
    if group.rank() in ranks:
        private(part(model))
    gradward.protect(model, torch.optim.SGD(model.parameters()))


def too_late(group, _):
    model = DistributedDataParallel(network(), process_group=group)
    gradward.protect(model, optimizer := torch.optim.SGD(model.parameters()))
    private(model, optimizer=optimizer)


def one_ledger(group, folder):
    for turn in range(3):
        model = DistributedDataParallel(network(), process_group=group)  # Also a barrier.
        if turn == group.rank():
            mine = model, private(model, ledger=folder / "all.json")[0]
    gradward.protect(*mine)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda group, _: job(group, replay=lambda *_: None), "replay cannot go with make_private"),
        (lambda group, _: job(group, redundancy=3), "redundancy cannot go with make_private"),
        (lambda group, _: job(group, topology="gossip"), "cannot go with a topology"),
        (lambda group, _: job(group, terms={"clip": 1 + 2 * (group.rank() == 1)}), "noise of rank 1"),
        (lambda group, _: partly(group, [0]), "must call protect.. alike.*private"),
        (lambda group, _: partly(group, [0, 1, 2], lambda model: model.module[0]), "Only a part"),
        (with_opacus, "noise on rank 0.*gradward.make_private"),
        (inside_ddp, "gradward.make_private"),
        (too_late, "before protect"),
        (one_ledger, "a file of its own"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(start, message, tmp_path):
    def refused(group):
        with pytest.raises(gradward.ConfigError, match=message):
            start(group, tmp_path)

    run_ranks(3, refused)


def test_opacus_around_a_protected_job_is_stopped_at_its_first_step():
    """Its optimizer replaces the guard's update, and then calls the one that protect() was given."""

    def train(group):
        model = DistributedDataParallel(network(), process_group=group)
        gradward.protect(model, plain := torch.optim.SGD(model.parameters(), lr=1))
        terms = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": BATCH}
        wrapped = opacus.GradSampleModule(model)
        x, y = samples(group.rank())[:BATCH]
        with pytest.raises(gradward.ConfigError, match="Opacus's own"):
            step(wrapped, opacus.optimizers.DPOptimizer(plain, **terms), x.requires_grad_(), y)
        assert torch.equal(model.module[0].weight, network()[0].weight)

    run_ranks(3, train)
