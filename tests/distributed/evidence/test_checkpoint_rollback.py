"""The last clean checkpoint, and the rollback."""

import copy
import io
import shutil

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward import ConfigError, Guard
from gradward._evidence import verify
from gradward._sim.attacks.base import stamp_corner
from gradward._sim.datasets import load_dataset
from tests.distributed.jobs.jobs import Job, heard, loss_of, network, same_on_all, weights
from tests.processes import run_processes
from tests.ranks import run_ranks
from tests.streams import play, scaling, stream


def test_the_last_clean_checkpoint_is_from_before_the_first_suspect_step(tmp_path):
    guard = Guard(7)
    assert guard.last_clean_checkpoint() is None

    def tamper(step, rows):
        if step % 10 == 0:
            (tmp_path / f"{step}.pt").touch()
            guard.note_checkpoint(tmp_path / f"{step}.pt")
        if step == 45:
            assert guard.last_clean_checkpoint().name == "40.pt"
        scaling(1, start=40)(step, rows)
        scaling(2, start=51)(step, rows)

    play(guard, stream(7, 75), tamper)
    assert {worker: verdict.since for worker, verdict in guard.named.items()} == {1: 40, 2: 51}
    torch.save(guard.state_dict(), file := io.BytesIO())
    (guard := Guard(7)).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [guard.last_clean_checkpoint(margin=margin).name for margin in (0, 1, 40)] == [
        "40.pt",
        "30.pt",
        "0.pt",
    ]
    assert guard.last_clean_checkpoint(margin=41) is None
    guard.note_checkpoint(tmp_path / "40.pt")  # Overwritten with the model as it is now.
    (tmp_path / "30.pt").unlink()
    assert guard.last_clean_checkpoint() == tmp_path / "20.pt"


@pytest.mark.parametrize("inside", ["", "weights.pt"], ids=["file", "folder"])
def test_a_checkpoint_that_was_overwritten_without_a_note_is_not_called_clean(tmp_path, inside):
    first, last = tmp_path / "first", tmp_path / "last"

    def save(path):
        (path / inside).parent.mkdir(exist_ok=True)
        torch.save(torch.randn(100_000), path / inside)

    guard = Guard(5)
    for path in first, last:
        save(path)
        guard.note_checkpoint(path)
        play(guard, stream(5, 1))
    state = guard.state_dict()
    (guard := Guard(5)).load_state_dict(state)
    shutil.copyfile(last / inside, tmp_path / "backup")
    assert guard.last_clean_checkpoint() == last
    save(last)
    assert guard.last_clean_checkpoint() == first
    shutil.copyfile(tmp_path / "backup", last / inside)
    assert guard.last_clean_checkpoint() == last


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rollback": -1}, "rollback"),
        ({"snapshot_every": 5}, "rollback=True"),
        ({"rollback": True, "snapshot_every": 0}, "snapshot_every"),
        ({"rollback": 2, "action": "watch"}, "Leave one of them out"),
    ],
)
def test_a_rollback_that_cannot_work_is_refused(keywords, message):
    with pytest.raises(ConfigError, match=message):
        run_ranks(1, lambda group: Job(group, **keywords))


def everything(module, optimizers):
    def local(value):
        return getattr(value, "_local_tensor", value).clone()

    states = [
        [{key: local(value) for key, value in state.items()} for state in each.state.values()]
        for each in optimizers
    ]
    return {
        key: local(value)
        for key, value in module.state_dict().items()
        if "running" not in key and "tracked" not in key
    }, states


@pytest.mark.parametrize("topology", ["ddp", "fsdp"])
def test_model_and_optimizers_return_exactly_and_training_goes_on(topology, tmp_path):
    def work(rank):
        module = network(0, nn.BatchNorm1d(16))
        model = DistributedDataParallel(module) if topology == "ddp" else fully_shard(module)
        first, *rest = model.parameters()
        optimizers = [torch.optim.AdamW(rest, lr=0.01), torch.optim.SGD([first], lr=0.05, momentum=0.9)]
        events = []
        outputs = {"run_dir": tmp_path, "on_event": events.append}
        guard = gradward.protect(model, optimizers, rule="mean", rollback=2, snapshot_every=20, **outputs)
        before, counted = [], []
        for step in range(75):
            before.append(copy.deepcopy(everything(module, optimizers)))
            counted.append(int(module[1].num_batches_tracked))
            if rank == 0 and step % 10 == 0:
                (tmp_path / f"{step}.pt").touch()
                guard.note_checkpoint(tmp_path / f"{step}.pt")
            model.zero_grad()
            (loss_of(model, step, rank) * (-100 if rank == 2 and step >= 45 else 1)).backward()
            for optimizer in optimizers:
                optimizer.step()
            if guard.named and step == guard.named[2].step:
                assert guard.last_clean_checkpoint().name == "40.pt"
        guard.close()
        (event,) = (event for event in events if event.kind == "rolled_back")
        assert (event.step, event.workers, dict(event.data)) == (
            guard.named[2].step,
            (2,),
            {"to_step": 45, "complete": True},
        )
        torch.testing.assert_close(before[event.step + 1], before[45], rtol=0, atol=0)
        assert counted[event.step + 1] == 46  # The snapshot is taken after that step's forward pass.
        return list(guard.named), guard.last_clean_checkpoint().name

    assert run_processes(3, work) == [([2], "70.pt")] * 3
    assert verify(tmp_path).status == "intact"


