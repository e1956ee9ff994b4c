"""`metrics()`, of a `Guard` and of a job."""

import copy
import pickle
import weakref

import pytest
import torch

import gradward
from gradward._evidence.audit.rotation import read
from tests.distributed.jobs.jobs import network, protected, train
from tests.ranks import run_ranks


def rows(step):
    return 1 + 0.1 * torch.randn(7, 400, generator=torch.Generator().manual_seed(step))


def short(metrics):
    assert all(type(value) in (int, float) for value in metrics.values())
    return {name.removeprefix("gradward/"): value for name, value in metrics.items()}


def test_the_counts_follow_what_happened():
    guard = gradward.Guard(7, seed=0)
    totals = dict.fromkeys(["left_out_workers", "left_out_total", "outliers_total", "not_finite_total"], 0)
    assert short(guard.metrics()) == {"steps": 0, "named_workers": 0, "tolerance_left": 3, **totals}
    for step in range(4):
        given = rows(step)
        given[1] *= torch.nan if step else 1
        given[2] *= 1e6 if step == 3 else 1
        guard.step(given)
    found = short(guard.metrics())
    assert found.pop("gradient_norm") == pytest.approx(20, rel=0.15)
    assert found.pop("gradient_spread") == pytest.approx(1.8, rel=0.3)
    assert found.pop("largest_distance_ratio") > 1000
    totals = {"left_out_workers": 2, "left_out_total": 4, "outliers_total": 1, "not_finite_total": 3}
    assert found == {"steps": 4, "named_workers": 1, "tolerance_left": 2, **totals}

    resumed = gradward.Guard(7)
    resumed.load_state_dict(guard.state_dict())
    assert short(resumed.metrics()) == found


def test_the_figures_are_the_logs_with_or_without_a_log(tmp_path):
    logged, bare = gradward.Guard(7, seed=0, run_dir=tmp_path), gradward.Guard(7, seed=0)
    for guard in logged, bare:
        guard.step(rows(0))
    logged.close()
    (data,) = (each["data"] for each in read(tmp_path / "audit.jsonl") if each["kind"] == "step")
    assert short(logged.metrics())["gradient_norm"] == data["norm"]
    for each in pickle.loads(pickle.dumps(bare)), copy.deepcopy(bare), bare:
        assert each.metrics() == logged.metrics()


def test_no_gradient_is_kept_for_them():
    guard, given = gradward.Guard(7, "median"), rows(0).numpy()
    update, alive = guard.step(given).update, weakref.ref(given)
    del given, update
    assert alive() is None
    assert "gradward/gradient_norm" in guard.metrics()


@pytest.mark.parametrize(
    "keywords", [{}, {"rule": "median"}, {"verify": True}, {"topology": "tree(fanout=3)"}], ids=str
)
def test_one_rank_asks_alone_and_touches_no_tensor(keywords):
    class NoTensors(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            assert function.__name__ == "__get__", function  # Such as `requires_grad`.
            return function(*arguments, **named or {})

    def job(group):
        model, optimizer, guard = protected(network(), group, **keywords)
        train(model, optimizer, group.rank(), range(2), 1e6 if group.rank() == 2 else 1)
        with NoTensors():
            return None if group.rank() else short(guard.metrics())

    found = run_ranks(3, job)[0]
    assert (found["steps"], found["optimizer_steps"], found["outliers_total"]) == (2, 2, 2)
    assert found["largest_distance_ratio"] > 1000
