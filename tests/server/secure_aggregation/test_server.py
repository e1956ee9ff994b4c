"""Masked jobs over real TLS."""

import numpy as np
import pytest
import torch
from torch import nn

import gradward
from gradward._cli.server import _status_lines
from gradward._evidence import verify
from gradward._server.config import read_config
from gradward._server.protocol.wire import Header
from gradward._server.runtime.factory import make_learner
from gradward._sim.demo.plan import DemoPlan
from gradward._sim.demo.preflight import check_plan
from tests.server.jobs import WAIT, Site, loss_on, network, parts, together
from tests.server.secure_aggregation.test_fixed_point import looks_uniform


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def wide():
    model = network()
    model.unused = nn.Parameter(torch.zeros(20_000))
    return model


def test_the_server_gets_only_noise_and_trains_as_without_masks(site, tmp_path):
    with (plain := Site(tmp_path / "plain")).serving(workers=7, steps=4, guard={"rule": "mean"}):
        expected = together(*plain.workers(7))[0]
    with site.serving(parts(wide), workers=7, steps=4, secure_groups=3) as job:
        received, compute = [], site.server.coordinator.compute

        def spy(batch):
            assert all(upload.loss is None for upload in batch.uploads.values())
            received.extend(
                job.inbox.rows[up.slot].numpy().view("<u4")[:-1].copy() for up in batch.uploads.values()
            )
            compute(batch)

        site.server.coordinator.compute = spy
        found = together(*site.workers(7, make=wide, secure_groups=3))[0]
    torch.testing.assert_close(found.weight, expected.weight, rtol=0, atol=1e-5)
    assert len(received) == 28
    assert len({row[100:104].tobytes() for row in received}) == 28
    assert looks_uniform(np.concatenate(received), 1e-9)
    steps = site.records("step")
    assert sorted(map(len, steps[0]["data"]["groups"])) == [3, 4]
    assert steps[-1]["data"]["loss"] < steps[0]["data"]["loss"]
    assert "Secure aggregation: groups of 3" in str(job.guard.summary())
    assert verify(site.run_dir, [site.folder / "job.key.pub"], [], False).status == "intact"


def test_workers_follow_a_restart_and_go_on_without_one_that_has_left(site):
    settings = {"workers": 4, "steps": 5, "secure_groups": 2}
    with site.serving(**settings) as job:
        workers = together(*(lambda at=at: site.connect(f"w{at}") for at in range(4)))
        groups = site.server.coordinator.status()["groups"]
        with site.client("ops", "operator") as operator:
            status = Header(operator.ask(WAIT, op="status")[1]).fields
        assert f"Masked groups: {', '.join(groups[0])}; {', '.join(groups[1])}." in _status_lines(status)

        def train(link, model, optimizer, name, until):
            while link.step < until:
                loss_on(model, name, link.step).backward()
                optimizer.step()
            if until > 1:
                link.close()

        together(*(lambda at=at: train(*workers[at], f"w{at}", 1) for at in range(4)))
    with site.serving(**settings) as job:
        together(*(lambda at=at: train(*workers[at], f"w{at}", 5 if at else 2) for at in range(4)))
    assert job.finished
    dealt = [record["data"].get("groups") for record in site.records("step")]
    assert [*map(tuple, dealt[0])] == [*groups]
    assert dealt[1:] == [None, None, [["w1", "w2", "w3"]], None]


@pytest.mark.parametrize(
    ("settings", "words"), [({}, "plain gradients"), ({"secure_groups": 2}, "groups of 2")]
)
def test_a_worker_that_insists_does_not_join_a_job_that_offers_less(site, settings, words):
    with site.serving(**settings) as job, pytest.raises(gradward.RefusedError, match=words):
        site.connect("w", secure_groups=3)
    assert not job.members.joined
    with pytest.raises(gradward.ConfigError, match="from 2 to 32"):
        site.connect("w", secure_groups=True)


def test_local_steps_and_a_trusted_reference_work_under_masks(site):
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x.double())

    def make():
        return Wide(8, 1, dtype=torch.float64)

    made = parts(make, lr=1.0, validation=lambda model: loss_on(model, "server", 0))
    with site.serving(
        made, workers=2, steps=3, secure_groups=2, local_steps=2, guard={"rule": "fltrust"}
    ) as job:
        first = job.learner.loss
        together(*site.workers(2, make=make))
    assert job.learner.loss < first / 2


def replayed():
    return parts(replay=loss_on)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"model": "tests.server.secure_aggregation.test_server:replayed"},
            "cannot go with replay: an audit compares",
        ),
        ({"workers": ["a", "b", "c"], "weights": {"a": 1, "b": 1, "c": 2}}, r"cannot go with \[weights\]"),
        ({"guard": {"rule": "median", "momentum": 0.9}}, "cannot go with guard.momentum"),
        ({"workers": 9, "guard": {"rule": "krum", "f": 1}}, "9 workers make 3 groups of 3.*at least 5"),
        ({"workers": 2}, "need 3 workers"),
        ({"secure_groups": 1}, "from 2 to 32"),
        ({"secure_groups": "3"}, "from 2 to 32"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(site, settings, words):
    with pytest.raises(gradward.ConfigError, match=words):
        make_learner(read_config(site.write(**{"secure_groups": 3} | settings)))


@pytest.mark.parametrize(
    ("workers", "quorum", "f"), [(3, 1, 0), (8, 1, 0), (9, 2, 0), (10, 3, 1), (15, 4, 1), (21, 5, 2)]
)
def test_the_quorum_counts_groups(site, workers, quorum, f):
    spec = read_config(site.write(workers=workers, secure_groups=3)).spec
    assert (spec.quorum, spec.f) == (quorum, f)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"topology": "ddp"}, "needs --topology server"),
        ({"replay": 0.1}, "cannot go with replay"),
        ({"attackers": 2}, "takes 15 workers, not 10"),
    ],
)
def test_the_demo_refuses_what_cannot_work(options, words):
    usual = {"topology": "server", "workers": 10, "attackers": 1, "attack": "nan", "rule": "auto", "f": None}
    plan = DemoPlan(**usual | options, dataset="digits", data_dir=None, steps=1, seed=0, secure_groups=3)
    with pytest.raises(gradward.ConfigError, match=words):
        check_plan(plan)
