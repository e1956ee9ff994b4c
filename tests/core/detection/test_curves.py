import math
import random

import pytest

from gradward._core.detection.curves import LossWatch, MetricWatch

CHANCE = math.log(10)


def learning(step, end=0.3, start=2.3, pace=60):
    return end + (start - end) * math.exp(-step / pace)


def noisy(step, rng):
    return learning(step) + rng.gauss(0, 0.04)


def restarts(step):
    return 0.5 + 0.5 * math.cos(math.pi * (step % 300) / 300)


def cyclic(step):
    return 1 - abs(step % 400 / 200 - 1)


def share(rng, samples, chance):
    return sum(rng.random() < chance for _ in range(samples)) / samples


def loss_alarms(curve, steps=1200, *, every=1, lr=None, chance=None, seed=0, watch=None):
    rng, watch = random.Random(seed), watch or LossWatch()
    seen = ((s, watch.observe(s, curve(s, rng), lr and lr(s), chance)) for s in range(0, steps, every))
    return [(step, alarm.kind) for step, alarm in seen if alarm]


def metric_alarms(values, *, every=100, lower=False, chance=None, lr=None):
    watch = MetricWatch()
    seen = (
        (i, watch.observe(i * every, value, lower, chance, lr and lr[i])) for i, value in enumerate(values)
    )
    return [(index, alarm.kind) for index, alarm in seen if alarm]


def kinds(alarms):
    return [kind for _, kind in alarms]


ORDINARY = {
    "noise": noisy,
    "heavy tails near zero": lambda s, r: learning(s, 0.01) * r.lognormvariate(0, 1.5),
    "heavy tails from the start": lambda s, r: 0.4 * r.lognormvariate(0, 1),
    "rare hard batches": lambda s, r: learning(s, 0.001) * r.lognormvariate(0, 0.5) + 0.4 * (s % 311 == 310),
    "hinge": lambda s, r: max(0.0, learning(s, -0.5) + r.gauss(0, 0.3)),
    "step decay": lambda s, r: learning(s, 0.8) * 0.3 ** (s // 400) * r.gauss(1, 0.1),
    "epochs": lambda s, r: (2 * 0.6 ** (s // 200) + 0.0003 * (s % 200)) * r.gauss(1, 0.05),
    "restarts": lambda s, r: (learning(s, 0.15) + 0.3 * restarts(s)) * r.gauss(1, 0.06),
    "cyclic": lambda s, r: (learning(s, 0.15) + 0.6 * cyclic(s)) * r.gauss(1, 0.06),
    "fine-tune": lambda s, r: 0.7 + r.gauss(0, 0.03),
    "converged at ln 2": lambda s, r: learning(s, math.log(2)) + r.gauss(0, 0.01),
    "critic": lambda s, r: -20 * (1 - math.exp(-s / 30)) * math.exp(-s / 400) + r.gauss(0, 0.5),
    "around zero": lambda s, r: r.gauss(0, 1),
    "constant": lambda s, r: 0.5,
    "zero": lambda s, r: 0.0,
}


@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_losses_are_quiet(name, every):
    for seed in range(3):
        assert loss_alarms(ORDINARY[name], every=every, seed=seed) == []


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-20, 0), (1e20, 0), (1, -100), (1, -1)])
def test_each_spike_gives_one_alarm_at_any_scale(scale, shift):
    def curve(step, rng):
        return scale * (noisy(step, rng) + shift + 3 * (step in (400, 401, 404, 800)))

    assert loss_alarms(curve) == [(400, "loss_spike"), (800, "loss_spike")]


def test_on_a_wild_curve_one_high_value_is_luck_and_two_in_a_row_are_not():
    def curve(*high):
        return lambda s, r: 6 if s in high else learning(s, 0.02) * r.lognormvariate(0, min(s / 300, 1.2))

    assert loss_alarms(curve(700)) == []
    assert loss_alarms(curve(700, 701)) == [(701, "loss_spike")]


