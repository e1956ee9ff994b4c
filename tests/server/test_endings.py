"""However a job ends, nothing that it has learnt is lost, and only a job that has learnt is finished."""

import contextlib
import errno
import hashlib
import json
import signal

import pytest
import torch
from safetensors.torch import load_file

import gradward
from gradward._server.runtime import signed_state
from tests.server.jobs import TRUTH, WAIT, loss_on, parts, together, until


def vouched_for(site):
    """The model's weights, and the step at which the log has its digest."""
    path, record = site.run_dir / "model.safetensors", site.records("model")[-1]
    assert record["data"]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    return load_file(path)["weight"], record["step"]


def kept(site):
    paths = sorted((site.run_dir / "checkpoints").iterdir())
    return {path: float((load_file(path)["model.weight"] - TRUTH).abs().max()) for path in paths}


def with_rate(factor):
    made = parts()
    return made | {"scheduler": torch.optim.lr_scheduler.LambdaLR(made["optimizer"], factor)}


@pytest.fixture
def disk(monkeypatch):
    """It is full while it holds anything."""
    filling, save = [], signed_state.save_file

    def write(tensors, path, metadata):
        if filling:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, metadata)

    monkeypatch.setattr(signed_state, "save_file", write)
    return filling


def test_the_model_file_has_the_latest_weights_of_a_finished_stopped_or_extended_job(site):
    models = {}
    for steps, stop_at in (4, 2), (4, None), (9, 7), (9, None), (9, 9):
        with site.serving(workers=1, steps=steps):
            if stop_at != 9:  # A finished job that is started again needs no worker.
                model = models[steps] = site.worker("w", stop_at=stop_at)()
        weights, step = vouched_for(site)
        assert torch.equal(weights, model.weight)
        assert step == (stop_at or steps)
    (earlier,) = site.run_dir.glob("model-*.safetensors")
    assert torch.equal(load_file(earlier)["weight"], models[4].weight)


@pytest.mark.parametrize("stop_at", [None, 5])
def test_on_a_disk_that_is_full_to_the_end_the_server_waits_for_room(site, disk, stop_at):
    with site.serving(workers=1, steps=6, checkpoints={"every": 2}) as job:
        model = site.worker("w", lambda link, _: link.step == 3 and disk.append(1), stop_at)()
        site.server.stop()
        until(lambda: site.server.coordinator.status()["state"] == "waiting for room")
        assert "No space left on device" in site.server.coordinator.status()["trouble"]
        assert not (site.run_dir / "model.safetensors").exists()
        disk.clear()
        until(lambda: not job.unsaved)
    assert torch.equal(vouched_for(site)[0], model.weight)
    assert torch.equal(load_file(max(kept(site)))["model.weight"], model.weight)


def test_a_second_stop_ends_the_wait_and_says_what_is_lost(site, disk):
    with pytest.raises(gradward.ArtefactError, match="steps from 0 to 3 are lost"):  # noqa: PT012, SIM117
        with site.serving(workers=1, steps=3):
            site.worker("w", lambda *_: disk.append(1))()
            site.server.stop()


@pytest.mark.parametrize("evidence", ["validation", "loss", "gradients"])
@pytest.mark.parametrize("factor", [40, 1e6], ids=["to huge values", "to NaN"])
def test_a_job_that_diverges_fails_and_keeps_its_last_good_checkpoint(site, evidence, factor):
    made = with_rate(lambda step: 1 if step < 20 else factor)
    if evidence == "validation":
        made["validation"] = lambda model: loss_on(model, "trusted", 0)
    with site.serving(made, workers=1, steps=34, checkpoints={"every": 2}) as job:
        link, model, optimizer = site.connect("w")
        while not link.finished:
            (loss := loss_on(model, "w", link.step)).backward()
            if evidence == "loss":
                link.observe(loss)
            optimizer.step()
    errors = kept(site)
    (good,) = (path for path, error in errors.items() if error < 0.15)
    assert good.name == "step-00000020.safetensors"
    assert len(errors) <= 4
    assert job.failure.startswith("The job has diverged")
    assert f"The last good checkpoint is {good}." in job.failure
    assert [record["message"] for record in site.records("job_failed")] == [job.failure]
    assert not (site.run_dir / "model.safetensors").exists()


