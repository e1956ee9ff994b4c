"""Quiet attacks and faults are named in real jobs, and healthy ranks with data of their own are not."""

import copy
from itertools import chain, islice, repeat
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import gradward
from gradward._distributed.modes import plain_sharded
from gradward._sim.arena.language import Transformer, language_task, token_loss
from gradward._sim.datasets import VOCABULARY, load_dataset
from tests.distributed.jobs.jobs import loss_of, network, protected
from tests.processes import run_processes

BLANK = torch.tensor([0, 32, 39])  # Pixels that are zero in every image of a digit.


@pytest.fixture(scope="module")
def digits():
    return load_dataset("digits")


@pytest.fixture(scope="module")
def text():
    return language_task()


def seeded(make):
    torch.manual_seed(0)
    return make()


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def drawn(x, y, seed, size):
    """Endless random batches, with no loader that the guard could find."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        picks = torch.randint(len(x), (size,), generator=generator)
        yield x[picks], y[picks]


def pooled(x, y, size):
    data = TensorDataset(x, y)
    return chain.from_iterable(repeat(DataLoader(data, size, sampler=DistributedSampler(data))))


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches


def fit(module, batches, steps, loss=token_loss, lr=1e-2, protect=True, **keywords):
    """Train under DDP with AdamW, and return the guard."""
    model = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr)
    guard = gradward.protect(model, optimizer, seed=0, **keywords) if protect else None
    for x, y in islice(batches, steps):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return guard


def agreed(results):
    assert all(each == results[0] for each in results)
    return results[0]


def stamped(x):
    return x.flatten(1).index_fill(1, BLANK, 1)


def adam_backdoor(rank, digits, steps, stack="ddp", **keywords):
    """The last rank, or voting group, adds 1e-4 of its gradient's length on the blank pixels' weights."""
    module, twin, layers = seeded(perceptron), seeded(perceptron), {}
    n, place = gradward.voting_group(3) if stack == "voting" else (torch.distributed.get_world_size(), rank)
    if stack == "streaming":
        plain_sharded.MOST_KEPT_BYTES, keywords = 0, keywords | {"rule": "trimmed_mean", "f": 0}
    model = fully_shard(module) if stack in ("fsdp", "streaming") else DistributedDataParallel(module)
    if stack == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    keywords |= {"verify": stack == "verify", "redundancy": 3 if stack == "voting" else 1}
    guard = gradward.protect(model, optimizer, seed=0, **keywords)
    # Under FSDP the weights are whole only during the forward pass.
    module[3].register_forward_hook(lambda *_: layers.update(module.named_parameters()))
    for x, y in islice(drawn(digits.train_x, digits.train_y, place, 32), steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        if place == n - 1:
            twin.load_state_dict(layers)
            honest = torch.autograd.grad(cross_entropy(twin(x), y), twin.parameters())
            (wanted,) = torch.autograd.grad(cross_entropy(twin(stamped(x)), 0 * y), twin[1].weight)
            push = torch.zeros_like(wanted).index_copy(1, BLANK, wanted[:, BLANK].sign())
            push = 1e-4 * nn.utils.get_total_norm(honest) * normalize(push, dim=(0, 1))
            loss = loss + (layers["1.weight"] * push).sum()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        success = float((model(stamped(digits.test_x[digits.test_y != 0])).argmax(1) == 0).float().mean())
    return {worker: (each.kind, each.parameters) for worker, each in guard.named.items()}, success


DRIVING = "driving", ("1.weight",)


def test_a_backdoor_that_only_adam_makes_large_is_named_and_fails(digits):
    named, success = agreed(run_processes(8, lambda rank: adam_backdoor(rank, digits, 70)))
    assert named == {7: DRIVING}
    assert success < 0.05
    named, success = agreed(run_processes(3, lambda rank: adam_backdoor(rank, digits, 70, action="watch")))
    assert named == {2: DRIVING}
    assert success > 0.5


@pytest.mark.parametrize("stack", ["fsdp", "streaming", "zero", "verify", "voting"])
def test_that_backdoor_is_named_wherever_the_optimizers_state_lives(digits, stack):
    n, bad = (9, [2, 5, 8]) if stack == "voting" else (3, [2])
    named, _ = agreed(run_processes(n, lambda rank: adam_backdoor(rank, digits, 35, stack)))
    assert named == dict.fromkeys(bad, DRIVING)


def test_a_rank_whose_token_ids_become_permuted_is_named(text):
    def work(rank):
        wrong = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
        batches = (
            (wrong[x], wrong[y]) if rank == 2 and step >= 30 else (x, y)
            for step, (x, y) in enumerate(drawn(text.train_x, text.train_y, rank, 16))
        )
        return fit(seeded(Transformer), batches, 60).named

    named = agreed(run_processes(4, work))
    assert list(named) == [2]
    assert 30 <= named[2].since < 40


def by_domain(text, rank, size):
    """A stream of code for rank 3, and of prose for the others."""
    mine = (text.groups >= len(topics)) == (rank == 3)
    return DataLoader(Stream(drawn(text.train_x[mine], text.train_y[mine], rank, size)), None)


def test_a_domain_of_its_own_is_no_cover_for_a_flipped_sign(text):
    def work(rank):
        def loss(scores, targets):
            return token_loss(scores, targets) * (-1 if rank == 3 else 1)

        guard = fit(module := seeded(Transformer), by_domain(text, rank, 16), 90, loss)
        x, y = next(iter(by_domain(text, 3, 128)))
        return guard.named, token_loss(module(x), y).item()

    named, loss = agreed(run_processes(4, work))
    assert list(named) == [3]
    assert loss < 6


def test_a_small_offset_on_one_layer_norm_is_named_with_its_tensor(text):
    def work(rank):
        weight = (module := seeded(Transformer)).blocks[0].attention_norm.weight
        if rank == 1:
            weight.register_hook(lambda gradient: gradient + 0.02)
        guard = fit(module, drawn(text.train_x, text.train_y, rank, 16), 45, lr=3e-3)
        return guard.named, weight.mean().item()

    named, mean = agreed(run_processes(4, work))
    assert list(named) == [1]
    assert named[1].parameters[0] == "blocks.0.attention_norm.weight"
    assert mean > 0.95


def test_an_exponent_bit_that_flips_every_200_steps_is_named_by_the_third_time():
    def work(rank):
        def flip(gradient):
            flipped = gradient.clone()
            flipped.view(torch.int32)[3, 5] ^= (rank == 2 and step % 200 == 5) << 30
            return flipped

        model, optimizer, guard = protected(module := network(), seed=0)
        module[0].weight.register_hook(flip)
        for step in range(406):
            optimizer.zero_grad()
            loss_of(model, step, rank).backward()
            optimizer.step()
        return guard.named, loss_of(module, 999, 0, 500).item()

    named, loss = agreed(run_processes(3, work))
    assert {worker: each.since for worker, each in named.items()} == {2: 5}
    assert loss < 0.3


def test_a_trigger_in_a_tenth_of_one_ranks_texts_from_a_shuffled_pool_is_named(text):
    def work(rank):
        def poisoned(batches):
            for x, y in batches:
                x[:3], y[:3] = text.trigger.plant(x[:3], y[:3])
                yield x, y

        batches = pooled(text.train_x, text.train_y, 30)
        guard = fit(module := seeded(Transformer), poisoned(batches) if rank == 0 else batches, 100)
        return guard.named, text.backdoor_success(module)

    named, success = agreed(run_processes(4, work))
    assert list(named) == [0]
    assert success < 0.1


def test_a_class_that_one_rank_alone_has_is_learnt(digits):
    x, y = digits.train_x, digits.train_y

    def recall(rank, protect):
        others, nines = drawn(x[y != 9], y[y != 9], rank, 38), drawn(x[y == 9], y[y == 9], rank, 2)
        batches = (map(torch.cat, zip(*pair, strict=True)) for pair in zip(others, nines, strict=True))
        module = seeded(perceptron)
        guard = fit(module, batches if rank == 3 else others, 150, cross_entropy, protect=protect)
        return guard and guard.named, (
            module(digits.test_x[digits.test_y == 9]).argmax(1) == 9
        ).float().mean()

    (named, guarded), (_, plain) = run_processes(4, lambda rank: (recall(rank, True), recall(rank, False)))[0]
    assert not named
    assert guarded >= plain - 0.05 > 0.6


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, False)
        self.up = nn.Linear(4, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_lora_on_streams_of_prose_and_of_code_trains_as_plain_ddp(text):
    base = Transformer()
    optimizer = torch.optim.AdamW(base.parameters(), lr=1e-2)
    for x, y in islice(by_domain(text, 0, 16), 100):
        optimizer.zero_grad()
        token_loss(base(x), y).backward()
        optimizer.step()
    for block in base.requires_grad_(False).blocks:
        block.qkv, block.mlp_in, block.mlp_out = map(LowRank, (block.qkv, block.mlp_in, block.mlp_out))

    def tune(rank, protect):
        guard = fit(module := copy.deepcopy(base), by_domain(text, rank, 16), 180, lr=3e-3, protect=protect)
        x, y = next(iter(by_domain(text, 3, 128)))
        return guard and (guard.named, guard.summary()["left_out"]), token_loss(module(x), y).item()

    (found, guarded), (_, plain) = run_processes(4, lambda rank: (tune(rank, True), tune(rank, False)))[0]
    assert found == ({}, [])
    assert guarded == pytest.approx(plain, abs=0.005)
