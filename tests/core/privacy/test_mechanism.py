"""What one private worker's backward pass gives, and what it refuses to give."""

import copy
import gc
import pickle
import sys
import weakref

import opacus
import pytest
import torch
from opacus.layers import DPLSTM
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

import gradward
from gradward._core.privacy import randomness
from gradward._core.privacy.registry import account_of
from tests.core.privacy import parts
from tests.core.privacy.parts import BATCH, batches, clipped_sum, private, samples, step
from tests.distributed.jobs.jobs import network


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, mask=None):
        return self.run(self, x)


def tied():
    table, head = nn.Embedding(3, 8), nn.Linear(8, 3, bias=False)
    head.weight = table.weight
    return Net(lambda m, x: m.head(m.table((x.abs() * 3).long() % 3).mean(1)), table=table, head=head)


def two(forward):
    return Net(forward, a=nn.Linear(12, 12), b=nn.Linear(12, 3))


def tokens(x):
    return (x.abs() * 3).int() % 3


def padded():
    layers = {"table": nn.Embedding(3, 8, 0), "norm": nn.LayerNorm(8, bias=False), "head": nn.Linear(8, 3)}
    return Net(lambda m, x: m.head(m.norm(m.table(tokens(x)).mean(1))), **layers)


def with_gain(forward, **layers):
    return Net(forward, gain=nn.Parameter(torch.ones(12)), b=nn.Linear(12, 3), **layers)


MODELS = {
    "padding, and a norm without a bias": padded,
    "channels last, and reflection": lambda: Net(
        lambda m, x: m.b(m.a(x.view(-1, 2, 2, 3).permute(0, 3, 1, 2))).mean((2, 3)),
        a=nn.Conv2d(3, 3, 3, padding=1),
        b=nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
    ),
    "convolution, norms and in-place": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 3, 4)),
        nn.Conv2d(1, 4, 2),
        nn.GroupNorm(2, 4),
        nn.Linear(3, 5),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.LayerNorm(40),
        nn.Linear(40, 3),
    ),
    "tied embedding": tied,
    "used twice": lambda: two(lambda m, x: m.b(m.a(m.a(x).tanh()))),
    "unused layer": lambda: two(lambda m, x: m.b(x)),
    "unused output": lambda: two(lambda m, x: (m.a(x), m.b(x))[1]),
    "checkpointed": lambda: two(
        lambda m, x: m.b(checkpoint(lambda v: m.a(v).tanh(), x, use_reentrant=False))
    ),
    "no formula": lambda: with_gain(lambda m, x: m.b(x * m.gain)),
    "recurrent": lambda: Net(lambda m, x: m.a(x.view(-1, 3, 4))[0][:, -1], a=DPLSTM(4, 3, batch_first=True)),
}


@pytest.fixture
def silent(monkeypatch):
    monkeypatch.setattr(randomness, "add_noise", lambda *_: None)


@pytest.mark.parametrize("kind", MODELS)
def test_but_for_the_noise_the_gradient_is_the_sum_of_clipped_ones_over_the_mean_batch(kind, silent):
    model, plain = MODELS[kind](), MODELS[kind]()
    plain.load_state_dict(model.state_dict())
    optimizer, loader = private(model, clip=1.5)
    for x, y in batches(loader, 2):
        torch.testing.assert_close(step(model, optimizer, x, y)[0], clipped_sum(plain, x, y, 1.5) / BATCH)


def test_noise_leaves_the_padding_row_alone_unless_a_tied_layer_trains_it():
    for model, moves in (padded(), False), (tied(), True):
        model.table.padding_idx = 0
        optimizer, loader = private(model)
        step(model, optimizer, *next(iter(loader)))
        assert model.table.weight.grad.any(1).tolist() == [moves, True, True]


def test_a_forward_pass_keeps_its_own_batch_and_that_is_released_once():
    _, loader = private(model := network(), batch=128)
    (x, y), left = next(iter(loader)), loader.steps_left
    first, second = cross_entropy(model(x), y), cross_entropy(model(x), y)
    first.backward()
    next(iter(loader))  # Another batch, of the same size.
    with pytest.raises(gradward.ConfigError, match="has no new batch"):
        second.backward()
    model.requires_grad_(False)(x.requires_grad_()).sum().backward()  # As some attack libraries do.
    assert x.grad.any()
    assert loader.steps_left == left - 1


def test_a_summed_loss_autocast_and_a_gradient_by_the_input_change_nothing(silent):
    model = network()
    _, loader = private(model, clip=3, loss_reduction="sum")
    (x, y), left = next(iter(loader)), loader.steps_left
    torch.autograd.grad(model(probe := x.clone().requires_grad_()).sum(), probe)  # As PGD does.
    with torch.autocast("cpu", torch.bfloat16):
        loss = cross_entropy(model(x), y, reduction="sum")
    loss.backward()
    row = torch.cat([each.grad.flatten() for each in model.parameters()])
    torch.testing.assert_close(row, clipped_sum(network(), x, y, 3) / BATCH, atol=0.02, rtol=0)
    assert loader.steps_left == left - 1