def test_an_extension_that_diverges_leaves_the_finished_model_and_can_be_done_again(site):
    with site.serving(workers=1, steps=10):
        finished = site.worker("w")()
    with site.serving(parts(lr=5), workers=1, steps=20, checkpoints={"every": 1, "keep": 1}) as job:
        site.worker("w")()
    assert "step-00000010" in job.failure
    assert torch.equal(vouched_for(site)[0], finished.weight)
    with site.serving(parts(lr=5), workers=1, steps=20) as again:  # A restart is no way to a clean exit.
        until(lambda: again.failure)
    max(kept(site)).unlink()
    with site.serving(workers=1, steps=20) as job:
        site.worker("w")()
    assert (job.failure, vouched_for(site)[1]) == (None, 20)


def test_an_extension_beyond_the_end_of_the_schedule_is_warned_of_and_is_no_progress(site):
    for steps in 5, 10:
        assert not site.heard("settings_changed")
        with site.serving(with_rate(lambda step: max(1 - step / 5, 0)), workers=1, steps=steps) as job:
            site.worker("w")()
    assert "from step 5 with a learning rate of 0" in site.heard("settings_changed")[0].message
    assert job.failure == "The job made no progress: 5 of its 10 steps made no update."


def test_an_error_in_the_users_code_loses_no_step(site):
    with pytest.raises(gradward.ConfigError, match=r"At step 3 the scheduler.*IndexError"):  # noqa: PT012, SIM117
        with site.serving(made := with_rate(lambda step: [1, 1, 1][step]), workers=1, steps=3):
            with contextlib.suppress(gradward.GradwardError):
                site.worker("w", timeout=2)()
    weights, step = vouched_for(site)
    assert step == 3
    assert torch.equal(weights, made["model"].weight)


@pytest.mark.parametrize(
    ("lr", "words"),
    [(0, "made no progress: 10 of its 10 steps made no update"), (5, "has diverged: its training loss went")],
)
def test_a_job_that_has_not_learnt_does_not_say_finished(site, serve, lr, words):
    server = serve(lr, (), workers=1)
    site.worker("w")()
    out, errors = server.communicate(WAIT)
    assert server.returncode == 3
    assert out.startswith("Failed after 10 steps.")
    assert errors.splitlines()[-1].startswith(f"Error: The job {words}")


def test_an_error_exit_with_workers_connected_prints_only_its_message(site, serve):
    def work(name):
        link, model, optimizer = site.connect(name)
        with link, pytest.raises(gradward.GradwardError):  # noqa: PT012
            while True:
                link._session._timeout = 3 if link.step == 9 else WAIT
                (loss_on(model, name, link.step) * torch.nan).backward()
                optimizer.step()

    server = serve(steps=100)
    together(*(lambda name=name: work(name) for name in map(str, map(site.credentials, "abc"))))
    errors = server.communicate(WAIT)[1]
    assert server.returncode == 3
    *logged, last = errors.splitlines()
    assert all(line[:2].isdigit() for line in logged), errors
    assert last.startswith("Error: ")
    assert "The last good checkpoint is" in last


def test_a_closed_terminal_stops_the_job_as_sigterm_does(site, serve):
    server = serve(workers=1)
    model = site.worker("w", stop_at=3)()
    server.send_signal(signal.SIGHUP)
    result = json.loads(server.communicate(WAIT)[0])
    assert (server.returncode, result["finished"], result["failure"]) == (3, False, None)
    assert torch.equal(load_file(result["model"])["weight"], model.weight)


def test_a_worker_hears_that_the_job_it_has_finished_diverged(site, caplog):
    with site.serving(parts(lr=5), workers=1, steps=20) as job:
        site.worker("w")()
    assert f"The server says that the job has failed. {job.failure}" in caplog.text
