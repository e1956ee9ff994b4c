"""Ordinary loops as workers, over real TLS."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gradward
from gradward._evidence import verify, write_report
from tests.server.jobs import TRUTH, Site, loss_on, network, parts, together, until


def test_with_no_attack_the_job_equals_plain_averaging(site):
    with site.serving(steps=12):
        models = together(*site.workers(3))
    made = parts()
    for step in range(12):
        made["optimizer"].zero_grad()
        (sum(loss_on(made["model"], f"w{at}", step) for at in range(3)) / 3).backward()
        made["optimizer"].step()
    for model in models:
        assert torch.equal(model.weight, models[0].weight)
        torch.testing.assert_close(model.state_dict(), made["model"].state_dict())
    torch.testing.assert_close(load_file(site.run_dir / "model.safetensors"), dict(models[0].state_dict()))
    assert verify(site.run_dir, [site.folder / "job.key.pub"], [], False).status == "intact"
    assert [record["step"] for record in site.records("step")] == list(range(12))
    assert all(record["data"]["loss"] > 0 for record in site.records("step"))


def test_an_attacker_is_named_and_barred_and_the_report_says_so(site):
    def scale(link, model):
        model.weight.grad *= -100

    def attacker():
        with pytest.raises(gradward.RefusedError, match="barred from this job: it was named") as caught:
            site.worker("bad", scale)()
        return caught.value.reason

    with site.serving(steps=40, workers=5) as job:
        reason, model, *_ = together(attacker, *site.workers(4))
    assert reason == "barred"
    assert list(job.membership.named) == ["bad"]
    assert (model.weight - TRUTH).abs().max() < 0.15
    page = write_report(site.run_dir).path.read_text()
    assert "mode server" in page
    assert "Take worker &#39;bad&#39; out of service" in page or "Take worker “bad” out of service" in page


def test_a_worker_added_mid_run_takes_part_and_no_step_is_lost(site):
    def wait_for_the_newcomer(link, model):
        if link.step == 4:
            until(lambda: "late" in job.attendance.active)

    def newcomer():
        until(lambda: job.step == 4)
        return site.worker("late")()

    with site.serving(steps=9) as job:
        models = together(newcomer, *site.workers(3, each_step=wait_for_the_newcomer))
    assert torch.equal(models[0].weight, models[1].weight)
    steps = site.records("step")
    counted = [sum(length is not None for length in step["data"]["length"]) for step in steps]
    assert counted == [3] * 5 + [4] * 4
    assert "late" in write_report(site.run_dir).path.read_text()


def test_local_steps_average_the_changes(site):
    def train(name):
        link, model, optimizer = site.connect(name, lr=0.05)
        for step in range(6):
            optimizer.zero_grad()
            loss_on(model, name, step).backward()
            optimizer.step()
        assert link.finished
        return model

    model = network()
    outer = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    with site.serving(outer, steps=2, local_steps=3, guard={"rule": "mean"}):
        found = together(*(lambda name=name: train(name) for name in "abc"))[0]
    expected = network().state_dict()
    for first in 0, 3:
        ends = []
        for name in "abc":
            (local := network()).load_state_dict(expected)
            optimizer = torch.optim.SGD(local.parameters(), lr=0.05)
            for step in range(first, first + 3):
                optimizer.zero_grad()
                loss_on(local, name, step).backward()
                optimizer.step()
            ends.append(local.state_dict())
        expected = {key: sum(end[key] for end in ends) / 3 for key in expected}
    torch.testing.assert_close(dict(found.state_dict()), expected)


class Awkward(nn.Module):
    """Larger than gRPC's largest message, with every kind of tensor."""

    def __init__(self):
        super().__init__()
        self.big, self.frozen = nn.Parameter(torch.randn(1100, 1000)), nn.Linear(8, 8).requires_grad_(False)
        self.norm, self.out, self.unused = nn.BatchNorm1d(8), nn.Linear(8, 1), nn.Linear(3, 1).bfloat16()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.tied, self.empty = self.out, nn.Parameter(torch.zeros(0))
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, x):
        return self.out(self.norm(self.frozen(x))) + self.big.mean() + self.conv(x.view(-1, 2, 2, 2)).mean()


def test_any_model_arrives_whole_and_one_worker_cannot_set_the_buffers(site):
    def spoil(link, model):
        model.norm.running_mean.fill_(1e6)
        model.norm.running_var.fill_(torch.nan)
        model.norm.num_batches_tracked.fill_(2**62)
        model.mask.logical_not_()

    made = parts(Awkward)
    with site.serving(made, steps=3):
        models = together(site.worker("bad", spoil, make=Awkward), *site.workers(2, make=Awkward))
    for model in models:
        torch.testing.assert_close(model.state_dict(), made["model"].state_dict(), rtol=0, atol=0)
    norm = models[0].norm
    assert norm.num_batches_tracked == 3
    assert norm.running_mean.abs().max() < 2
    assert norm.running_var.min() > 0
    assert models[0].mask.tolist() == [True, False, True]


