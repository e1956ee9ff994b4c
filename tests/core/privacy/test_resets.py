"""A server's worker that comes back with less on its ledger than it has spent."""

import json
import re
import shutil

import pytest
import torch

import gradward
from gradward._evidence import write_report
from tests.core.privacy.parts import batches, private, samples, step
from tests.core.privacy.test_server import wide
from tests.server import jobs
from tests.server.coordination.bench import Bench
from tests.server.jobs import WAIT, Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def serving(site):
    return site.serving(jobs.parts(wide), workers=1, steps=100)


def train(site, count, ledger="ledger.json"):
    optimizer, loader = private(model := wide(), epsilon=3, steps=8, ledger=ledger and site.folder / ledger)
    with gradward.connect(site.address, model, optimizer, credentials=site.credentials("w"), timeout=WAIT):
        for x, y in batches(loader, count):
            step(model, optimizer, x, y)
    return loader


def refusal(*arguments):
    with pytest.raises(gradward.RefusedError) as caught:
        train(*arguments)
    assert caught.value.reason == "privacy_reset"
    return str(caught.value)


def test_a_lost_or_older_ledger_is_refused_and_the_advice_rebuilds_it(site):
    with serving(site) as job:
        train(site, 2)
        shutil.copy(site.folder / "ledger.json", site.folder / "backup.json")
        train(site, 3)
        for ledger in None, "backup.json", "new.json":
            said = refusal(site, 8, ledger)
            assert "already spent 5 private steps" in said
        assert job.step == 5
    with serving(site) as job:
        refusal(site, 8, "new.json")
        assert job.guard.summary()["privacy"][0]["epsilon"] > 2
        history = json.loads(re.search(r"\[.*\]", said)[0].replace("N", "5"))
        file = site.folder / "new.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"history": history}))
        loader = train(site, 8, "new.json")
        assert (job.step, loader.steps_left) == (8, 0)
    assert {each["data"]["reason"] for each in site.records("turned_away")} == {"privacy_reset"}
    (reported,) = write_report(site.run_dir).document()["privacy"]
    assert reported["epsilon"] == pytest.approx(loader.epsilon, rel=1e-4)


def test_a_name_is_private_for_the_whole_job_or_not_at_all(site):
    with serving(site):
        train(site, 1)
        with pytest.raises(gradward.RefusedError, match="without make_private"):
            site.connect("w", wide)
        link, model, optimizer = site.connect("plain", wide)
        with link:
            step(model, optimizer, *samples()[:4])
    with serving(site):
        optimizer, _ = private(model := wide())
        with pytest.raises(gradward.RefusedError, match="without noise in this job"):
            gradward.connect(site.address, model, optimizer, credentials=site.folder / "plain", timeout=WAIT)


def claim(steps, epsilon, delta=1e-5):
    return {"steps": steps, "epsilon": epsilon, "budget": 8, "delta": delta, "noise": 0.1}


@pytest.mark.parametrize(
    ("privacy", "process", "reason"),
    [
        (claim(5, 2), 1, None),  # The same gradient again.
        (claim(6, 2.1), 2, None),  # A restart.
        (claim(6, 1.5, 1e-3), 2, None),  # On other terms.
        (claim(5, 2), 2, "privacy_reset"),  # A second process, in step with the first.
        (claim(9, 1), 2, "privacy_reset"),  # Another worker's ledger.
        (claim(4, 3), 2, "privacy_reset"),
        (claim("6", 3), 2, "malformed"),
        (claim(6, -1), 2, "malformed"),
        (None, 2, "privacy_dropped"),
    ],
)
def test_what_may_follow_five_steps(privacy, process, reason):
    bench = Bench(1, 2, "mean")
    bench.send("w0", torch.ones(2), privacy=claim(5, 2))
    bench.close()
    kept = bench.job.members.state()
    if reason is None:
        assert bench.send("w0", 1, privacy=privacy, process=process).outcome == "counted"
        return
    with pytest.raises(gradward.RefusedError) as caught:
        bench.send("w0", 1, privacy=privacy, process=process)
    assert caught.value.reason == reason
    assert (bench.job.members.state(), bench.job.inbox.whole) == (kept, {})
    assert bench.guard.summary()["privacy"][0]["epsilon"] == 2


def test_the_count_outlasts_a_server_that_is_killed_between_checkpoints(site):
    with serving(site):
        train(site, 3)
        killed = shutil.copytree(site.run_dir, site.folder / "killed")  # What the disk holds at this moment.
    shutil.rmtree(site.run_dir)
    killed.rename(site.run_dir)
    with serving(site) as job:
        assert job.step == 0
        assert "already spent 3 private steps" in refusal(site, 8, "new.json")
        assert train(site, 8).steps_left == 0
        assert job.step == 5
