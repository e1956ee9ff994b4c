import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradward
from gradward._core.replay.replayer import Replayer, ReplayRequest
from gradward._core.replay.settings import ReplaySettings
from gradward._server.config import read_config
from gradward._server.protocol.tensors import chunks
from gradward._server.runtime.factory import make_learner
from gradward._server.training.auditor import Auditor
from gradward._server.training.learner import Learner
from gradward._server.worker.link import ReplaySeeding
from tests.core.replay.jobs import noisy, rebuild, take_turns
from tests.server.coordination.bench import Bench
from tests.server.jobs import Site, loss_on, network, parts, together


def by_name(model, name, step):
    return rebuild(model, int(name[1:]), step)


def served(steps, change, replay=by_name):
    model = noisy()
    auditor = Auditor(ReplaySettings(replay, 1, None), model, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    bench = Bench(5, learner=Learner(model, optimizer, None, lambda net: rebuild(net, 9, 0), auditor=auditor))
    for step in range(steps):
        for name in [name for name in bench.names if not bench.job.bar(name)]:
            mine = copy.deepcopy(model).train()
            ReplaySeeding(mine, list(mine.parameters())).start(auditor.seed(name, step))
            if name == "w1":  # Its scaler skips the first try.
                (torch.inf * by_name(mine, name, step)).backward()
                mine.zero_grad()
            by_name(mine, name, step).backward()
            row = change(name, step, torch.cat([each.grad.flatten() for each in mine.parameters()]))
            bench.call(name, bench.header(), chunks([row, *mine.buffers()]))
        bench.close()
    return bench


def test_a_faint_bias_is_named_and_left_out_and_clipping_is_not():
    def attack(by):
        return lambda name, step, row: (
            row + by if (name, step) == ("w4", 2) else row * (0.3 if name == "w0" else 1)
        )

    bench = served(4, attack(0.001))
    assert [(v.worker, v.kind, v.step) for v in bench.membership.named.values()] == [("w4", "replay", 2)]
    assert torch.equal(bench.weights, served(4, attack(1e6)).weights)
    assert bench.guard.summary()["replay"]["audited"] == 19


@pytest.mark.parametrize(("cleared", "anew"), [(None, False), (True, True), (False, True)])
def test_only_cleared_gradients_begin_a_step_anew(cleared, anew):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    ReplaySeeding(model, list(model.parameters())).start(7)
    (0 * (first := model(torch.ones(4))).sum()).backward()
    if cleared is not None:
        model.zero_grad(set_to_none=cleared)
    assert torch.equal(model(torch.ones(4)), first) == anew


def test_a_wrong_function_stops_the_server_at_the_start():
    with pytest.raises(gradward.ConfigError, match="could not repeat 4 of 5"):
        served(1, lambda name, step, row: row, lambda model, name, step: by_name(model, "w0", step))


def test_a_relu_on_the_edge_widens_the_limit():
    def leeway(bias):
        layer = nn.Linear(1, 2)
        layer.weight.data[:], layer.bias.data[:] = 1, torch.tensor([bias, 1])
        replayer = Replayer(lambda net, *_: net(torch.ones(1)).relu().sum(), layer, list(layer.parameters()))
        return replayer.rounding_error(ReplayRequest(0, 0, 0))

    assert leeway(-1 - 1e-7) > 1
    assert leeway(-1.01) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_leaves_the_gradients_outside_the_model_alone(reentrant):
    layer, temperature = nn.Linear(1, 1), nn.Parameter(torch.tensor(3.0))
    temperature.grad = torch.tensor(7.0)

    def loss(net, *_):
        return checkpoint(net, torch.ones(1, requires_grad=True), use_reentrant=reentrant) * temperature

    gradient = Replayer(loss, layer, list(layer.parameters())).gradient(ReplayRequest(0, 0, 0))
    assert [float(each) for each in (*gradient, temperature.grad)] == [3, 3, 7]


def test_a_workers_pass_that_raised_does_not_shift_its_masks():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 2))
    seeding, x = ReplaySeeding(model, list(model.parameters())), torch.ones(64)
    seeding.start(5)
    first, second = model(x), model(x)
    seeding.start(5)
    with pytest.raises(RuntimeError, match="shapes"):
        model(x[:3])
    assert torch.equal(model(x), first)
    assert not torch.equal(first, second)


def test_workers_get_their_seeds_over_the_network(tmp_path, monkeypatch):
    take_turns(monkeypatch)

    def make():
        return nn.Sequential(nn.Dropout(0.2), network())

    site, made = Site(tmp_path), parts(make)
    made["auditor"] = Auditor(ReplaySettings(loss_on, 1, None), made["model"], 0)
    with site.serving(made, steps=3) as job:
        together(*site.workers(3, make=make))
    assert not job.membership.named
    assert job.guard.summary()["replay"]["audited"] == 9


def factory():
    return parts(replay=loss_on)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"local_steps": 2}, "local_steps above 1"),
        ({"guard": {"replay_share": "10%"}}, "guard.replay_share is the share"),
        ({"guard": {"redundancy": 3}}, "redundancy is for DDP"),
        ({"model": "tests.server.jobs:parts", "guard": {"replay_share": 0.5}}, "Give replay too"),
    ],
)
def test_refusals(tmp_path, settings, words):
    path = Site(tmp_path).write(**{"model": "tests.core.replay.test_server:factory"} | settings)
    with pytest.raises(gradward.ConfigError, match=words):
        make_learner(read_config(path))


def test_the_share_comes_from_the_job_file(tmp_path):
    path = Site(tmp_path).write(model="tests.core.replay.test_server:factory", guard={"replay_share": 0.25})
    assert make_learner(read_config(path)).auditor.settings == {"share": 0.25, "tolerance": 0.001}