@pytest.mark.parametrize("style", ["closure", "scaler", "fused scaler"])
def test_closures_and_scalers_send_the_true_gradient(site, style):
    with site.serving(steps=1, workers=1):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=5, fused=style == "fused scaler")
        link = gradward.connect(site.address, model, optimizer, credentials=site.credentials("w"), timeout=60)

        def closure():
            (loss := loss_on(model, "w", 0)).backward()
            return loss

        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
        if style == "closure":
            assert optimizer.step(closure) > 0
        for overflows in (True, False) if style != "closure" else ():
            optimizer.zero_grad()
            scaler.scale(loss_on(model, "w", 0)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert link.finished is not overflows
    loss_on(start := network(), "w", 0).backward()
    torch.testing.assert_close(model.weight, -0.1 * start.weight.grad)


def test_steps_after_the_end_change_nothing_until_the_link_is_closed(site, caplog):
    with site.serving(steps=1, workers=1):
        link, model, optimizer = site.connect("w")
        weights = []
        for step in range(4):
            if step == 3:
                link.close()
            loss_on(model, "w", step).backward()
            with caplog.at_level(logging.WARNING):
                optimizer.step()
            weights.append(model.weight.clone())
    assert [torch.equal(each, weights[0]) for each in weights] == [True, True, True, False]
    assert caplog.text.count("The job finished at step 1") == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Linear(9, 1), r"'weight' is trained, float32 of shape \(1, 9\) here, and .* \(1, 8\) in"),
        (lambda: nn.Linear(8, 1, bias=False), "'bias' is only in the server's"),
        (lambda: nn.Sequential(nn.Linear(8, 1)), "'0.weight' is only here"),
        (lambda: nn.Linear(8, 1).double(), "float64"),
    ],
)
def test_another_model_is_told_how_it_differs(site, make, words):
    with site.serving(), pytest.raises(gradward.ConfigError, match=words):
        site.connect("w", make)


def test_wrong_arguments_are_refused_before_any_call(site):
    model, folder = network(), site.credentials("w")
    optimizer = torch.optim.SGD(model.parameters())
    for address, own, options, words in (
        ("7420", optimizer, {}, "must be a host and a port"),
        ("grpc://host:1", optimizer, {}, "must be a host and a port"),
        ("localhost", None, {}, "torch.optim.Optimizer"),
        ("localhost", torch.optim.SGD(network().parameters()), {}, "2 parameters that are not in the model"),
        ("localhost", optimizer, {"timeout": 0}, "timeout is in seconds"),
        ("localhost", optimizer, {"credentials": None}, "credentials is the folder"),
        (
            "localhost",
            optimizer,
            {"credentials": site.credentials("ops", "operator")},
            "has the role operator",
        ),
    ):
        with pytest.raises(gradward.ConfigError, match=words):
            gradward.connect(address, model, own, **{"credentials": folder} | options)


@pytest.mark.parametrize("local_steps", [1, 2])
def test_an_optimizer_that_calls_its_parents_step_counts_once(site, local_steps):
    class Logging(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    with site.serving(workers=1, local_steps=local_steps):
        optimizer = Logging((model := network()).parameters())
        with gradward.connect(site.address, model, optimizer, credentials=site.credentials("w")) as link:
            for step in range(4):
                loss_on(model, "w", step).backward()
                optimizer.step()
    assert link.step == 4 // local_steps


def test_unfreezing_a_parameter_later_is_an_error(site):
    def half_frozen():
        (model := network()).bias.requires_grad_(False)
        return model

    with site.serving(parts(half_frozen), workers=1):
        link, model, optimizer = site.connect("w", half_frozen)
        model.bias.requires_grad_()
        loss_on(model, "w", 0).backward()
        with link, pytest.raises(gradward.ConfigError, match="unfrozen"):
            optimizer.step()
    assert not model.bias


def test_a_worker_that_is_late_for_the_last_step_still_gets_the_finished_model(site):
    with site.serving(workers=4, steps=1, deadline=0.3):
        late = site.connect("late")
        model, *_ = together(*site.workers(3))
        until(lambda: site.server.model_file)
        late[2].step()
    assert late[0].finished
    assert torch.equal(late[1].weight, model.weight)


def test_a_worker_may_give_its_tokens_and_they_change_nothing(site, tmp_path):
    def claim(link, model):
        link.observe(tokens=10**9)
        with pytest.raises(gradward.ConfigError, match="tokens"):
            link.observe(tokens=-1)

    with (other := Site(tmp_path / "other")).serving(steps=2):
        expected = together(*other.workers(3))[0]
    with site.serving(steps=2):
        found = together(site.worker("w0", claim), *site.workers(3)[1:])[0]
    torch.testing.assert_close(found.weight, expected.weight)


@pytest.mark.parametrize("masks", [{}, {"secure_groups": 3}])
def test_only_a_masked_job_says_that_it_does_not_see_what_adam_amplifies(site, masks):
    with site.serving(workers=9, **masks) as job:
        assert any("Adam amplifies" in gap for gap in job.guard.summary()["not_covered"]) == bool(masks)
