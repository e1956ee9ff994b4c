"""A named rank's host is listed, and the job ends at its next checkpoint."""

import json
import os
import shutil
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradward
from gradward._evidence import verify, write_report
from tests.distributed.jobs.jobs import network, protected, train, weights
from tests.processes import run_processes
from tests.ranks import run_ranks

GOLDEN = Path(__file__).with_name("golden") / "drain-v1"
HOSTS, WITH_A_SPARE = ("alder", "birch/GPU-1", "cedar", "dogwood"), ("alder", "spare", "cedar", "dogwood")


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs a job that saves every second step. Rank 1 sends NaN, and is named at the third."""
    here = threading.local()
    monkeypatch.delenv("GRADWARD_MACHINE", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: getattr(here, "host", "none"))

    def run(hosts=HOSTS, state=None, bad=1, after_step=lambda guard, step: None, **keywords):
        keywords = {"drain_dir": tmp_path / "drain", "restart": True} | keywords

        def job(group):
            rank, events, end = group.rank(), [], SimpleNamespace(error=None, steps=0)
            here.host = hosts[rank]
            model, optimizer, guard = protected(network(), group, on_event=events.append, **keywords)
            if state is not None:
                guard.load_state_dict(state)
            try:
                for step in range(6):
                    train(model, optimizer, rank, [step], torch.nan if rank == bad else 1)
                    after_step(guard, step)
                    if step % 2:
                        end.steps, end.state, end.saved = step + 1, guard.state_dict(), weights(model)
                        if rank == 3:
                            guard.note_checkpoint(__file__)
            except gradward.WorkerNamedError as error:
                end.error = str(error)
                with pytest.raises(gradward.WorkerNamedError):
                    optimizer.step()
            guard.close()
            end.weights, end.named = weights(model), list(guard.named)
            end.said = {each.kind: each.message for each in events}
            return end

        ends = run_ranks(len(hosts), job)
        assert len({(end.error, end.steps) for end in ends}) == 1
        return ends[0]

    return run


def hosts_in(folder):
    return sorted(path.name for path in (folder / "drain").iterdir())


@pytest.mark.parametrize("keywords", [{}, {"verify": True}, {"topology": "tree(fanout=4)"}], ids=str)
def test_all_ranks_end_at_the_first_checkpoint_with_the_verdict(attempt, tmp_path, keywords):
    end = attempt(run_dir=tmp_path / "run", **keywords)
    assert "checkpoint at step 4, because rank 1 was named" in end.error
    assert torch.equal(end.weights, end.saved)
    assert hosts_in(tmp_path) == ["birch"]
    written, golden = (json.loads((folder / "birch").read_text()) for folder in (tmp_path / "drain", GOLDEN))
    for record in written, golden:
        del record["attempt"], record["verdicts"][0]["reason"], record["verdicts"][0]["parameters"]
    assert written == golden
    assert verify(tmp_path / "run").status == "intact"
    assert "to be drained" in write_report(tmp_path / "run").path.read_text()


def test_a_sharded_job_ends_there_too(tmp_path):
    def job(rank):
        os.environ["GRADWARD_MACHINE"] = HOSTS[rank]
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (3,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        guard = gradward.protect(model, optimizer, drain_dir=tmp_path / "drain", restart=True)
        train(model, optimizer, rank, range(4), torch.nan if rank == 1 else 1)
        guard.note_checkpoint(__file__)
        with pytest.raises(gradward.WorkerNamedError, match="checkpoint at step 4"):
            train(model, optimizer, rank, [4])
        return guard.metrics()["gradward/optimizer_steps"]

    assert (run_processes(3, job), hosts_in(tmp_path)) == ([4] * 3, ["birch"])


def test_the_spare_is_not_blamed_and_the_old_host_causes_no_loop(attempt, tmp_path):
    state = attempt().state
    end = attempt(WITH_A_SPARE, state, bad=None)
    assert (end.error, end.named) == (None, [])

    entry = (tmp_path / "drain/birch").read_bytes()
    for loaded in state, None:  # The launcher ignores the list. The script may not save the guard either.
        end = attempt(state=loaded)
        assert (end.error, end.named, "not_drained" in end.said) == (None, [1], loaded is None)
    assert (tmp_path / "drain/birch").read_bytes() == entry


def test_a_fault_that_follows_the_rank_drains_no_second_host(attempt, tmp_path):
    shutil.copytree(GOLDEN, tmp_path / "drain")
    end = attempt(WITH_A_SPARE)
    assert (end.error, end.named, hosts_in(tmp_path)) == (None, [1], ["birch"])
    assert "rank 1 was also named on 'birch'" in end.said["not_drained"]
    assert attempt(WITH_A_SPARE, bad=2).error
    assert hosts_in(tmp_path) == ["birch", "cedar"]


@pytest.mark.parametrize("text", ["", "[]", '{"format": "gradward.drain", "version": 2, "ranks": [1]}'])
def test_a_file_that_is_not_understood_lists_its_host_and_is_kept(attempt, tmp_path, text):
    (tmp_path / "drain").mkdir()
    (tmp_path / "drain/birch").write_text(text)
    assert attempt().error is None
    assert (tmp_path / "drain/birch").read_text() == text


def test_without_restart_the_host_is_only_listed(attempt, tmp_path):
    assert (attempt(restart=False).error, hosts_in(tmp_path)) == (None, ["birch"])


def test_under_action_stop_the_host_is_listed_before_the_error(attempt, tmp_path):
    assert (attempt(restart=False, action="stop").steps, hosts_in(tmp_path)) == (2, ["birch"])


def test_a_pardon_takes_the_host_off_the_list(attempt, tmp_path):
    end = attempt(after_step=lambda guard, step: guard.named and guard.pardon(1))
    assert ("drain" in end.said, end.error, hosts_in(tmp_path)) == (True, None, [])


def test_a_list_that_cannot_be_written_ends_no_job(attempt, tmp_path):
    end = attempt(after_step=lambda *_: shutil.rmtree(tmp_path / "drain", ignore_errors=True))
    assert end.error is None
    assert "cannot be written" in end.said["not_drained"]


def test_the_switch_turns_it_off(attempt, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWARD_MODE", "watch")
    end = attempt(after_step=lambda guard, step: step or guard.mode.engine.policy(0).name(1, 0, "", "", ()))
    assert (end.error, end.named, (tmp_path / "drain").exists()) == (None, [1], False)


@pytest.mark.parametrize(
    "host", ["../up", "/root", "-l", "a,b", "n[1-9]", "$(id)", "a b", "a\nb", "All", "é"]
)
def test_a_name_that_is_more_than_text_is_refused_at_the_start(attempt, tmp_path, host):
    with pytest.raises(gradward.ConfigError, match="cannot list a host named"):
        attempt(("alder", host, "cedar"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"drain_dir": None}, "needs drain_dir"),
        ({"restart": "yes"}, "True or False"),
        ({"drain_dir": Path(__file__) / "drain"}, "Cannot write in drain_dir"),
        ({"drain_dir": "job", "run_dir": "job/run"}, "a folder of its own"),
        ({"action": "watch"}, "drains no host"),
        ({"action": "stop"}, "Choose one"),
        ({"topology": "gossip"}, "unlike gossip"),
    ],
)
def test_refusals(attempt, keywords, words):
    with pytest.raises(gradward.ConfigError, match=words):
        attempt(**keywords)


def test_all_ranks_must_ask_for_the_restart(tmp_path):
    with pytest.raises(gradward.ConfigError, match="alike"):
        run_ranks(3, lambda group: protected(network(), group, drain_dir=tmp_path, restart=group.rank() == 0))
