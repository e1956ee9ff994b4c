"""Spin checks the protocol's model, and must reject each broken variant."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.tools import need

MODEL = Path(__file__).parents[3] / "models" / "verified.pml"


def check(folder, *variant):
    need("spin", "gcc")
    for command in (
        ["spin", *variant, "-a", MODEL],
        ["gcc", "-DSAFETY", "-w", "-o", "pan", "pan.c"],
        ["./pan"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, check=True)
    assert "too small" not in done.stdout
    return done.stdout


def test_no_liar_breaks_the_protocol(tmp_path):
    said = check(tmp_path)
    assert "errors: 0" in said
    assert "Search not completed" not in said
    assert int(re.search(r"(\d+) states, stored", said)[1]) > 10_000


@pytest.mark.parametrize(
    ("variant", "broken"),
    [
        ("NO_RELAY", "got"),
        ("NO_TAGS", "share"),
        ("EARLY_COIN", "share"),
        ("TRUSTING", "alone"),
        ("UNCHAINED", "alone"),
    ],
)
def test_a_broken_variant_is_rejected(tmp_path, variant, broken):
    violation = re.search("assertion violated(.*)", check(tmp_path, f"-D{variant}"))
    assert broken in violation[1]