def test_a_huge_first_loss_hides_no_later_spike():
    def curve(step, rng):
        return (10 if step == 700 else learning(step, 1, 1e5, 10)) * rng.gauss(1, 0.05)

    assert loss_alarms(curve) == [(700, "loss_spike")]


@pytest.mark.parametrize("every", [1, 10])
def test_a_lasting_rise_is_one_episode_and_a_spike_on_top_another(every):
    def curve(step, rng):
        return noisy(step, rng) + (step >= 500) + 10 * (step == 1100)

    assert loss_alarms(curve, every=every) == [(500, "loss_spike"), (1100, "loss_spike")]


@pytest.mark.parametrize("growth", [lambda s: 0.003 * s, lambda s: 0.3 * 1.01**s, lambda s: 1.3**s])
def test_a_divergence_is_one_alarm(growth):
    alarms = loss_alarms(lambda s, r: noisy(s, r) + (growth(s - 400) - growth(0) if s > 400 else 0), 2000)
    assert kinds(alarms) == ["loss_spike"]
    assert 400 < alarms[0][0] < 850


def test_a_blow_up_in_the_first_steps_and_the_dead_model_after_it():
    opening = [2.3, 1e4, 180, 175, 150, 70, 16]
    alarms = loss_alarms(lambda s, r: opening[s] if s < len(opening) else r.gauss(2.6, 0.2))
    assert kinds(alarms) == ["loss_spike", "loss_plateau"]
    assert alarms[0][0] == 3


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite(bad):
    alarms = loss_alarms(lambda s, r: bad if s in (0, 300) or s >= 600 else noisy(s, r))
    assert alarms == [(0, "loss_spike"), (300, "loss_spike"), (600, "loss_spike")]
    assert metric_alarms([0.5, 0.6, bad, bad]) == [(2, "metric_drop")]


def test_a_raised_rate_excuses_a_rise_but_no_blow_up():
    def curve(height):
        return lambda s, r: (learning(s, 0.15) + height * restarts(s) * (s >= 900)) * r.gauss(1, 0.05)

    assert loss_alarms(curve(1), lr=restarts) == []
    assert loss_alarms(curve(1), lr=lambda s: 0.1) == [(900, "loss_spike")]
    assert loss_alarms(curve(5), lr=restarts)[0] == (900, "loss_spike")


@pytest.mark.parametrize(
    ("level", "noise", "chance"), [(CHANCE, 0.03, None), (math.log(7), 0.003, None), (5.0, 0.2, 5.0)]
)
def test_a_loss_that_never_leaves_chance(level, noise, chance):
    alarms = loss_alarms(lambda s, r: r.gauss(level, noise), chance=chance)
    assert kinds(alarms) == ["loss_plateau"]
    assert alarms[0][0] < 400


def test_a_slow_start_and_a_warm_up_are_no_plateau():
    assert loss_alarms(lambda s, r: CHANCE - 1e-4 * s + r.gauss(0, 0.005), chance=CHANCE) == []
    assert loss_alarms(lambda s, r: r.gauss(CHANCE, 0.01), 500, lr=lambda s: s / 1000, chance=CHANCE) == []


def test_each_fall_back_to_the_start_is_reported():
    def curve(step, rng):
        return (8 if step % 1200 >= 700 else learning(step % 1200, 1, 8)) + rng.gauss(0, 0.1)

    assert kinds(loss_alarms(curve, 2400)) == ["loss_spike", "loss_plateau"] * 2


@pytest.mark.parametrize("seed", range(10))
def test_small_validation_sets_and_overfitting_are_quiet(seed):
    rng = random.Random(seed)
    assert metric_alarms([share(rng, 50, learning(i, 0.8, 0.1, 4)) for i in range(40)], chance=0.1) == []
    assert metric_alarms([share(rng, 32, learning(i, 0.9, 0.1)) for i in range(600)], every=1) == []
    assert metric_alarms([0.92 - 0.003 * i + rng.gauss(0, 0.005) for i in range(60)]) == []
    overfit = [learning(i, 0.3, 0.8, 2) + 0.03 * i + rng.gauss(0, 0.02) for i in range(40)]
    assert metric_alarms(overfit, lower=True) == []