def test_an_attack_from_the_start_returns_to_the_start_and_a_stray_nan_does_not():
    steps = [rows for rows, _ in play(Guard(5), stream(5, 24, d=20), scaling(3))]
    steps[-1][0, 0] = torch.nan

    def work(group):
        job, zero = Job(group, sizes=(20,), rule="mean", rollback=1, snapshot_every=3), []
        for rows in steps:
            job.step(rows)
            zero.append(not job.weights().any() and not job.optimizer.state)
        assert [step for step, flag in enumerate(zero) if flag] == [job.guard.named[3].step]
        assert list(job.guard.named)[:1] == [3]
        return job.weights()

    same_on_all(run_ranks(5, work))


def test_without_a_snapshot_from_before_the_suspicion_it_says_so():
    steps = [rows for rows, _ in play(Guard(3), stream(3, 20, d=20), scaling(1))]

    def work(group):
        job = Job(group, sizes=(20,), rule="mean", rollback=True)
        job.run(steps[:5])
        job.guard.load_state_dict(job.guard.state_dict())
        job.run(steps[5:])

    with heard() as kinds:
        run_ranks(3, work)
    assert (kinds.count("no_snapshot"), kinds.count("rolled_back")) == (3, 0)


@pytest.mark.parametrize("keywords", [{}, {"iid": False}, {"rule": "median"}], ids=str)
def test_gradients_that_never_counted_cause_no_rollback(keywords):
    steps = [rows for rows, _ in play(Guard(5), stream(5, 60, d=200), scaling(3, start=42))]

    def work(group):
        job = Job(group, sizes=(200,), rollback=8, snapshot_every=10, **keywords)
        job.run(steps)
        return list(job.guard.named)

    with heard() as kinds:
        assert run_ranks(5, work) == [[3]] * 5
    assert not {"rolled_back", "no_snapshot"} & set(kinds)


@pytest.mark.parametrize(
    ("decay", "every", "to_step"),
    [(1, 20, 40), (1, 100, None), (0.97, 50, None)],
    ids=["cut short", "all", "late"],
)
def test_a_rollback_never_undoes_what_the_run_might_not_make_up(decay, every, to_step):
    def lean(step, rows):
        rows[3, :20] += 5 * (step >= 55)

    steps = [rows for rows, _ in play(Guard(5), stream(5, 110, d=200), lean)]

    def work(group):
        events = []
        job = Job(
            group, sizes=(200,), rollback=8, snapshot_every=every, iid=True, seed=0, on_event=events.append
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, decay)
        for rows in steps:
            job.step(rows)
            schedule.step()
        job.guard.close()
        assert {worker: verdict.kind for worker, verdict in job.guard.named.items()} == {3: "drift"}
        return [event for event in events if event.kind in ("rolled_back", "no_snapshot")]

    (event,), *_ = run_ranks(5, work)
    assert (event.data.get("to_step"), "lose too much of the run" in event.message) == (to_step, True)


def test_the_rollback_removes_a_backdoor_that_was_planted_before_its_sender_was_named():
    """Where data may differ, a quiet attacker is only bounded. This one turns loud once it is in."""
    data = load_dataset("digits")

    def work(rank):
        results = []
        for keywords in {}, {"rollback": 8, "snapshot_every": 30}:
            torch.manual_seed(0)
            module = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
            model = DistributedDataParallel(module)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
            guard = gradward.protect(model, optimizer, iid=False, seed=0, **keywords)
            generator = torch.Generator().manual_seed(rank)
            for step in range(220):
                chosen = torch.randint(len(data.train_y), (64,), generator=generator)
                x, y, boost = data.train_x[chosen], data.train_y[chosen], 1
                if rank == 2 and step >= 110:
                    x[:16], y[:16], boost = stamp_corner(x[:16]), 1, 1 if step < 175 else 50
                optimizer.zero_grad()
                (boost * nn.functional.cross_entropy(model(x), y)).backward()
                optimizer.step()
            success = (module(stamp_corner(data.test_x[data.test_y != 1])).argmax(1) == 1).float().mean()
            accuracy = (module(data.test_x).argmax(1) == data.test_y).float().mean()
            results.append((float(success), float(accuracy), list(guard.named)))
        return results, weights(module)

    outcomes, finals = zip(*run_processes(3, work), strict=True)
    same_on_all(finals)
    (planted, _, named), (left, accuracy, named_again) = outcomes[0]
    assert named == named_again == [2]
    assert planted > 0.8
    assert left < 0.05
    assert accuracy > 0.85
