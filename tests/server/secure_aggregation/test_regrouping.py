"""The server never gets sums over two groups of one model, or of one gradient."""

import os
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradward
from gradward._server.secure_aggregation import ledger
from gradward._server.secure_aggregation.ledger import FILE, Conflict, Ledger, sketch_of
from tests.server.jobs import Site, loss_on, together, until
from tests.server.secure_aggregation.bench import GARBAGE, MaskedBench, mean
from tests.server.secure_aggregation.test_steps import close
from tests.server.secure_aggregation.test_trust import ROW, told

pytestmark = pytest.mark.usefixtures("keys_verified_once")
GOLDEN = Path(__file__).parent / "golden" / "masked-groups-v1.db"


def without_w3(group):
    return {name: card for name, card in group.items() if name != "w3"}


def blurred(row):
    """As another order of the same samples would make it."""
    return row * (1 + 1e-6 * torch.randn(len(row)))


def test_a_late_worker_with_full_batches_is_never_exposed(tmp_path):
    site, sums = Site(tmp_path), defaultdict(set)

    def train(name):
        link, model, optimizer = site.connect(name, secure_groups=3)
        with link:
            while not link.finished:
                optimizer.zero_grad()
                loss_on(model, name, 0).backward()
                model.weight.grad.copy_(blurred(model.weight.grad[0]))
                if (name, link.step) == ("w1", 2):
                    until(lambda: job.step > 2)
                optimizer.step()

    def spy(batch):
        if site.server.coordinator.status()["groups"]:
            sums[job.learner.digest()] |= {*site.server.coordinator.status()["groups"]}
        compute(batch)

    names = [f"w{at}" for at in range(10)]
    list(map(site.credentials, names))
    with site.serving(workers=10, steps=6, secure_groups=3, deadline=1) as job:
        compute, site.server.coordinator.compute = site.server.coordinator.compute, spy
        together(*(lambda name=name: train(name) for name in names))
    assert job.finished
    assert site.heard("short_step")
    for groups in sums.values():
        members = [name for group in groups for name in group]
        assert len(members) == len(set(members))
    assert all((tmp_path / name / FILE).stat().st_mode & 0o77 == 0 for name in names)


@pytest.mark.parametrize("change", ["nothing", "buffers", "job", "server restarts", "worker restarts"])
@pytest.mark.parametrize("row", [ROW, torch.zeros(16)])
def test_a_worker_masks_for_one_group_at_each_model(change, row):
    model = nn.BatchNorm1d(8)
    bench = MaskedBench(4, model=model)
    assert bench.workers["w0"].wrap(row).body
    if change == "server restarts":
        bench = MaskedBench(4, model=model, saved=bench.saved(), workers=bench.workers)
    if change == "worker restarts":
        header = bench.workers["w0"].header
        bench.restart("w0")
        header.fields["masking"]["group"]["w0"] = vars(bench.collector.signed_keys["w0"]).copy()
        del header.fields["masking"]["group"]["w0"]["digest"]
        bench.workers["w0"].header = header
    worker = bench.workers["w0"]
    worker.model.running_mean += change == "buffers"
    worker.header.fields["masking"]["job"] += "x" * (change == "job")
    told(worker, without_w3, step=1)
    submission = worker.wrap(torch.randn(16))
    assert not submission.body
    assert submission.fields["sent_to"] == {"group": ("w0", "w1", "w2", "w3"), "same_model": True}
    told(worker, step=2)
    assert worker.wrap(torch.randn(16)).body
    worker.model.weight.data += 1
    told(worker, without_w3, step=3)
    assert worker.wrap(torch.randn(16)).body


def test_a_nudged_model_does_not_get_a_gradient_into_a_second_group():
    worker = MaskedBench(4).workers["w0"]
    assert worker.wrap(ROW).body
    worker.model.values.data[0] += 1e-9
    told(worker, without_w3, step=1)
    assert worker.wrap(blurred(ROW)).fields["sent_to"]["same_model"] is False
    told(worker, without_w3, step=2)
    assert worker.wrap(ROW + torch.randn(16)).body


@pytest.mark.parametrize("n", [10, 12])
def test_a_worker_that_is_late_once_keeps_its_group(n):
    bench = MaskedBench(n)
    groups, rows = bench.groups, bench.rows()
    late = rows.pop("w1")
    bench.send_all(rows)
    bench.now += 3
    if n == 12:  # The other groups are a quorum.
        bench.step({})
        bench.send_all({"w1": late})
        bench.step(bench.rows(w1=None))
    else:
        assert bench.coordinator.seconds_left() > 0
        close(bench.step({"w1": late}), mean(rows | {"w1": late}))
    close(bench.step(rows := bench.rows()), mean(rows))
    assert (bench.groups, bench.guard.assigner.deals) == (groups, 1)


