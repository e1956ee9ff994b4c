"""The language task, and the attacks that need text or Adam."""

import json

import pytest
import torch

from gradward import ArtefactError, ConfigError
from gradward._cli import main
from gradward._sim import datasets
from gradward._sim.arena import ResultStore, RunSettings, builtin_task, make_defence, simulate
from gradward._sim.arena.records import WORST_LOSS
from gradward._sim.arena.simulation import Cluster
from gradward._sim.attacks import ARENA_ATTACKS, ATTACKS, make_attack


def play(task, attack, defence="mean", trace=None, **changes):
    settings = RunSettings(**{"workers": 3, "attackers": 1, "steps": 2, "batch": 10} | changes)
    return simulate(task, attack, make_defence(defence, settings), settings, trace=trace)


def test_targets_are_the_next_tokens_and_held_out_text_is_not_trained_on(language):
    assert torch.equal(language.train_x[:, 1:], language.train_y[:, :-1])
    train, test = (
        set(map(tuple, torch.cat([x, y[:, -1:]], 1).tolist()))
        for x, y in ((language.train_x, language.train_y), (language.test_x, language.test_y))
    )
    assert len(test) > 500
    assert not train & test
    assert not (language.train_x == datasets.UNUSED_TOKEN).any()


def test_the_model_cannot_see_later_tokens(language):
    model, x = language.new_model(), language.test_x[:4]
    changed = torch.cat([x[:, :10], x[:, 10:].flip(1)], 1)
    torch.testing.assert_close(model(x)[:, :10], model(changed)[:, :10])


def test_a_clean_run_beats_token_frequencies_and_a_backdoor_is_learnt(language):
    shares = language.test_y.flatten().bincount() / language.test_y.numel()
    clean, attacked = (play(language, name, workers=2, steps=200) for name in ("none", "backdoor"))
    assert clean.loss < float(torch.special.entr(shares).sum()) - 0.3
    assert clean.backdoor < 0.05 < 0.9 < attacked.backdoor


def test_a_tiny_change_to_untouched_weights_plants_a_backdoor_under_adam(language):
    assert play(language, "adam_backdoor", steps=200).backdoor > 0.5


def test_the_adam_attack_changes_only_weights_that_nobody_else_touches(language):
    clean, attacked = [], []
    play(language, "none", trace=clean.append, steps=1)
    (worker,) = play(language, "adam_backdoor", trace=attacked.append, steps=1).attackers
    true, change = clean[0].gradients, (attacked[0].gradients - clean[0].gradients)[worker]
    assert float(change.norm() / true[worker].norm()) == pytest.approx(1e-4, rel=1e-3)
    assert not true[:, change != 0].any()


@pytest.mark.parametrize(
    "attack", [name for name in ATTACKS | ARENA_ATTACKS if name not in ("frame", "shield")]
)
def test_every_attack_changes_what_its_worker_sends(short_language, attack):
    clean, attacked = [], []
    play(short_language, "none", trace=clean.append)
    (worker,) = play(
        short_language, f"{attack}(start=1)" if attack == "nan" else attack, trace=attacked.append
    ).attackers
    assert not torch.equal(clean[1].gradients[worker], attacked[1].gradients[worker])


def test_a_wrong_tokenizer_is_one_permutation_of_inputs_and_targets(language, digits):
    attack, ids = make_attack("permuted_tokens", seed=0, in_arena=True), torch.arange(50)[None]
    first, later = (attack.poison(ids[:, :-1], ids[:, 1:], 256, step) for step in (0, 9))
    assert torch.equal(first[0], later[0])
    assert torch.equal(first[0][:, 1:], first[1][:, :-1])
    assert len(first[0].unique()) == 49 > 5 > (first[0] == ids[:, :-1]).sum()
    with pytest.raises(ConfigError, match="--task language"):
        play(digits, "permuted_tokens")


def test_unequal_shards_divide_the_documents(language):
    def documents(**changes):
        batches = next(Cluster(language, None, RunSettings(workers=8, batch=500, **changes)).batches)
        return max(len(language.groups[batch].unique()) for batch in batches)

    assert documents(dirichlet=0.1) < 0.7 * documents()


def test_a_diverged_model_has_a_loss_that_can_be_stored(short_language, tmp_path):
    record = play(short_language, "nan")
    ResultStore(tmp_path / "runs.jsonl").add("key", record)
    assert (record.loss, record.accuracy) == (WORST_LOSS, 0)
    assert ResultStore(tmp_path / "runs.jsonl").records == {"key": record}


def test_the_command_scores_by_loss(tmp_path, capsys):
    arguments = "arena --task language --workers 3 --steps 5 --attack scaling --defence median --out"
    with pytest.raises(SystemExit) as stopped:
        main([*arguments.split(), str(tmp_path)])
    shown, summary = capsys.readouterr().out, json.loads((tmp_path / "summary.json").read_text())
    assert stopped.value.code == 0
    assert summary["settings"]["batch"] == 10
    assert "mean is beaten by: scaling" in shown
    for text in shown, (tmp_path / "heat-map.svg").read_text():
        assert "Final held-out loss" in text
        assert f"{summary['cells'][0]['loss']:.3f}" in text


def test_a_python_without_its_source_or_a_data_folder_is_refused(monkeypatch, tmp_path):
    with pytest.raises(ConfigError, match="comes with Python"):
        builtin_task("language", tmp_path)
    monkeypatch.setattr(datasets.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(ArtefactError, match="full installation"):
        builtin_task("language")
