"""Validation, a changed schedule, and telling a job that learns from one that does not."""

import math
import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler as schedulers

from gradward import ConfigError, QuorumError
from gradward._server.runtime.signed_state import Packer, unpack
from gradward._server.training.learner import Learner
from gradward._server.training.progress import Progress
from tests.server.coordination.bench import Bench, Vector
from tests.server.training.test_defence import validated


def test_adam_on_raw_pixels_trains_though_its_first_steps_overshoot():
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32), torch.tensor(labels)
    held, train = torch.arange(0, len(y), 4), torch.arange(len(y))[torch.arange(len(y)) % 4 > 0]
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    learner = Learner(model, optimizer, None, lambda model: cross_entropy(model(x[held]), y[held]), 0.5)
    bench, losses = Bench(3, learner=learner), [learner.loss]
    for _ in range(100):
        batches = train[torch.randint(len(train), (3, 32))]
        rows = [torch.autograd.grad(cross_entropy(model(x[at]), y[at]), model.parameters()) for at in batches]
        bench.step([torch.cat([part.flatten() for part in row]) for row in rows])
        losses.append(learner.loss)
    assert (model(x[held]).argmax(1) == y[held]).float().mean() > 0.95
    assert bench.kinds("step_rejected", "step_shortened")[:2] == ["step_rejected", "step_shortened"]
    assert all(new <= old + 0.5 * max(old, losses[0] / 10) for old, new in pairwise(losses))


@pytest.mark.parametrize(("rate", "dies"), [(0.3, True), (0.01, False)])
def test_a_network_whose_units_die_at_once_has_diverged(rate, dies):
    torch.manual_seed(1)
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32), torch.tensor(labels)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    bench = Bench(3, learner=Learner(model, torch.optim.SGD(model.parameters(), rate, 0.9)))
    for _ in range(50):
        batches = torch.randint(len(y), (3, 32))
        rows = [torch.autograd.grad(cross_entropy(model(x[at]), y[at]), model.parameters()) for at in batches]
        bench.step([torch.cat([part.flatten() for part in row]) for row in rows])
    assert ((model(x).argmax(1) == y).float().mean() < 0.2) == dies
    assert ("its units have died" in str(bench.job.assess())) == dies


def test_a_job_resumed_from_version_1_is_judged_against_its_first_validation_loss():
    learner = validated()
    learner.first_loss = 10 * learner.loss
    job = Bench(3, learner=learner).job
    job.resume(None, ())
    job.progress.note_step(True, 1.0, None)
    job.progress.note_validation(1.01 * learner.loss)
    assert job.progress.standstill("last", False) is None


def test_lasting_sabotage_never_gets_in_and_stops_the_job():
    bench = Bench(3, rule="mean", learner=validated())
    for _ in range(99):
        assert not bench.step([-100.0] * 3).any()
    with pytest.raises(QuorumError, match="100 steps in a row were taken back"):
        bench.step([-100.0] * 3)