def test_empty_batches_are_pure_noise_and_spend_like_any_other():
    model, data = nn.Linear(12, 3), samples(count=1000)
    optimizer, loader = private(model, data, batch=1, noise_multiplier=0.5, clip=0.01)
    left = loader.steps_left
    rows = [step(model, optimizer, x, y) for x, y in batches(loader, 200) if torch.equal(x, data[:1][0])]
    assert len(rows) > 30
    assert all(loss.isfinite() for _, loss in rows)
    noise = torch.stack([row for row, _ in rows]) / (0.5 * 0.01)
    parts.assert_standard_normal(noise)
    # The stand-in's gradient would be 2 deviations long. It is in a few by right.
    assert (noise @ clipped_sum(plain_copy(model), *data[:1], 0.01) / 0.01).mean() < 1.2
    assert loader.steps_left == left - len(rows)


def plain_copy(linear):
    plain = nn.Linear(12, 3)
    plain.load_state_dict(linear.state_dict())
    return plain


@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_no_sample_moves_the_sum_by_more_than_the_clip(value, silent):
    model, data = nn.Linear(12, 3), samples(count=8)
    data.tensors[0][0] = value
    optimizer, loader = private(model, data, batch=8)
    row, _ = step(model, optimizer, *next(iter(loader)))
    assert (8 * row - clipped_sum(plain_copy(model), *data[1:])).norm() <= 1 + 1e-5


def test_each_sample_is_drawn_by_itself_at_the_accounted_rate_whatever_the_seed():
    _, loader = private(model := network(), TensorDataset(torch.arange(128)))
    assert account_of(model).settings.sample_rate == 1 / 8
    drawn = torch.zeros(2000, 128)
    for line, (indices,) in zip(drawn, batches(loader), strict=False):
        torch.default_generator.manual_seed(0)
        line.index_add_(0, indices, torch.ones(len(indices)))
    assert drawn.max() == 1
    scores = (drawn - 1 / 8) / (7 / 64) ** 0.5
    assert scores.mean(0).abs().max() < 6.5 / 2000**0.5
    assert abs(scores.mean()) < 6 / scores.numel() ** 0.5
    assert 0.8 < scores.sum(1).var() / 128 < 1.2  # A batch of fixed size would give 0.
    parts.assert_unrelated(scores.T)


def test_ranks_keep_disjoint_shards_on_equal_terms():
    data, shards, terms = TensorDataset(torch.arange(10)), [], set()
    for rank in range(4):
        sampler = DistributedSampler(data, 4, rank)
        _, loader = private(model := network(), DataLoader(data, 3, sampler=sampler))
        shards.append(next(iter(loader))[0].tolist())
        loader.sampler.set_epoch(1)
        assert next(iter(loader))[0].tolist() == shards[-1]
        terms.add(account_of(model).settings)
    assert sorted(each for shard in shards for each in shard) == list(range(10))
    assert len(terms) == 1


def counting(model, x):
    model.seen += x.sum()
    return model.b(model.a(x))


def again(model, x, y):
    cross_entropy(model(x), y).backward()
    model.zero_grad()
    return model(x)


def unfrozen(model, x, _):
    model.extra = nn.Parameter(torch.ones(1))
    return model(x)


@pytest.mark.parametrize(
    ("forward", "use", "message"),
    [
        (None, lambda m, x, y: m.b(x), "would get a gradient without clipping or noise"),
        (None, again, "has no new batch"),
        (None, lambda m, x, y: m(x.repeat(2, 1))[: len(x)], "its rows are not the samples"),
        (None, unfrozen, "'extra' would get gradients without noise"),
        (lambda m, x: m.b(m.a(x) @ m.a.weight * 9), None, "'a.weight' do not add up"),
        (lambda m, x: m.b(x + 1e-3 * m.a.weight[0]), None, "'a.weight' do not add up"),
        (lambda m, x: m.b((h := m.a(x)) - h.mean(0)), None, "After layer 'a' the model mixes"),
        (lambda m, x: m.b(m.a(x).roll(1, 0)).roll(-1, 0), None, "or reorders the samples"),
        (counting, None, "changed the buffers 'seen'"),
    ],
)
def test_what_would_leak_or_go_wrong_is_stopped(forward, use, message):
    model = two(forward or (lambda m, x: m.b(m.a(x))))
    model.register_buffer("seen", torch.zeros(()))
    x, y = next(iter(private(model)[1]))
    with pytest.raises(gradward.ConfigError, match=message):
        cross_entropy(use(model, x, y) if use else model(x), y).backward()
    assert model.a.weight.grad is None
    assert model.seen == 0


