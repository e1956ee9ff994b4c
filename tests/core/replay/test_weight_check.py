"""Changes far within the tolerance, on weights where an adaptive optimizer would amplify them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._core.replay.differences import gradient_difference, gradient_norm
from gradward._core.replay.replayer import Replayer, ReplayRequest
from gradward._core.replay.settings import ReplaySettings
from gradward._core.replay.weight_check import WeightCheck
from gradward._server.protocol.tensors import chunks
from gradward._server.training.auditor import Auditor
from gradward._server.training.learner import Learner
from tests.distributed.jobs.jobs import batch, network
from tests.ranks import run_ranks
from tests.server.coordination.bench import Bench

BLANK, FAINT = 11, 10  # An input that is always zero, and one that is always tiny.
SCALES = torch.tensor([1] * 10 + [1e-6, 0])


def make():
    """The bias before BatchNorm has a gradient that is all rounding."""
    return network(0, nn.BatchNorm1d(16), nn.ReLU())


def loss_of(model, worker, step):
    x, y = batch(step, int(str(worker).lstrip("w")))
    return nn.functional.cross_entropy(model((x * SCALES).to(next(model.parameters()).dtype)), y)


def gradient(model, worker, step, dtype=torch.float32):
    """With another `dtype`, the same gradient under other rounding."""
    mine = copy.deepcopy(model).to(dtype).train()
    return [each.float() for each in torch.autograd.grad(loss_of(mine, worker, step), [*mine.parameters()])]


def push(parts, size=1e-4, column=BLANK):
    parts[0][:, column] += size * gradient_norm(parts) / 4
    return parts


def job(optimizer, cheats, n=4, steps=3):
    """Every rank rounds otherwise than its replay does. The `cheats` also push, from step 1 on."""

    def rank(group):
        module, me = make(), group.rank()
        twin, model = copy.deepcopy(module), DistributedDataParallel(module, process_group=group)
        stepper, events = optimizer(model.parameters(), lr=3e-3), []
        guard = gradward.protect(model, stepper, replay=loss_of, replay_share=1, on_event=events.append)
        for step in range(steps):
            twin.load_state_dict(module.state_dict())
            parts = push(gradient(twin, me, step, torch.float64), 1e-4 * (me in cheats and step > 0))
            pairs = zip(module.parameters(), parts, strict=True)
            hooks = [weight.register_hook(lambda _, part=part: part) for weight, part in pairs]
            stepper.zero_grad()
            loss_of(model, me, step).backward()
            stepper.step()
            for hook in hooks:
                hook.remove()
        guard.close()
        moved = (module[0].weight - make()[0].weight)[:, BLANK].abs().max()
        return guard.named, float(moved.detach()), {event.kind for event in events}

    return run_ranks(n, rank)


def test_in_a_job_the_sender_is_named_before_the_weights_move_and_rounding_names_nobody():
    for named, moved, kinds in job(torch.optim.Adam, [3]):
        assert [(v.worker, v.kind, v.step, v.parameters) for v in named.values()] == [
            (3, "replay", 1, ("0.weight",))
        ]
        assert "on 16 weights" in named[3].reason
        assert moved == 0
        assert not kinds & {"auditor_wrong", "replay_unsettled", "replay_failed"}


def test_under_sgd_the_same_change_is_within_the_tolerance():
    named, moved, _ = job(torch.optim.SGD, [2], 3, 2)[0]
    assert not named
    assert moved < 1e-6


def test_a_difference_on_most_ranks_is_the_functions_fault():
    with pytest.raises(gradward.ConfigError, match="where the optimizer would amplify that"):
        job(torch.optim.RMSprop, [0, 1, 2], 3, 2)


@pytest.mark.parametrize(("column", "size"), [(BLANK, 1e-4), (BLANK, 1e-6), (FAINT, 1e-4)])
def test_the_server_names_the_sender_and_not_those_that_round_or_clip(column, size):
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    auditor = Auditor(ReplaySettings(loss_of, 1, None), model, 0, optimizer)
    bench = Bench(5, learner=Learner(model, optimizer, auditor=auditor))
    for step in range(3):
        for name in [name for name in bench.names if not bench.job.bar(name)]:
            parts = gradient(model, name, step, torch.float64)
            push(parts, size * ((name, step) == ("w4", 1)), column)
            row = torch.cat([part.flatten() for part in parts]) * (0.3 if name in ("w0", "w4") else 1)
            bench.call(name, bench.header(), chunks([row, *model.buffers()]))
        bench.close()
    assert [(v.worker, v.kind, v.step) for v in bench.membership.named.values()] == [("w4", "replay", 1)]
    assert bench.guard.summary()["replay"]["void_steps"] == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 0), (torch.bfloat16, 0.05)])
def test_other_arithmetic_is_no_mismatch_and_hides_no_change(dtype, tolerance):
    model = make()
    replayer = Replayer(loss_of, model, list(model.parameters()))
    check = WeightCheck(replayer, [], tolerance)
    for step in range(8):
        work = ReplayRequest(0, step, 0)
        sent, replay = gradient(model, 0, step, dtype), replayer.gradient(work)
        assert not any(check.count(work, sent, replay, gradient_difference(replay, sent)))
    assert check.count(work, push(sent), replay, gradient_difference(replay, sent)) == [16, 0, 0, 0, 0, 0]


def test_an_equal_gradient_costs_no_further_replay():
    model, calls = make(), []
    replayer = Replayer(lambda *given: calls.append(1) or loss_of(*given), model, list(model.parameters()))
    sent, replay = gradient(model, 0, 0), replayer.gradient(work := ReplayRequest(0, 0, 0))
    assert not any(
        WeightCheck(replayer, [], 1e-3).count(work, sent, replay, gradient_difference(replay, sent))
    )
    assert len(calls) == 1
