"""Private workers of a real server."""

import contextlib
import json
from functools import partial

import pytest
import torch
from torch import nn

import gradward
from gradward._core.guard.budgets import Budgets
from gradward._core.replay.settings import ReplaySettings
from gradward._evidence import write_report
from gradward._server.training.auditor import Auditor
from gradward._server.worker.client import Client, LinkError
from tests.core.privacy import parts
from tests.core.privacy.parts import BATCH, batches, clipped_sum, private, samples, step
from tests.server import jobs
from tests.server.jobs import WAIT, Site, together


def wide():
    model = nn.Linear(12, 100, bias=False)
    nn.init.zeros_(model.weight)
    return model


def test_a_resent_step_is_the_same_bytes_and_spends_once_and_no_loss_leaves(tmp_path, monkeypatch):
    site, calls, stock = Site(tmp_path), {}, Client.call

    @contextlib.contextmanager
    def breaking(self, timeout, body=(), **fields):
        """Each row's first answer is lost, after the server has got the row."""
        body = list(body)
        with stock(self, timeout, body, **fields) as answer:
            if body:
                tries = calls.setdefault((self.credentials.identity.name, fields["step"]), [])
                tries.append((b"".join(body), fields.get("loss")))
                if len(tries) == 1 and fields["step"] < 3:
                    raise LinkError("the answer was lost")
            yield answer

    monkeypatch.setattr(Client, "call", breaking)

    def worker(name, clip):
        credentials = site.credentials(name)

        def train():
            terms = {"ledger": tmp_path / f"{name}.json", "clip": clip}
            optimizer, loader = private(model := wide(), samples(ord(name[-1])), **terms)
            sums = []
            with gradward.connect(
                site.address, model, optimizer, credentials=credentials, timeout=WAIT
            ) as link:
                for x, y in batches(loader, 6):
                    sums.append(clipped_sum(wide(), x, y, clip))
                    link.observe(nn.functional.cross_entropy(model(x), y))
                    step(model, optimizer, x, y)
                assert link.finished
            return torch.stack(sums), loader.epsilon

        return train

    clips = {"w0": 1, "w1": 1, "w2": 2}
    with site.serving(jobs.parts(wide, lr=0), steps=6):
        results = together(*(worker(name, clip) for name, clip in clips.items()))
    for (name, clip), (sums, _) in zip(clips.items(), results, strict=True):
        sent = [calls[name, at] for at in range(6)]
        assert [len(tries) for tries in sent] == [2, 2, 2, 1, 1, 1]
        assert all(tries[0] == tries[-1] and tries[0][1] is None for tries in sent)
        rows = torch.stack([torch.frombuffer(bytearray(tries[0][0]), dtype=torch.float32) for tries in sent])
        parts.assert_standard_normal((BATCH * rows - sums) / (2 * clip))
        assert json.loads((tmp_path / f"{name}.json").read_text())["history"][0]["steps"] == 6
    reported = {each["worker"]: each["epsilon"] for each in write_report(site.run_dir).document()["privacy"]}
    assert reported == pytest.approx(dict.fromkeys(clips, results[0][1]), rel=1e-4)
    assert [event.workers for event in site.heard("unequal_noise")] == [("w2",)]


def test_a_server_that_replays_turns_a_private_worker_away_before_it_spends(tmp_path):
    site, made = Site(tmp_path), jobs.parts(wide)
    auditor = Auditor(ReplaySettings(lambda *_: None, 0.1, None), made["model"], 0)
    optimizer, loader = private(model := wide())
    with site.serving(made | {"auditor": auditor}), pytest.raises(gradward.RefusedError, match="replay"):
        gradward.connect(site.address, model, optimizer, credentials=site.credentials("w0"), timeout=WAIT)
    assert loader.epsilon == 0


def test_claims_that_are_not_numbers_are_dropped():
    budgets, sound = Budgets(), {"epsilon": 1.0, "budget": 8, "delta": 1e-5, "noise": 0.1}
    for bad in (
        {},
        [],
        "1",
        *(sound | {"epsilon": value} for value in (float("nan"), -1, "1", 10**400, None)),
    ):
        budgets.record("w0", bad)
    assert budgets.summary() == {}
    budgets.record("w0", sound | {"more": "<script>"})
    assert budgets.summary() == {"privacy": [{"worker": "w0", **sound}]}


def test_masks_go_over_the_noise_and_the_server_still_hears_each_epsilon(tmp_path):
    site, names = Site(tmp_path), [f"w{at}" for at in range(3)]

    def train(name):
        optimizer, loader = private(model := wide(), samples(ord(name[-1])))
        with gradward.connect(site.address, model, optimizer, credentials=tmp_path / name, timeout=WAIT):
            row = step(model, optimizer, *next(iter(loader)))[0]
        return row, model.weight.detach().flatten(), loader.epsilon

    for name in names:
        site.credentials(name)
    with site.serving(jobs.parts(wide, lr=1), steps=1, secure_groups=3) as job:
        rows, ends, epsilons = zip(*together(*(partial(train, name) for name in names)), strict=True)
    torch.testing.assert_close(ends[0], -torch.stack(rows).mean(0), atol=1e-3, rtol=0)
    spent = {claim["worker"]: claim["epsilon"] for claim in job.guard.summary()["privacy"]}
    assert spent == pytest.approx(dict(zip(names, epsilons, strict=True)), rel=1e-4)