@pytest.mark.parametrize(
    ("forward", "layers", "more", "message"),
    [
        (lambda m, x: m.b(m.drop(x * m.gain)), {"drop": nn.Dropout()}, {}, "holds 'gain' itself"),
        (lambda m, x: m.b(nn.functional.dropout(x * m.gain)), {}, {}, "cannot be rerun"),
        (lambda m, x: m.b(x * m.gain), {}, {"mask": torch.ones(12)}, "not called as a function of one"),
    ],
)
def test_parameters_that_opacus_cannot_follow_are_refused_with_the_fix(forward, layers, more, message):
    def train(model):
        x, y = next(iter(private(model)[1]))
        cross_entropy(model(x, **more), y).backward()

    with pytest.raises(gradward.ConfigError, match=f"outermost module.*{message}.*a small module"):
        train(with_gain(forward, **layers))


def test_a_loss_scaler_is_refused_before_any_weight_moves():
    optimizer, loader = private(model := network(), lr=1)
    (x, y), scaler = next(iter(loader)), torch.amp.GradScaler("cpu")
    scaler.scale(cross_entropy(model(x), y)).backward()
    with pytest.raises(gradward.ConfigError, match="GradScaler cannot go with"):
        scaler.step(optimizer)
    assert torch.equal(model[0].weight, network()[0].weight)


def test_the_model_is_not_copied_and_is_freed():
    optimizer, loader = private(model := network())
    step(model, optimizer, *next(iter(loader)))
    for duplicate in copy.deepcopy, pickle.dumps:
        with pytest.raises(gradward.ConfigError, match="Save its state_dict"):
            duplicate(model)
    assert model.state_dict().keys() == network().state_dict().keys()
    with pytest.raises(gradward.ConfigError, match="private already"):
        private(model)
    account = weakref.ref(account_of(model))
    del model, optimizer, loader
    gc.collect()
    assert account() is None


def test_every_unfit_layer_is_listed_at_once_and_opacus_repairs_them():
    model = nn.ModuleList(
        [nn.BatchNorm1d(4).requires_grad_(False), nn.Embedding(3, 4, max_norm=1), nn.LSTM(4, 4)]
    )
    with pytest.raises(gradward.ConfigError, match=r"(?s)BatchNorm1d.*Embedding.*LSTM.*ModuleValidator.fix"):
        private(model)
    private(opacus.validators.ModuleValidator.fix(nn.Sequential(nn.BatchNorm1d(4), nn.LSTM(4, 4))))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        *(({"epsilon": bad}, "epsilon must be a number") for bad in (0, torch.nan, torch.inf, "8", True)),
        ({"delta": 1}, "delta must be"),
        ({"clip": -1}, "clip must be"),
        ({"noise_multiplier": 0}, "noise_multiplier must be"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 5, "noise_multiplier": 1}, "either steps"),
        ({"epsilon": 0.1}, "one step alone spends"),
        ({"loss_reduction": "meen"}, "Did you mean 'mean'"),
        ({"ledger": 3}, "ledger"),
        ({"data": DataLoader([])}, "no samples"),
        ({"data": DataLoader(samples(), batch_size=None)}, "batch_size"),
        ({"data": DataLoader(samples(), sampler=WeightedRandomSampler([1, 2], 2))}, "the same chance"),
        ({"data": opacus.data_loader.DPDataLoader(samples(), sample_rate=0.1)}, "not Opacus's"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "not in the model"),
    ],
)
def test_bad_terms_are_refused_and_leave_the_model_alone(terms, message):
    with pytest.raises(gradward.ConfigError, match=message):
        private(model := network(), **terms)
    assert account_of(model) is None


def test_without_opacus_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with pytest.raises(gradward.ConfigError, match=r"gradward\[privacy\]"):
        private(network())


@pytest.mark.parametrize("recomputed", [False, True])
def test_no_seed_repeats_a_private_models_dropout_and_the_scripts_own_numbers_stay(recomputed):
    masks = []

    def drop(x):
        seeded = torch.Generator().manual_seed(torch.initial_seed())  # It has only 32 bits.
        assert not torch.equal(torch.rand(8), torch.rand(8, generator=seeded))
        masks.append(nn.functional.dropout(torch.ones(256)))
        return x * masks[-1].mean()

    def forward(m, x):
        return m.b(checkpoint(drop, m.a(x), use_reentrant=False) if recomputed else drop(m.a(x)))

    model, drawn = Net(forward, a=nn.Linear(12, 4), b=nn.Linear(4, 3)), []
    for x, y in batches(private(model, batch=64)[1], 2):
        masks.clear()
        before = torch.manual_seed(0).get_state()
        cross_entropy(model(x), y).backward()
        assert torch.equal(torch.get_rng_state(), before)
        assert all(torch.equal(mask, masks[0]) for mask in masks)
        drawn.append(masks[0])
    assert not torch.equal(*drawn)
