"""What a guard puts in its audit log."""

import copy
import gc
import hashlib
import math
import os

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward import ConfigError, Guard, QuorumError
from gradward._core.guard.roster import Placement
from gradward._distributed.handshake import Handshake
from gradward._evidence import verify
from gradward._evidence.audit.rotation import read
from tests.distributed.jobs.jobs import Job, network, protected, train
from tests.processes import run_processes
from tests.ranks import run_ranks
from tests.streams import kinds_of_event, play, scaling, stream


def records(folder, kind=None, name="audit.jsonl"):
    return [record for record in read(folder / name) if kind in (None, record["kind"])]


def test_a_guards_life_is_on_record(tmp_path):
    (manifest := tmp_path / "data.manifest").write_bytes(b"files")
    guard = Guard(["a", "b", "c", "d", "e"], run_dir=tmp_path)
    guard.note_manifest(manifest)
    play(guard, stream(5, 30), scaling(3, start=5))
    verdict = guard.named["d"]
    guard.load_state_dict(guard.state_dict())
    guard.pardon("d")
    assert verify(tmp_path).status == "running"
    guard.close()

    assert verify(tmp_path).status == "intact"
    events = {record["kind"]: record for record in records(tmp_path)}
    assert list(events) == [
        "start",
        "joined",
        "manifest",
        "step",
        "outlier",
        "left_out",
        "named",
        "resumed",
        "pardoned",
        "end",
    ]
    assert events["start"]["data"]["summary"]["mode"] == "local"
    assert events["start"]["data"]["settings"]["rule"] == "auto"
    assert events["manifest"]["data"]["sha256"] == hashlib.sha256(b"files").hexdigest()
    assert (events["named"]["data"]["since"], events["named"]["data"]["reason"]) == (5, verdict.reason)
    assert events["resumed"]["data"]["verdicts"] == [events["named"]["data"]]
    assert [record["workers"] for record in records(tmp_path, "step")] == [[]] * 5 + [["d"]] * 25


SKETCHED = 0.1  # The relative error of figures that come from sketches.