@pytest.mark.parametrize("cause", ["taken back", "no learning rate"])
def test_groups_stay_while_the_model_does(cause):
    bench = MaskedBench(9)
    learner, groups = bench.learner, bench.groups
    if cause == "taken back":
        learner._validation, learner._max_rise, learner.loss = lambda m: 1e9 * m.values.abs().sum(), 0.1, 0.0
    else:
        learner.optimizer.param_groups[0]["lr"] = 0
    bench.restart("newcomer")
    for _ in range(3):
        bench.step(bench.rows(w4=GARBAGE))
        assert bench.groups == groups
    assert not bench.weights.any()
    learner._max_rise, learner.optimizer.param_groups[0]["lr"] = torch.inf, 1
    bench.step(bench.rows())
    assert bench.group_of("newcomer")
    assert not bench.kinds("withheld")


@pytest.mark.parametrize("workers_restart", [False, True])
@pytest.mark.parametrize("same_job", [False, True])
def test_a_server_that_has_lost_its_groups_learns_them_from_the_workers(workers_restart, same_job):
    before = MaskedBench(10)
    groups, rows, saved = before.groups, before.rows(), before.saved()
    before.step(rows)
    saved["masking"]["suspicion"]["groups"] = ()
    saved["masking"]["job"] += "x" * (not same_job)
    for name in before.names if workers_restart else ():
        before.restart(name)
    bench = MaskedBench(10, saved=saved, workers=before.workers)
    assert bench.groups != groups
    assert not bench.step({name: blurred(row) for name, row in rows.items()}).any()
    assert {*bench.groups} == {*groups}
    close(bench.step(rows), mean(rows))


def test_a_job_that_resumes_without_a_worker_moves_on_before_it_regroups():
    before = MaskedBench(10)
    groups, saved = before.groups, before.saved()
    before.step(before.rows())
    del before.workers["w1"]
    bench = MaskedBench(10, saved=saved, workers=before.workers)
    assert bench.wait() == 8
    assert bench.groups == tuple(group for group in groups if "w1" not in group)
    assert bench.step(bench.rows(w1=None)).any()
    close(bench.step(rows := bench.rows(w1=None)), mean(rows))
    assert not bench.kinds("withheld", "void_step")


def test_a_job_that_cannot_move_waits_for_its_worker_and_says_so():
    bench = MaskedBench(4)
    bench.send_all(bench.rows(w1=None))
    bench.now += 100
    assert bench.coordinator.seconds_left() is None
    assert "lack 'w1'" in bench.coordinator.trouble
    assert FILE in bench.coordinator.trouble
    bench.restart("w1")
    bench.step({})
    close(bench.step(rows := bench.rows()), mean(rows))


def test_sketches_tell_other_gradients_from_the_same():
    generator, book = np.random.default_rng(0), Ledger(None)
    parts = [generator.standard_normal(size, np.float32) for size in (70_000, 33, 0)]
    assert book.claim(b"first", sketch_of(parts), ("a", "b")) is None
    for at, (change, same) in enumerate([(1e-6, True), (1e-4, True), (1e-2, False), (1, False)]):
        other = [part + change * generator.standard_normal(len(part), np.float32) for part in parts]
        assert (book.claim(bytes([at]), sketch_of(other), ("a", "c")) is not None) == same


def test_old_gradients_are_forgotten_and_old_models_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "REMEMBERED", 4)
    sketches, book = np.eye(32), Ledger(tmp_path / FILE)
    for at in range(6):
        book.claim(bytes([at]), sketches[at], ("a", "b"))
    for each in book, Ledger(tmp_path / FILE):
        assert each.claim(b"new", sketches[2], ("a", "c")) == Conflict(("a", "b"), False)
        assert each.claim(bytes([0]), sketches[9], ("a", "c")) == Conflict(("a", "b"), True)
    assert book.claim(b"new", sketches[1], ("a", "c")) is None


def test_a_ledger_of_version_1_still_binds(tmp_path):
    book = Ledger(Path(shutil.copy(GOLDEN, tmp_path)))
    assert book.claim(b"model", np.zeros(32), ("a", "c")) == Conflict(("a", "b"), True)
    assert book.claim(b"other", sketch_of([np.arange(100.0)]), ("a", "c")) == Conflict(("a", "b"), False)


def test_a_ledger_that_cannot_be_read_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / FILE).write_bytes(b"not a database" * 100)
    with pytest.raises(gradward.ArtefactError, match="move it away"):
        Ledger(path)
    assert path.read_bytes() == b"not a database" * 100
    path.unlink()
    with closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version = 2")
    with pytest.raises(gradward.ArtefactError, match="Upgrade gradward"):
        Ledger(path)


def test_a_worker_with_a_read_only_folder_says_so_and_still_keeps_to_one_group(monkeypatch, caplog):
    worker = MaskedBench(4).workers["w0"]
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    assert worker.wrap(ROW).body
    told(worker, without_w3, step=1)
    assert not worker.wrap(ROW + 5).body
    assert "cannot be written" in caplog.text
    assert not list(worker.folder.iterdir())
