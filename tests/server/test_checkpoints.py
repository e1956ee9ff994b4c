"""What a server stores, and that it goes on from there."""

import contextlib
import errno
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import gradward
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._server.runtime import signed_state
from tests.server.jobs import Site, network, parts, together, until

GOLDEN = Path(__file__).parent / "golden"


def with_adam():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def saved(site):
    return sorted(path.name[5:-12].lstrip("0") for path in (site.run_dir / "checkpoints").iterdir())


def test_a_stopped_job_goes_on_as_if_it_had_not(site, tmp_path):
    settings = {"steps": 8, "workers": ["w0", "w1", "w2"], "guard": {"seed": 0}}
    with (other := Site(tmp_path / "other")).serving(with_adam(), **settings) as straight:
        expected = together(*other.workers(3))[0]
    with site.serving(with_adam(), **settings):
        together(*site.workers(3, stop_at=3))
    with site.serving(with_adam(), **settings) as job:
        assert job.step == 3
        found = together(*site.workers(3))[0]
    assert torch.equal(found.weight, expected.weight)
    torch.testing.assert_close(job.guard.state_dict()["away"], straight.guard.state_dict()["away"])
    assert verify(site.run_dir, [site.folder / "job.key.pub"], [], False).status == "intact"
    with site.serving(with_adam(), **settings | {"steps": 9}) as job:
        together(*site.workers(3))
    assert job.step == 9


def test_old_checkpoints_are_pruned_but_not_the_last_one_before_an_attack(site):
    def spoil(link, model):
        model.weight.grad /= link.step < 3

    def bad():
        with pytest.raises(gradward.RefusedError):
            site.worker("bad", spoil)()

    with site.serving(workers=4, steps=8, checkpoints={"every": 2, "keep": 1}):
        together(bad, *site.workers(3))
    assert saved(site) == ["2", "8"]


def test_a_restart_keeps_a_retained_worker_in_and_the_barred_out(site):
    def work(name, spoilt, stop_at):
        def spoil(link, model):
            model.weight.grad /= link.step not in spoilt

        with contextlib.suppress(gradward.RefusedError):
            site.worker(name, spoil, stop_at)()

    faults = {"barred": range(3), "witness": range(3, 6), "a": (), "b": (), "c": ()}
    for stop_at in 7, None:
        with site.serving(workers=5) as job:
            together(*(partial(work, *each, stop_at) for each in faults.items()))
        assert (job.step, job.quorum, job.retained) == (stop_at or 10, 4, {"witness"})
        assert job.bar("barred")


@pytest.fixture
def checkpoint(site):
    with site.serving(workers=1):
        site.worker("w", stop_at=1)()
    return site.run_dir / "checkpoints" / "step-00000001.safetensors"


def rewritten(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file(tensors, path, metadata)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: rewritten(path, lambda tensors, _: tensors["model.bias"].add_(1e-6)), "altered"),
        (lambda path: rewritten(path, lambda _, meta: meta.update(state=meta["state"] + " ")), "altered"),
        (lambda path: rewritten(path, lambda _, meta: meta.update(key=Signer.fresh().public)), "signed by"),
        (lambda path: rewritten(path, lambda _, meta: meta.update(version="3")), "Upgrade"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: shutil.copy(path.with_name("step-00000000.safetensors"), path), "renamed"),
        (lambda path: shutil.copy(path.parents[1] / "roster.safetensors", path), "not a checkpoint"),
    ],
)
def test_a_harmed_checkpoint_is_never_loaded_or_silently_passed_over(site, checkpoint, harm, words):
    harm(checkpoint)
    with pytest.raises(gradward.ArtefactError, match=f"{words}.*go on from step-00000000"), site.serving():
        pass
    assert checkpoint.exists()


def test_another_model_or_optimizer_or_a_lost_key_is_refused(site, checkpoint):
    for made, words in (
        (parts(lambda: nn.Linear(9, 1)), r"\(1, 8\) in the checkpoint"),
        (with_adam(), "of SGD"),
    ):
        with pytest.raises(gradward.ConfigError, match=words), site.serving(made):
            pass
    (site.folder / "job.key").unlink()
    with pytest.raises(gradward.ConfigError, match="no key file"), site.serving():
        pass


def test_a_full_disk_is_reported_and_training_goes_on(site, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with site.serving(workers=1, checkpoints={"every": 2}) as job:
        site.worker("w", stop_at=1)()
        with monkeypatch.context() as patch:
            patch.setattr(signed_state, "save_file", full)
            site.worker("w", stop_at=3)()
        assert job.step == 3
    (failure,) = site.records("checkpoint_failed")
    assert "No space left on device" in failure["message"]
    assert saved(site) == ["", "3"]


def test_state_that_cannot_be_saved_is_refused_at_the_start(site):
    made = parts()
    made["optimizer"].param_groups[0]["hook"] = object()
    with (
        pytest.raises(gradward.ConfigError, match=r"cannot hold optimizer\.param_groups\.0\.hook"),
        site.serving(made),
    ):
        pass


def test_the_files_of_version_1_still_open(site):
    shutil.copytree(GOLDEN / "run-v1", site.run_dir)
    checkpoints = {"key": str(GOLDEN.parents[1] / "evidence/audit/golden" / "test-key-v1")}
    made = with_adam()
    with site.serving(made, workers=5, checkpoints=checkpoints) as job:
        assert (job.step, list(job.membership.named), job.members.evicted) == (3, ["bad"], {"w3": "old"})
        assert (job.quorum, job.retained) == (4, set())
    assert not site.records("settings_changed")
    assert made["scheduler"].milestones == {2: 1, 5: 1}
    assert made["optimizer"].param_groups[0]["lr"] == 0.05
    assert made["optimizer"].state[made["model"].weight]["step"] == 3
    assert made["model"].weight[0, 0].item() == pytest.approx(-0.25, abs=0.01)


def test_the_files_of_version_2_open(site):
    shutil.copytree(GOLDEN / "run-v2", site.run_dir)
    checkpoints = {"key": str(GOLDEN.parents[1] / "evidence/audit/golden" / "test-key-v1")}
    with site.serving(made := with_adam(), checkpoints=checkpoints) as job:
        assert (job.step, job.retained, job.bar("bad"), job.progress.updates) == (4, {"bad"}, None, 4)
        assert "training loss went from 1.736" in job.progress.describe()
    assert made["optimizer"].param_groups[0]["lr"] == 0.05
    assert not site.records("settings_changed")


def test_a_changed_learning_rate_is_taken_up_and_said(site, checkpoint):
    with site.serving(made := parts(lr=0.001)):
        assert made["optimizer"].param_groups[0]["lr"] == 0.001
    assert "lr from 0.1 to 0.001" in site.records("settings_changed")[0]["message"]


def test_a_server_killed_after_its_last_step_comes_back_for_the_workers(site):
    with site.serving(workers=1, steps=1):
        link, _, optimizer = site.connect("w")
        link._session.leave, stale = lambda: None, link._session.position
        optimizer.step()
    link._session.position, link._left = stale, False  # As if the answer had never come.
    del link._session.leave
    with site.serving(workers=1, steps=1) as job:
        optimizer.step()
        assert link.finished
        until(lambda: not job.stragglers)