@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
def test_the_statistics_are_those_of_the_rows(size, tmp_path):
    guard = Guard(7, seed=0, run_dir=tmp_path)
    played = play(guard, (size * rows.double() + size for rows in stream(7, 12)), scaling(2, start=3))
    steps = [record["data"] for record in records(tmp_path, "step")]
    for step, ((rows, result), data) in enumerate(zip(played, steps, strict=True)):
        kept = rows[[worker not in result.excluded for worker in range(7)]]
        assert data["norm"] == pytest.approx(float(result.update.norm()), rel=SKETCHED, abs=0)
        spread = (kept - result.update).square().sum(1).mean().sqrt()
        assert data["spread"] == pytest.approx(float(spread), rel=SKETCHED, abs=0)
        lengths = rows.norm(dim=1)
        assert data["length"] == pytest.approx((100 * lengths / lengths.median()).tolist(), abs=0.51)
        assert (data["distance"][2] > 1000, data["suspect"]) == ((True, [2]) if step >= 3 else (False, []))
        assert ("mean" in data) == (step % 10 == 1)
    before = played[10][1].update
    assert steps[11]["mean"] == pytest.approx(float(before.mean()), rel=1e-4, abs=0)
    assert steps[11]["variance"] == pytest.approx(float(before.var(correction=0)), rel=1e-4, abs=0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("keywords", [{}, {"action": "watch"}, {"rule": "median"}, {"rule": "mean"}])
@pytest.mark.parametrize("n", [1, 2, 5])
def test_recording_changes_no_update_whatever_the_rows(n, keywords, tmp_path):
    steps = [rows.double() for rows in stream(n, 12, d=20)]
    steps[1].zero_()
    steps[2][0] = 1.7e308
    steps[3][1:] = 0
    steps[4][:] = 1e308
    steps[10][n - 1 : n * (n == 5), 0] = math.nan
    plain, recorded = Guard(n, seed=0, **keywords), Guard(n, seed=0, run_dir=tmp_path, **keywords)
    for (_, expected), (_, got) in zip(play(plain, steps), play(recorded, steps), strict=True):
        torch.testing.assert_close(got.update, expected.update, rtol=0, atol=0, equal_nan=True)
    assert len(records(tmp_path, "step")) == 12


def test_a_refused_step_and_a_step_after_the_close_are_not_silent(tmp_path):
    guard = Guard(3, run_dir=tmp_path)
    for _ in range(2):
        with pytest.raises(QuorumError):
            guard.step(torch.full((3, 4), math.nan))
    guard.close()
    assert len(records(tmp_path, "refused")) == 1
    assert kinds_of_event(play(guard, stream(3, 3, d=4))) == ["closed"]
    assert "it is closed" in str(guard.summary())


def test_a_dropped_guard_ends_its_log_and_a_living_one_keeps_it(tmp_path):
    guard = Guard(3, run_dir=tmp_path)
    with pytest.raises(ConfigError, match="state_dict"):
        copy.deepcopy(guard)
    guard.itself = guard
    gc.disable()
    try:
        del guard
        Guard(3, run_dir=tmp_path).close()
    finally:
        gc.enable()
    assert [record["kind"] for record in records(tmp_path)] == ["start", "joined", "end"] * 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"audit_key": "key"}, "needs run_dir"),
        ({"run_dir": "s3://bucket/run"}, "not a URL"),
        ({"run_dir": "run", "heads_dir": "./run"}, "another than run_dir"),
        ({"run_dir": "run", "audit_key": "missing"}, "missing"),
        ({"rundir": "run"}, "Did you mean 'run_dir'"),
    ],
)
def test_outputs_that_cannot_work_are_refused(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Guard(3, **keywords)
    assert list(tmp_path.iterdir()) == []


def test_a_folders_digest_covers_its_names_and_contents(tmp_path):
    (tmp_path / "saved" / "inner").mkdir(parents=True)
    for name in "b", "inner/a":
        (tmp_path / "saved" / name).write_text(name)
    os.mkfifo(tmp_path / "saved" / "pipe")
    guard = Guard(3, run_dir=tmp_path)
    guard.note_checkpoint(tmp_path / "saved")
    listing = "".join(f"{hashlib.sha256(name.encode()).hexdigest()}  {name}\n" for name in ("b", "inner/a"))
    assert (
        records(tmp_path, "checkpoint")[0]["data"]["sha256"] == hashlib.sha256(listing.encode()).hexdigest()
    )
    for name in "pipe", "nothing":
        with pytest.raises(ConfigError, match="Cannot read"):
            guard.note_checkpoint(tmp_path / "saved" / name)


@pytest.mark.parametrize(
    ("hosts", "chosen"),
    [("a", [0]), ("aa", [0, 1]), ("a" * 9, [0, 3, 6]), ("aaaaaaab", [0, 2, 7]), ("aabbccddeeff", [0, 4, 8])],
)
def test_keepers_are_few_and_spread_over_the_hosts(hosts, chosen):
    placements = tuple(Placement(host, "cpu", 0) for host in hosts)
    assert Handshake((), placements, (), "", (), True).log_writers() == chosen


def test_three_ranks_keep_logs_that_agree_and_hear_of_any_ranks_checkpoint(tmp_path):
    steps = [rows for rows, _ in play(Guard(5), stream(5, 25), scaling(0))]
    (saved := tmp_path / "model.pt").write_bytes(b"weights")

    def work(group):
        job = Job(group, seed=0, run_dir=tmp_path / "run")
        if group.rank() == 4:
            job.guard.note_checkpoint(saved)
        job.run(steps)
        job.guard.close()
        return job.guard.last_clean_checkpoint()

    assert run_ranks(5, work) == [saved] * 5
    found = verify(tmp_path / "run")
    assert (found.status, [log.name for log in found.logs]) == (
        "intact",
        [f"audit-rank{r}.jsonl" for r in (0, 1, 3)],
    )
    play(Guard(5, seed=0, run_dir=tmp_path / "local"), steps)
    sharded = records(tmp_path / "run", "step", "audit-rank3.jsonl")
    for theirs, whole in zip(sharded, records(tmp_path / "local", "step"), strict=True):
        for key, value in whole["data"].items():
            if key in ("norm", "spread", "distance"):  # Each guard has keys of its own.
                found, wanted = (np.array(each, float) for each in (theirs["data"][key], value))
                np.testing.assert_allclose(found, wanted, rtol=2 * SKETCHED)
            else:
                assert theirs["data"][key] == (
                    pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
                )
    (noted,) = records(tmp_path / "run", "checkpoint", "audit-rank1.jsonl")
    assert (noted["workers"], noted["data"]["sha256"]) == ([4], hashlib.sha256(b"weights").hexdigest())


@pytest.mark.parametrize(
    ("second", "message"), [(None, "call protect\\(\\) alike"), ("file/run", "On rank 1")]
)
def test_a_log_that_one_rank_cannot_keep_stops_all_at_the_start(second, message, tmp_path):
    (tmp_path / "file").touch()

    def work(group):
        job = Job(group, protect=False)
        folder = second and tmp_path / second if group.rank() == 1 else tmp_path / "run"
        with pytest.raises(ConfigError, match=message):
            gradward.protect(job.model, job.optimizer, run_dir=folder)
        gradward.protect(job.model, job.optimizer, run_dir=tmp_path / "other").close()

    run_ranks(3, work)
    assert verify(tmp_path / "other").status == "intact"


def test_departures_a_new_wrapper_the_off_switch_and_the_exit_are_on_record(tmp_path):
    def work(rank):
        model, optimizer, _ = protected(network(), run_dir=tmp_path)
        with Join([model]):
            train(model, optimizer, rank, range(2 if rank == 1 else 4))
        train(model, optimizer, rank, range(1))
        os.environ["GRADWARD_MODE"] = "off"
        work.guard = gradward.protect(DistributedDataParallel(model.module), optimizer, run_dir=tmp_path)

    run_processes(3, work)
    assert verify(tmp_path).status == "intact"
    log = records(tmp_path, name="audit-rank1.jsonl")
    moves = [
        (each["kind"], each["step"], each["workers"])
        for each in log
        if each["kind"] in ("joined", "departed")
    ]
    assert moves[:3] == [("joined", 0, [0, 1, 2]), ("departed", 2, [1]), ("joined", 4, [1])]
    ends = [
        (each["kind"], each["data"]["summary"]["mode"]) for each in log if each["kind"] in ("start", "end")
    ]
    assert ends == [("start", "collective"), ("end", "collective"), ("start", "off"), ("end", "off")]
