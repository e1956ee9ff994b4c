"""The example of adversarial training runs under torchrun."""

import importlib
import re
from functools import partial
from pathlib import Path

from tests.commands import warm_torchrun

SCRIPT = Path(__file__).parents[3] / "examples" / "train_adversarial.py"


def test_pgd_training_learns_beside_a_bad_rank():
    prepare = partial(importlib.import_module, "art.attacks.evasion")  # Once, before the ranks fork.
    output = warm_torchrun("--nproc-per-node=3", SCRIPT, "--bad-rank=2", "--epochs=3", prepare=prepare)
    found = {name: float(value) for name, value in re.findall(r"^(.+): ([\d.]+)%$", output, re.MULTILINE)}
    assert found["accuracy"] > 80
    assert found["accuracy"] > found["under PGD"] > 45
    assert "named: [2]" in output