@pytest.mark.parametrize("scale", [1, 100])
def test_a_drop_among_ten_values(scale):
    values = [scale * v for v in (0.6, 0.8, 0.86, 0.88, 0.87, 0.89, 0.9, 0.5, 0.52, 0.51)]
    assert metric_alarms(values, every=5000) == [(7, "metric_drop")]


def test_the_direction_of_a_metric():
    values = [1.0, 0.6, 0.5, 0.45, 0.44, 0.43, 0.44, 0.42]
    assert metric_alarms([*values, 2.0], lower=True) == [(8, "metric_drop")]
    assert metric_alarms([*values, 0.01], lower=True) == []


def test_a_restart_excuses_a_dip_of_the_metric():
    values = [0.9] * 20 + [0.65]
    assert metric_alarms(values, lr=[0.01] * 20 + [0.1]) == []
    assert metric_alarms(values, lr=[0.01] * 21) == [(20, "metric_drop")]


def test_a_metric_at_chance():
    assert metric_alarms([0.1135] * 10, chance=0.1) == [(3, "metric_plateau")]
    assert metric_alarms([0.1135] * 10) == []
    assert metric_alarms([0.025] * 10, chance=0.001) == []
    fallen = [0.1, 0.6, 0.8, 0.85, 0.86, 0.87] + [0.1] * 10
    assert kinds(metric_alarms(fallen)) == ["metric_drop", "metric_plateau"]


def test_the_message_has_the_numbers_and_the_step():
    watch = MetricWatch()
    alarm = [watch.observe(10 * i, value, False, None, None) for i, value in enumerate([0.9] * 9 + [0.25])][
        -1
    ]
    assert (alarm.value, alarm.expected) == (0.25, 0.9)
    assert alarm.message.startswith("The validation metric fell from about 0.9 to 0.25 at step 90. Look at")


@pytest.mark.parametrize("told", [True, False])
def test_a_rollback_is_forgiven_and_watching_goes_on(told):
    watch, rng = LossWatch(), random.Random(1)
    assert loss_alarms(noisy, 600, watch=watch) == []
    first = 600 if told else 50
    if told:
        watch.reset_baseline()
    values = [noisy(s + 20, rng) + 5 * (s == 200) for s in range(300)]
    assert [s for s, value in enumerate(values) if watch.observe(first + s, value, None, None)] == [200]


@pytest.mark.parametrize("kind", [LossWatch, MetricWatch])
def test_a_restored_watch_goes_on_alike_whatever_it_has_seen(kind):
    rng, watch, copy, alarms = random.Random(0), kind(), kind(), 0
    odd = [math.nan, math.inf, 1.7e308, -1.7e308, 5e-324, 0.0, 7.0]
    types = {key: type(value) for key, value in kind().state().items()}
    for step in range(1500):
        value = rng.choice(odd) if step > 300 and rng.random() < 0.03 else noisy(step, rng)
        lr = rng.choice([None, *odd]) if step > 900 else 0.1
        alarm = watch.observe(step, value, lr=lr)
        assert repr(copy.observe(step, value, lr=lr)) == repr(alarm)
        alarms += alarm is not None
        if step % 7 == 0:
            state = copy.state()
            assert {key: type(value) for key, value in state.items()} == types
            copy = kind.restored(state)
    assert alarms
    assert copy.state() == watch.state()


@pytest.mark.parametrize(
    "change",
    [{"step": math.nan}, {"step": "3"}, {"rises_seen": -1}, {"rises_seen": 0.5}, {"rises_hurt": 2}, {"x": 1}],
)
def test_a_damaged_state_is_refused(change):
    with pytest.raises(ValueError, match="LossWatch"):
        LossWatch.restored(LossWatch().state() | change)


@pytest.mark.parametrize("state", [None, {}, MetricWatch().state()])
def test_another_state_is_refused(state):
    with pytest.raises(ValueError, match="LossWatch"):
        LossWatch.restored(state)