class Halving:
    """It goes by how the training went, so stepping a fresh one does not bring it back."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length = optimizer, length

    def step(self):
        self.optimizer.param_groups[0]["lr"] *= 1 - bool(self.optimizer.state) / self.length

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.length = state["length"]


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "one cycle": lambda optimizer, length: schedulers.OneCycleLR(optimizer, 0.1, length),
    "lambda": lambda optimizer, length: schedulers.LambdaLR(optimizer, lambda step: 1 - step / length),
    "warm-up": lambda optimizer, length: schedulers.SequentialLR(
        optimizer,
        [schedulers.LinearLR(optimizer, 0.1, total_iters=5), schedulers.CosineAnnealingLR(optimizer, length)],
        [5],
    ),
    "chained": lambda optimizer, length: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(optimizer, 0.99), schedulers.PolynomialLR(optimizer, length)]
    ),
}


def scheduled(make, length, lr=0.1, source=None):
    model = Vector(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    learner = Learner(model, optimizer, make(optimizer, length))
    if source is not None:
        packer = Packer()
        state = unpack(packer.pack(source.state(), ""), {k: v.clone() for k, v in packer.tensors.items()})
        learner.load(source.schema.model.state_dict(), state, 40)
    return learner


def course(learner, steps):
    options = []
    for _ in range(steps):
        options.append((learner.rate, learner.optimizer.param_groups[0]["betas"]))
        learner.apply(torch.ones(2), torch.zeros(1, 0, dtype=torch.uint8))
    return options


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_longer_schedule_is_followed_from_the_step_that_the_job_is_at(make):
    course(short := scheduled(make, 40), 40)
    longer = scheduled(make, 80, source=short)
    assert course(longer, 40) == course(scheduled(make, 80), 80)[40:]
    assert "goes on with the new one, from its step 40" in longer.changes[0]
    assert next(iter(longer.optimizer.state.values()))["step"] == 80


@pytest.mark.parametrize("make", [*SCHEDULES.values(), Halving], ids=[*SCHEDULES, "own"])
def test_an_unchanged_schedule_goes_on_exactly_and_without_a_word(make):
    course(first := scheduled(make, 80), 40)
    second = scheduled(make, 80, source=first)
    assert course(second, 40) == course(first, 40)
    assert not second.changes


def test_a_new_rate_counts_under_a_scheduler_and_a_schedule_that_is_too_short_is_refused():
    make = SCHEDULES["cosine"]
    course(first := scheduled(make, 80), 40)
    assert scheduled(make, 80, 0.01, first).rate == pytest.approx(first.rate / 10)
    with pytest.raises(ConfigError, match="does not reach the checkpoint's step, 40"):
        scheduled(SCHEDULES["one cycle"], 20, source=first)


def followed(curve, kind, steps=400, noise=0.1):
    progress, draw = Progress("first", 0), partial(random.Random(0).lognormvariate, 0, noise)
    for step in range(steps):
        value = curve(step) * draw()
        progress.note_step(True, value if kind == "length" else 1.0, value if kind == "loss" else None)
        progress = Progress.restored(progress.state())
    return progress


def falling(step):
    return 0.2 + 2.1 * math.exp(-step / 30)


@pytest.mark.parametrize("kind", ["loss", "length"])
@pytest.mark.parametrize(
    ("curve", "noise"),
    [
        (falling, 0.1),
        (falling, 0.6),
        (lambda step: 2.0, 0.3),
        (lambda step: falling(step) * (50 if 100 <= step < 110 else 1), 0.1),
        (lambda step: math.nan if step == 200 else falling(step), 0.1),
    ],
    ids=["smooth", "noisy", "flat", "a spike", "one NaN"],
)
def test_a_healthy_curve_is_no_failure(kind, curve, noise):
    progress = followed(curve, kind, noise=noise)
    assert (progress.divergence(), progress.standstill("last", False)) == (None, None)
    assert progress.good_steps[-1] > 300


def test_a_noisy_loss_that_is_flat_is_no_failure_at_any_step():
    progress, draw = Progress("first", 0), random.Random(0)
    for _ in range(5000):
        progress.note_step(True, 1.0, draw.lognormvariate(0, 0.5))
        assert progress.divergence() is None


@pytest.mark.parametrize("low", [0.0, -3.0])
def test_a_loss_that_has_reached_zero_or_less_can_still_diverge(low):
    assert followed(lambda step: 2 if step < 9 else low if step < 390 else 1e9, "loss").divergence()


def test_overfitting_is_no_divergence_and_the_best_step_is_remembered():
    progress = Progress("first", 0)
    progress.note_validation(2.0)
    for step in range(1, 101):
        progress.note_step(True, 1.0, falling(step))
        progress.note_validation(0.5 + abs(step - 30) / 20)
    assert progress.divergence() is None
    assert "went from 2 by way of 0.5 to 4" in str(progress.standstill("last", False))
    assert 30 <= progress.good_steps[0] <= 34


@pytest.mark.parametrize(("spike", "dead"), [(None, False), (20, False), (200, True), (220, False)])
def test_weights_that_get_no_more_gradient_are_dead_only_soon_after_a_blow_up(spike, dead):
    progress = Progress("first", 0)
    for step in range(260):
        progress.note_reach(1000 if step <= 200 else 10)
        progress.note_step(True, 500 if step == spike else 1, 3 if step <= 200 else 2.3)
    assert (progress.divergence() is not None, progress.good_steps[0]) == (dead, 199 if dead else 259)


def test_the_last_message_vouches_only_for_a_loss_that_has_clearly_fallen():
    assert followed(falling, "loss").describe().startswith("Its training loss went")
    assert followed(lambda step: 2 - step / 4000, "loss", 100).describe().endswith("which is no clear fall.")
    assert "At step 50 its gradient" in followed(lambda step: 99 if step == 50 else 1, "length").describe()


def test_a_loss_that_changes_sign_is_no_failure():
    assert followed(lambda step: 0.01 + math.sin(step / 10), "loss").divergence() is None


@pytest.mark.parametrize(
    ("kind", "after"),
    [
        *((kind, lambda step: 0.2 * 1.2**step) for kind in ("loss", "length")),
        *((kind, lambda step: math.nan) for kind in ("loss", "length")),
        ("loss", lambda step: 1e4 if step < 5 else 2.4),
        ("length", lambda step: 1e6 if step < 5 else 0.1),
    ],
)
def test_a_divergence_is_found_and_dated_though_the_units_die(kind, after):
    progress = followed(lambda step: falling(step) if step < 200 else after(step - 200), kind, noise=0.02)
    assert progress.divergence().diverged
    assert 195 <= progress.good_steps[0] <= 206


@pytest.mark.parametrize(
    ("updated", "last", "words"),
    [
        (lambda step: step < 10, 1.0, "90 of its 100 steps made no update"),
        (lambda step: step % 5 == 0, 1.0, "80 of its 100 steps made no update"),
        (lambda step: True, 1.99999, "its validation loss went from 2 to 2"),
        (lambda step: True, 2.1, "its validation loss went from 2 to 2.1"),
    ],
)
def test_a_job_that_hardly_moved_or_is_no_better_has_made_no_progress(updated, last, words):
    progress = Progress("first", 0)
    progress.note_validation(2.0)
    for step in range(100):
        progress.note_step(updated(step), 1.0, None)
        progress.note_validation(last)
    assert str(progress.standstill("last", False)) == f"The job made no progress: {words}."
