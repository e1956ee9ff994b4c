import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._base import torch_compat
from gradward._distributed.job_guard import JobGuard
from tests.distributed.jobs.jobs import Job
from tests.ranks import run_ranks


def refusals(n, function):
    def rank(group):
        with pytest.raises(gradward.ConfigError) as raised:
            function(group)
        return str(raised.value)

    return run_ranks(n, rank)


def test_a_model_that_is_not_ddp():
    model = nn.Linear(2, 2)
    with pytest.raises(gradward.ConfigError, match=r"DistributedDataParallel model, .* not Linear"):
        gradward.protect(model, torch.optim.SGD(model.parameters(), lr=1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"rule": "krum", "f": 1}, "needs at least 5 workers"), ({"rule": "fltrust"}, "trusted gradient")],
)
def test_a_rule_that_cannot_run(keywords, message):
    assert all(message in text for text in refusals(4, lambda group: Job(group, **keywords)))


def test_ranks_that_differ_all_hear_of_it():
    texts = refusals(3, lambda group: Job(group, rule="median" if group.rank() == 2 else "auto"))
    assert all('"rule": "median"' in text.partition("rank 2 has")[2] for text in texts)
    texts = refusals(3, lambda group: Job(group, rule="medain" if group.rank() == 2 else "median"))
    assert all("Did you mean 'median'" in text for text in texts)


def test_protecting_twice():
    def twice(group):
        job = Job(group)
        gradward.protect(job.model, job.optimizer)

    assert all("already has a communication hook" in text for text in refusals(3, twice))


def test_every_problem_is_listed_at_once():
    def protect(group):
        module = nn.ModuleDict(
            {"words": nn.Embedding(5, 2, sparse=True), "waves": nn.Linear(2, 2, dtype=torch.cfloat)}
        )
        model = DistributedDataParallel(module, process_group=group)
        gradward.protect(model, torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1))

    (text,) = refusals(1, protect)
    assert all(part in text for part in ("words.weight", "waves.weight", "none of this model's parameters"))


@pytest.mark.parametrize(
    ("package", "message"),
    [("deepspeed.runtime", "DeepSpeed"), ("megatron.core", "Megatron"), ("opacus.optimizers", "Opacus")],
)
def test_frameworks_that_reduce_by_themselves_are_refused_along_with_all_else(package, message):
    def protect(group):
        model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
        model.register_comm_hook(group, allreduce_hook)
        theirs = type("Optimizer", (torch.optim.SGD,), {"__module__": package})
        gradward.protect(model, type("Subclass", (theirs,), {})(model.parameters()), rule="medain")

    for text in refusals(3, protect):
        assert all(part in text for part in (message, "communication hook", "Did you mean 'median'"))


def test_a_torch_that_has_changed_what_is_hooked_into_is_refused_on_every_rank(monkeypatch):
    monkeypatch.setattr(torch_compat, "_missing", lambda stack: ["torch.gone"] if stack == "ddp" else [])
    assert all(
        "cannot protect a job under torch" in text and "torch.gone" in text for text in refusals(3, Job)
    )


@pytest.mark.parametrize(
    "keywords",
    [{}, {"action": "watch"}, {"verify": True}, {"topology": "tree(fanout=3)"}, {"topology": "gossip"}],
    ids=str,
)
def test_protect_returns_one_type_in_every_mode(keywords):
    def kind(group):
        guard = Job(group, **keywords).guard
        guard.close()
        return type(guard)

    assert run_ranks(5, kind) == [JobGuard] * 5
