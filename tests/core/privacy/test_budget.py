"""The accountant, and the ledger that carries it across restarts."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch.nn.functional import cross_entropy

import gradward
from tests.core.privacy.parts import DELTA, batches, private, step
from tests.distributed.jobs.jobs import network

GOLDEN = Path(__file__).parent / "golden" / "ledger-v1.json"


def by_opacus(*history):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(DELTA)


def spent(ledger):
    return sum(run["steps"] for run in json.loads(ledger.read_text())["history"])


def test_the_noise_makes_the_budget_last_the_steps_and_then_all_ends(caplog):
    optimizer, loader = private(model := network(), epsilon=3, steps=20)
    assert (loader.epsilon, len(loader)) == (0, 8)
    assert [sum(step(model, optimizer, x, y) is not None for x, y in loader) for _ in range(4)] == [
        8,
        8,
        4,
        0,
    ]
    assert 2.99 < loader.epsilon <= 3
    assert loader.epsilon == pytest.approx(by_opacus((loader.noise_multiplier, 1 / 8, 20)), rel=0.01)
    assert caplog.text.count("The privacy budget allows no more steps") == 1
    with pytest.raises(gradward.ConfigError, match=r"End the loop when loader\.steps_left is 0"):
        next(itertools.chain.from_iterable(itertools.repeat(loader)))


def test_a_ledger_of_version_1_composes_with_new_steps_up_to_the_last_that_fits(tmp_path):
    ledger = Path(shutil.copy(GOLDEN, tmp_path))
    optimizer, loader = private(model := network(), epsilon=3, ledger=ledger)
    assert loader.epsilon == pytest.approx(by_opacus((3, 0.5, 4), (2, 1 / 8, 30)), rel=0.01)
    holder = json.loads(ledger.read_text())["holder"]
    assert ledger.read_text().replace(holder, "0123456789abcdef") == GOLDEN.read_text()
    made = len([step(model, optimizer, x, y) for x, y in batches(loader)])
    assert spent(ledger) == 34 + made
    assert loader.epsilon <= 3 < 1.01 * by_opacus((3, 0.5, 4), (2, 1 / 8, 31 + made))
    assert private(network(), epsilon=3, ledger=ledger)[1].steps_left == 0
    assert private(network(), epsilon=4, ledger=ledger)[1].steps_left > 0


def test_a_restart_says_so_if_its_ledger_is_behind_its_optimizer_or_will_not_last(tmp_path, caplog):
    def resume(ledger, state=None):
        optimizer = torch.optim.AdamW((model := network()).parameters())
        optimizer.load_state_dict(state or optimizer.state_dict())
        for x, y in batches(private(model, optimizer=optimizer, ledger=tmp_path / ledger)[1], 3):
            step(model, optimizer, x, y)
        return optimizer.state_dict()

    state = resume("0.json", resume("0.json"))
    assert not caplog.text
    resume("1.json", state)  # As when a host comes back under another rank.
    assert "has made 6 steps, and the privacy ledger counts 1." in caplog.text
    (loud := tmp_path / "1.json").write_text(GOLDEN.read_text().replace("30", "1").replace("3.0", "2.1"))
    assert 0 < private(network(), epsilon=3, steps=20, ledger=loud)[1].steps_left < 15
    assert "The ledger's 5 steps had other noise or sampling" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_step_counts_though_the_process_is_killed_as_its_gradient_first_shows(tmp_path):
    ledger = tmp_path / "new folder" / "worker.json"

    def work():
        torch.set_num_threads(1)
        optimizer, loader = private(model := network(), epsilon=3, steps=20, ledger=ledger)
        for x, y in batches(loader):
            if loader.steps_left == 14:
                for weight in model.parameters():
                    weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            step(model, optimizer, x, y)

    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    process.join(60)
    assert (process.exitcode, spent(ledger)) == (-signal.SIGKILL, 7)
    assert private(network(), epsilon=3, steps=20, ledger=ledger)[1].steps_left == 13


@pytest.mark.parametrize(
    ("trouble", "error", "message"),
    [
        (lambda ledger: shutil.rmtree(ledger.parent), gradward.ArtefactError, "No gradient is released"),
        (lambda ledger: private(network(), ledger=ledger), gradward.ConfigError, "a file of its own"),
    ],
)
def test_no_gradient_is_made_that_the_ledger_does_not_hold(tmp_path, trouble, error, message):
    _, loader = private(model := network(), ledger=(ledger := tmp_path / "in" / "worker.json"))
    trouble(ledger)
    x, y = next(iter(loader))
    with pytest.raises(error, match=message):
        cross_entropy(model(x), y).backward()
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"steps": 4', '"steps": -4', "is damaged"),
        ("3.0", "NaN", "is damaged"),
        ("0.5", '"0.5"', "is damaged"),
        ("]\n}", "", "is damaged"),
        ("gradward.privacy", "other", "not a privacy ledger"),
        ('"version": 1', '"version": 2', "format version 2"),
    ],
)
def test_a_damaged_ledger_is_neither_believed_nor_overwritten(tmp_path, old, new, message):
    (ledger := tmp_path / "worker.json").write_text(text := GOLDEN.read_text().replace(old, new))
    with pytest.raises(gradward.ArtefactError, match=message):
        private(network(), ledger=ledger)
    assert ledger.read_text() == text
