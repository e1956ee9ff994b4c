"""Hardware faults, and what jobs do about them without gradward."""

import math

import pytest
import torch

from gradward import ConfigError
from gradward._sim.arena import RunSettings, make_defence, simulate
from gradward._sim.arena.simulation import Cluster
from gradward._sim.attacks import make_attack
from gradward._sim.attacks.hardware import flip_bits

SETTINGS = RunSettings(workers=3, attackers=1, steps=12, batch=4)


def faults(task, spec, steps=1):
    """For each step, the faulty worker's true and sent gradients by tensor. The weights stay as they are."""
    torch.manual_seed(0)
    cluster = Cluster(task, make_attack(spec, seed=0, in_arena=True), SETTINGS)
    (worker,), found = cluster.attackers, []
    for step in range(steps):
        sent = (true := cluster.gradients(step)).clone()
        cluster.forge(step, sent, make_defence("mean", SETTINGS), None)
        assert torch.equal(true[cluster.honest], sent[cluster.honest])
        found.append({name: (true[worker, at], sent[worker, at]) for name, at in cluster.columns.items()})
    return found


def changed(fault):
    return [name for name, pair in fault.items() if not torch.equal(*pair)]


@pytest.mark.parametrize("bits", [1, 3, 16])
def test_a_flip_changes_that_many_bfloat16_bits_of_neighbours_and_stays_finite(bits):
    generator = torch.Generator().manual_seed(0)
    true = torch.randn(100, generator=generator).bfloat16()
    for _ in range(50):
        flipped = flip_bits(true.float(), 8, bits, generator)
        masks = (flipped.bfloat16().view(torch.int16) ^ true.view(torch.int16)).int() & 0xFFFF
        places = masks.nonzero().flatten()
        assert flipped.isfinite().all()
        assert places.max() - places.min() < 8
        assert {mask.bit_count() for mask in masks[places].tolist()} == {bits}


def test_a_backward_fault_spares_later_layers_and_a_forward_fault_does_not(language):
    (backward,), (forward,) = (
        faults(language, f"{name}(layer='blocks.0.mlp_out',bits=8)")
        for name in ("backward_fault", "activation_fault")
    )
    assert {"tokens.weight", "blocks.0.mlp_out.weight"} <= set(changed(backward))
    assert not [name for name in changed(backward) if name.startswith(("blocks.1", "head"))]
    assert {"tokens.weight", "head.weight"} <= set(changed(forward))


@pytest.mark.parametrize("name", ["activation_fault", "backward_fault"])
def test_faults_are_finite_and_come_only_when_due(language, name):
    found = faults(language, f"{name}(bits=8,start=1,every=2)", steps=16)
    assert [step for step, fault in enumerate(found) if changed(fault)] == list(range(1, 16, 2))
    assert all(sent.isfinite().all() for fault in found for _, sent in fault.values())


def test_one_tensor_is_scaled_and_it_is_always_the_same(language):
    first, second = faults(language, "tensor_scaling", steps=2)
    (name,) = changed(first)
    assert changed(second) == [name]
    torch.testing.assert_close(first[name][1], 30 * first[name][0])


@pytest.mark.parametrize(("options", "values"), [("", 32), ("count=1", 1)])
def test_a_constant_is_added_to_one_norm_weight(language, options, values):
    (fault,) = faults(language, f"norm_bias({options})")
    (name,) = changed(fault)
    assert name.endswith("norm.weight")
    torch.testing.assert_close(fault[name][1] - fault[name][0], 0.02 * (torch.arange(32) < values))


@pytest.mark.parametrize("defence", ["auto", "median@tree", "median@gossip"])
def test_faults_run_on_a_classifier_under_any_topology(digits, defence):
    settings, traces = RunSettings(workers=9, attackers=1, steps=2), []
    for attack in "none", "backward_fault(bits=8)":
        record = simulate(digits, attack, make_defence(defence, settings), settings, trace=traces.append)
    differ = ~torch.isclose(traces[0].gradients, traces[2].gradients, atol=1e-6).all(1)
    assert tuple(differ.nonzero().flatten().tolist()) == record.attackers


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("norm_bias", "--task language"),
        ("tensor_scaling(tensor='head')", "Choose among: 1.weight, 1.bias"),
        ("activation_fault(layer='(')", "regular expression"),
        ("backward_fault(bits=17)", "from 1 to 16"),
        ("backward_fault(every=0)", "at least 1"),
    ],
)
def test_a_fault_that_cannot_happen_is_refused(digits, spec, message):
    with pytest.raises(ConfigError, match=message):
        faults(digits, spec)


def test_megatrons_check_learns_each_ranks_largest_norm_and_drops_whole_steps():
    check = make_defence("megatron(samples=2)", SETTINGS)

    def failed(*norms):
        update, excluded = check.step(torch.tensor(norms)[:, None], None)
        assert list(excluded) == ([0, 1, 2] if update is None else [])
        assert (update is None) == bool(check.events)
        return [worker for event in check.events for worker in event.workers]

    assert failed(1.0, 1.0, math.nan) == [2]
    assert failed(2.0, 50.0, 1.0) == []
    assert failed(19.0, 499.0, 30.0) == []
    assert failed(21.0, 499.0, 299.0) == [0]
    assert failed(1.0, math.inf, 301.0) == [1, 2]


def test_a_dropped_step_leaves_the_weights_and_the_optimizer_alone(language):
    cluster = Cluster(language, make_attack("nan(start=1)", seed=0), SETTINGS)
    check = make_defence("megatron", SETTINGS)
    cluster.advance(0, check)
    before = [parameter.clone() for parameter in cluster.model.parameters()]
    assert cluster.advance(1, check) == [0, 1, 2]
    assert all(map(torch.equal, before, cluster.model.parameters()))


@pytest.mark.parametrize("scale", [0.01, 100.0, 1e30])
def test_clipping_is_torchs(scale):
    gradients, weight = scale * torch.randn(3, 20), torch.zeros(20, requires_grad=True)
    weight.grad = gradients.mean(0)
    torch.nn.utils.clip_grad_norm_(weight, 0.5)
    update, _ = make_defence("clip_grad_norm(max_norm=0.5)", SETTINGS).step(gradients, None)
    torch.testing.assert_close(update, weight.grad)
