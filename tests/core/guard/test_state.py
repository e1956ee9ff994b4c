import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gradward import ArtefactError, Guard
from tests.streams import play, scaling, stream

GOLDEN = Path(__file__).parent / "golden" / "guard-v1.pt"


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def tamper(step, rows):
    rows[1] *= -100
    rows[2] += 0.4 * (step > 5)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"iid": False}, {"rule": "centered_clipping"}, {"rule": "bucketing+median", "momentum": 0.9}],
)
@pytest.mark.parametrize("pause", [0, 8, 30])
def test_a_resumed_guard_goes_on_exactly(keywords, pause):
    steps = list(stream(9, 90))
    for step, rows in enumerate(steps):
        tamper(step, rows)
    whole, resumed = Guard(9, **keywords), Guard(9, **keywords)
    play(whole, steps[:pause])
    state = whole.state_dict()
    expected = play(whole, steps[pause:])
    resumed.load_state_dict(torch.load(io.BytesIO(saved(state)), weights_only=True))
    for (_, step), (_, again) in zip(expected, play(resumed, steps[pause:]), strict=True):
        assert torch.equal(step.update, again.update)
    assert 1 in whole.named
    assert resumed.named == whole.named


def test_the_state_grows_with_neither_the_model_nor_the_steps():
    sizes = []
    for d, steps in (600, 3), (100_000, 3), (600, 400):
        play(guard := Guard(6), stream(6, steps, d=d))
        sizes.append(len(saved(guard.state_dict())))
    assert max(sizes) - min(sizes) <= 128


def test_keys_are_secret_unless_seeded():
    assert Guard(3).state_dict()["key"] != Guard(3).state_dict()["key"]
    assert Guard(3, seed=1).state_dict()["key"] == Guard(3, seed=1).state_dict()["key"]


def test_version_1_still_opens():
    guard = Guard(["a", "b", "c", "d", "e"], "centered_clipping", momentum=0.5)
    guard.load_state_dict(state := torch.load(GOLDEN, weights_only=True))
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {"b": "distance"}
    again = guard.state_dict()
    torch.testing.assert_close(again["away"][-1], state["overflows"], rtol=0, atol=0)
    for part in "steps", "previous":
        torch.testing.assert_close(again[part], state[part], rtol=0, atol=0)
    assert again["vitals"] == state["vitals"]
    noted = tuple((*note, None) for note in state["way_back"]["checkpoints"])  # Version 2 adds a digest.
    assert again["way_back"] == {**state["way_back"], "checkpoints": noted}
    assert torch.equal(again["momentum"]["averages"], state["momentum"]["averages"])
    assert guard.step(next(stream(5, 1, d=40))).excluded == ("b",)


def test_version_2_still_opens():
    guard = Guard(["a", "b", "c", "d", "e"])
    guard.load_state_dict(state := torch.load(GOLDEN.with_name("guard-v2.pt"), weights_only=True))
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {"b": "distance"}
    assert guard.summary()["left_out"] == [{"worker": "b", "steps": 30}, {"worker": "d", "steps": 1}]
    torch.testing.assert_close(guard.state_dict()["away"][:2], state["away"], rtol=0, atol=0)


def test_version_3_still_opens():
    guard = Guard(["a", "b", "c", "d", "e"], iid=True, parameters={"weight": 32, "bias": 8})
    guard.load_state_dict(state := torch.load(GOLDEN.with_name("guard-v3.pt"), weights_only=True))
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {"b": "distance"}
    assert list(guard.engine.detector.trials.open) == [3]
    torch.testing.assert_close(guard.state_dict()["away"], state["away"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_version_1_opens_from_a_distributed_checkpoint(tmp_path):
    state = torch.load(GOLDEN, weights_only=True) | {"previous": None, "momentum": None, "origin": None}
    dcp.save({"guard": state}, checkpoint_id=tmp_path)
    guard = Guard(["a", "b", "c", "d", "e"])
    dcp.load({"guard": guard}, checkpoint_id=tmp_path)
    assert list(guard.named) == ["b"]


def test_a_nan_that_version_1_took_for_proof_does_not_count_against_f():
    state = torch.load(GOLDEN, weights_only=True)
    state.update(verdicts=({**state["verdicts"][0], "kind": "not_finite"},), proven=[1])
    guard = Guard(["a", "b", "c", "d", "e"], "trimmed_mean", f=1)
    guard.load_state_dict(state)
    rows = next(stream(5, 1, d=40))
    rows[4] = 1e9
    assert guard.step(rows).update.abs().max() < 10
    assert guard.named["b"].kind == "not_finite"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.clear(), "not a guard's state"),
        (lambda state: state.update(version=4), "Upgrade gradward"),
        (lambda state: state.update(workers=[0, 1, 2]), "is for 3 workers"),
        (lambda state: state.update(width=7), "another model"),
        (lambda state: state.update(steps=-1), "damaged"),
        (lambda state: state.update(proven=[4]), "damaged"),
        (lambda state: state.pop("away"), "damaged"),
        (lambda state: state["vitals"].update(loss={}), "not the saved state"),
        (lambda state: state["way_back"].update(checkpoints=("a",)), "damaged"),
        (lambda state: state["away"][2]["sizes"].update(steps=torch.zeros(2)), "damaged"),
        (lambda state: state["away"][2]["directions"]["slow"].fill_(torch.nan), "damaged"),
        (lambda state: state["away"][2]["trials"].update({9: {}}), "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, message):
    play(guard := Guard(5), stream(5, 25), scaling(3))
    before, state = saved(guard.state_dict()), Guard(5).state_dict()
    spoil(state)
    with pytest.raises(ArtefactError, match=message):
        guard.load_state_dict(state)
    assert saved(guard.state_dict()) == before
