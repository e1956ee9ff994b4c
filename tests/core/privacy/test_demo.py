"""`gradward demo --epsilon`."""

import json
import os
from functools import partial

import pytest

from gradward._cli import main
from tests.commands import Forked, fork_instead_of_starting, output_of


def test_all_three_runs_spend_the_budget_and_only_the_attacker_is_named(tmp_path):
    options = ["demo", "--epsilon", 8, "--workers", 3, "--steps", 30, "--json"]
    prepare = partial(fork_instead_of_starting, "gradward._sim.demo.launcher")
    demo = Forked("gradward", options, os.environ | {"TMPDIR": str(tmp_path)}, prepare=prepare)
    try:
        result = json.loads(output_of(demo))
    finally:
        demo.kill()
    assert result["privacy"]["epsilon"].keys() == result["accuracy"].keys()
    assert all(7.95 < spent <= 8 for spent in result["privacy"]["epsilon"].values())
    assert result["named"] == [2]
    assert result["accuracy"]["undefended"] < 0.3 < 0.45 < result["accuracy"]["defended"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("0", "epsilon must be a number from"),
        ("nan", "epsilon must be a number from"),
        ("8 --topology fsdp", "needs --topology ddp or server"),
        ("8 --replay 0.1", "cannot go with --replay"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(options, says, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--epsilon", *options.split()])
    assert says in capsys.readouterr().err
