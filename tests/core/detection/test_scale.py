"""Beyond the panel's size, the detector still finds a majority, and its state grows in line with n."""

import io

import pytest
import torch

from gradward import ConfigError, Guard
from tests.streams import play, stream

LEAN = torch.randn(600, generator=torch.Generator().manual_seed(99))


@pytest.mark.parametrize("f", [1, 20, 49])
@pytest.mark.parametrize("attack", ["lean", "flip"])
def test_up_to_just_under_half_are_left_out_and_no_honest_worker_is(f, attack):
    def tamper(step, rows):
        rows[:f] = rows[:f] + LEAN if attack == "lean" else -rows[:f]

    played = play(guard := Guard(100, iid=True, seed=0), stream(100, 130, signal=1), tamper)
    assert {worker for _, step in played[40:] for worker in step.excluded} == set(range(f))
    assert all(len(step.excluded) == f for _, step in played[40:])
    assert set(guard.named) == set(range(f))


def test_two_of_many_that_read_the_same_data_are_reported():
    played = play(Guard(200, seed=0), stream(200, 25), lambda step, rows: rows[150].copy_(rows[7]))
    assert [(event.kind, event.workers) for _, step in played for event in step.events] == [
        ("copying", (7, 150))
    ]


def test_the_state_grows_in_line_with_the_workers():
    def size(n):
        play(guard := Guard(n, seed=0), stream(n, 2, d=64))
        torch.save(guard.state_dict(), file := io.BytesIO())
        return file.tell()

    assert size(2048) / size(128) == pytest.approx(16, rel=0.05)


def test_16384_workers_and_no_more():
    rows = next(stream(16384, 1, d=64))
    rows[9999] *= 1000
    assert Guard(16384).step(rows).excluded == (9999,)
    with pytest.raises(ConfigError, match="1 to 16384 workers"):
        Guard(16385)
    with pytest.raises(ConfigError, match=r"median handles 1 to 1024 workers.*Use rule auto"):
        Guard(1025, "median")
