"""The example runs under torchrun as its docstring says."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.commands import warm_torchrun
from tests.processes import LOOPBACK

SCRIPT = Path(__file__).parents[1] / "examples" / "train_digits.py"


def torchrun(*options: str) -> str:
    """Every process starts afresh, as a user's do. Other tests fork theirs, which is much quicker."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with subprocess.Popen(
        [*launcher, "--nproc-per-node=4", str(SCRIPT), *options],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=200)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, errors
    return output


def accuracy(output: str) -> float:
    (figure,) = re.findall(r"^accuracy: ([\d.]+)%$", output, re.MULTILINE)
    return float(figure)


def test_one_bad_rank_wrecks_the_script_without_the_line():
    assert accuracy(warm_torchrun("--nproc-per-node=4", SCRIPT, "--bad-rank", "3", "--unprotected")) < 30


def test_the_script_learns_with_the_line():
    output = torchrun("--bad-rank", "3")
    assert accuracy(output) > 93
    assert "named: [3]" in output
