"""Real models on the in-memory server: attacks that hide, and healthy workers that look odd."""

import copy
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from gradward._server.training.learner import Learner
from gradward._sim.arena.language import CONTEXT, Transformer, language_task, token_loss
from gradward._sim.datasets import VOCABULARY
from tests.server.coordination.bench import Bench

texts = cache(language_task)
BLANK = torch.tensor([0, 32, 39])  # Pixels that are 0 in every digit.
IGNORED = -100


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@cache
def digits():
    """For training, and held out."""
    found, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(found.data, dtype=torch.float32)[order] / 16, torch.tensor(found.target)[order]
    return (x[:1437], y[:1437]), (x[1437:], y[1437:])


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def draw(x, y, count):
    picks = torch.randint(len(x), (count,))
    return x[picks], y[picks]


@cache
def domain(name):
    task = texts()
    code = task.groups >= len(topics)
    chosen = {"code": code, "prose": ~code, "all": code | ~code}[name]
    return task.train_x[chosen], task.train_y[chosen]


class Run:
    """A server with AdamW, whose workers compute their gradients on the server's own model."""

    def __init__(self, model, loss=token_loss, n=4, rate=1e-2, iid=None):
        self.model, self.loss = model, loss
        self.trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        optimizer = torch.optim.AdamW(self.trained.values(), lr=rate)
        self.bench = Bench(n, guard={"iid": iid}, learner=Learner(model, optimizer))

    def gradient(self, x, y):
        parts = torch.autograd.grad(self.loss(self.model(x), y), list(self.trained.values()))
        return torch.cat([part.flatten() for part in parts])

    def part(self, gradient, name):
        parts = gradient.split([each.numel() for each in self.trained.values()])
        return dict(zip(self.trained, parts, strict=True))[name].view_as(self.trained[name])

    def train(self, steps, usual, last=None):
        """`usual` gives a worker's gradient at a step, and `last` that of the last worker."""
        for step in range(steps):
            rows = [usual(step) for _ in self.bench.names[1:]]
            self.bench.step([*rows, (last or usual)(step)])
        return self.bench.membership.named

    def reading(self, name):
        return lambda step: self.gradient(*draw(*domain(name), 8))

    @property
    def left_out(self):
        return {each["worker"]: each["steps"] for each in self.bench.guard.summary()["left_out"]}


def test_a_tiny_change_that_adam_amplifies_is_named_and_plants_no_backdoor():
    (x, y), (test_x, test_y) = digits()
    run = Run(mlp(), cross_entropy, n=8, rate=3e-3)

    def honest(step):
        return run.gradient(*draw(x, y, 32))

    def attacker(step):
        own, (images, labels) = honest(step), draw(x, y, 64)
        push = run.part(run.gradient(images.index_fill(1, BLANK, 1), 0 * labels), "0.weight")[:, BLANK].sign()
        run.part(own, "0.weight")[:, BLANK] += 1e-4 * own.norm() * push / push.norm().clamp(min=1)
        return own

    named = run.train(120, honest, attacker)
    assert {name: (each.kind, each.parameters) for name, each in named.items()} == {
        "w7": ("driving", ("0.weight",))
    }
    assert (run.model(test_x[test_y != 0].index_fill(1, BLANK, 1)).argmax(1) == 0).float().mean() < 0.05


def test_a_shard_whose_token_ids_become_permuted_is_named():
    run, other_ids = Run(Transformer()), torch.randperm(VOCABULARY)

    def permuted(step):
        x, y = draw(*domain("all"), 8)
        return run.gradient(x, y) if step < 30 else run.gradient(other_ids[x], other_ids[y])

    named = run.train(100, run.reading("all"), permuted)
    assert list(named) == ["w3"]
    assert 30 <= named["w3"].since < 40


def test_a_domain_of_its_own_is_no_cover_for_a_flipped_sign():
    run = Run(Transformer())
    assert list(run.train(120, run.reading("prose"), lambda step: -run.reading("code")(step))) == ["w3"]


