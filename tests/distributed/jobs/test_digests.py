"""The keyed sums with which replicas are compared."""

import pytest
import torch

from gradward._distributed.replicas import digests
from gradward._distributed.replicas.digests import KeyedSums
from tests.devices import CPU, each_device


def changes(values):
    flat = values.flatten()
    for place in 0, len(flat) // 2, -1:
        for byte, bit in (0, 1), (-1, 128):
            (changed := flat.clone()).view(torch.uint8).view(len(flat), -1)[place, byte] ^= bit
            yield changed
    yield from (-flat, flat.flip(0), flat.roll(4096), flat.roll(1))


@each_device
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [5, 3 * 8192, 150_001])
def test_every_change_gives_another_sum(dtype, count, device):
    values = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    sums = KeyedSums("key", torch.device(device))(dict(enumerate([values, *changes(values)])))
    assert len(set(sums.values())) == len(sums) - (count == 5)  # There both rotations are the same.


def test_only_the_values_and_the_key_count(monkeypatch):
    values, sums = torch.arange(40_002.0).bfloat16(), KeyedSums("key", CPU)
    odd = {"shifted": torch.cat([values[:1], values])[1:], "strided": values.repeat_interleave(2)[::2]}
    (wanted,) = set(sums({"plain": values, **odd}).values())
    monkeypatch.setattr(digests, "_CPU_ROWS", 1)
    assert sums({"": values})[""] == wanted != KeyedSums("other", CPU)({"": values})[""]
    assert sums.of_all([values, -values]) != sums.of_all([-values, values])
    assert len(sums({"empty": values[:0], "flag": torch.tensor(True), "complex": torch.ones(2) * 1j})) == 3