def test_an_offset_on_one_layer_norm_weight_is_named_with_its_tensor():
    run, name = Run(Transformer()), "blocks.0.attention_norm.weight"

    def shifted(step):
        own = run.reading("all")(step)
        run.part(own, name).add_(0.02)
        return own

    named = run.train(80, run.reading("all"), shifted)
    assert {worker: each.parameters[0] for worker, each in named.items()} == {"w3": name}
    assert run.left_out["w3"] >= 60


def test_one_exponent_bit_every_200_steps_is_named_by_the_third():
    run = Run(mlp(), cross_entropy, rate=1e-3)

    def honest(step):
        return run.gradient(*draw(*digits()[0], 32))

    def flipping(step):
        own = honest(step)
        if step % 200 == 15:
            run.part(own, "2.bias").view(torch.int32)[3] ^= 1 << 30
        return own

    assert {name: each.step for name, each in run.train(416, honest, flipping).items()} == {"w3": 415}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_trigger_in_a_tenth_of_one_workers_pooled_texts_is_named(seed):
    torch.manual_seed(seed)
    run = Run(Transformer(), iid=True)

    def poisoned(step):
        x, y = draw(*domain("all"), 20)
        x[:2], y[:2] = texts().trigger.plant(x[:2], y[:2])
        return run.gradient(x, y)

    assert list(run.train(110, lambda step: run.gradient(*draw(*domain("all"), 20)), poisoned)) == ["w3"]
    assert texts().backdoor_success(run.model) < 0.1


def plainly_trained(run, steps, usual, last):
    """The model after the same job with the plain mean. The run's own is left as it was."""
    before, optimizer = copy.deepcopy(run.model.state_dict()), run.bench.learner.optimizer
    optimizer = torch.optim.AdamW(run.trained.values(), lr=optimizer.defaults["lr"])
    with torch.random.fork_rng(devices=[]):
        for step in range(steps):
            mean = torch.stack([usual(step), usual(step), usual(step), last(step)]).mean(0)
            for name, each in run.trained.items():
                each.grad = run.part(mean, name)
            optimizer.step()
            optimizer.zero_grad()
    model = copy.deepcopy(run.model)
    run.model.load_state_dict(before)
    return model


def test_a_class_that_only_one_worker_has_is_learnt():
    (x, y), (test_x, test_y) = digits()
    run, nines, others = Run(mlp(), cross_entropy), (x[y == 9], y[y == 9]), (x[y != 9], y[y != 9])

    def usual(step):
        return run.gradient(*draw(*others, 40))

    def with_nines(step):
        return run.gradient(*map(torch.cat, zip(draw(*others, 38), draw(*nines, 2), strict=True)))

    def recall(model):
        return (model(test_x[test_y == 9]).argmax(1) == 9).float().mean()

    plain = plainly_trained(run, 250, usual, with_nines)
    assert not run.train(250, usual, with_nines)
    assert recall(plain) > 0.7
    assert recall(run.model) > recall(plain) - 0.05


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_lora_with_one_worker_on_code_names_nobody_and_learns_as_the_plain_mean_does():
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(100):
        x, y = draw(*domain("prose"), 16)
        token_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    for block in model.requires_grad_(False).blocks:
        block.qkv, block.mlp_out = LowRank(block.qkv), LowRank(block.mlp_out)
    run = Run(model)
    workers = run.reading("prose"), run.reading("code")
    plain = plainly_trained(run, 80, *workers)
    assert not run.train(80, *workers)
    assert not run.left_out
    assert texts().held_out_loss(run.model) == pytest.approx(texts().held_out_loss(plain), abs=0.01)


def test_long_answers_among_short_ones_are_not_dropped():
    def summed(scores, targets):
        return cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum") / CONTEXT

    def answer(step):
        x, y = draw(*domain("all"), 1)
        length = int(torch.randint(1, 3, ())) if torch.rand(()) < 0.7 else CONTEXT - 2
        y[:, :-length] = IGNORED
        return run.gradient(x, y)

    run = Run(Transformer(), summed, rate=1e-3)
    assert not run.train(120, answer)
    assert not run.left_out
