"""examples/resume.py under the real launcher: a restart, fewer ranks, and two hosts."""

import re
from pathlib import Path

from tests.commands import warm_torchrun
from tests.distributed.liveness.hosts import torchrun_on_two_hosts

SCRIPT = Path(__file__).parents[3] / "examples" / "resume.py"
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def torchrun(ranks, *arguments):
    return warm_torchrun(f"--nproc-per-node={ranks}", "--max-restarts=1", SCRIPT, *arguments, **OWN_STORE)


def two_hosts(first, second, *arguments):
    return torchrun_on_two_hosts((first, second), "--nproc-per-node=2", SCRIPT, *arguments, **OWN_STORE)


def starts(output):
    return re.findall(r"^starting at (.*)$", output, re.MULTILINE)


def accuracy(output):
    return float(re.findall(r"^accuracy: ([\d.]+)%$", output, re.MULTILINE)[0])


def test_a_verdict_outlives_a_killed_rank_and_a_smaller_job(tmp_path):
    checkpoint = tmp_path / "job.pt"
    output = torchrun(4, checkpoint, "--bad-rank=1", "--kill-rank=0")
    assert starts(output) == ["step 0 on 4 ranks, named: []", "step 40 on 4 ranks, named: [1]"]
    assert accuracy(output) > 90
    (verdict,) = re.findall(r"^Worker 1 was named at step .*$", output, re.MULTILINE)
    assert [path.name for path in tmp_path.iterdir()] == ["job.pt"]
    assert checkpoint.stat().st_mode & 0o077 == 0

    output = torchrun(3, checkpoint, "--steps=160")
    assert starts(output) == ["step 120 on 3 ranks, named: [1]"]
    assert verdict in output
    assert "Named: 1.\n" in output
    assert accuracy(output) > 90


def test_blame_stays_with_the_host_when_two_hosts_swap_their_ranks(tmp_path):
    checkpoint = tmp_path / "job.pt"
    output = two_hosts("alder", "birch", checkpoint, "--bad-rank=3", "--steps=80")
    assert re.findall(r"^Worker (\d) was named .* Host '(\w+)'", output, re.MULTILINE) == [("3", "birch")]
    assert accuracy(output) > 90

    output = two_hosts("birch", "alder", checkpoint, "--bad-rank=1")
    assert starts(output) == ["step 80 on 4 ranks, named: [1]"]
    assert re.findall(r"^Worker (\d) was named .* Host '(\w+)'", output, re.MULTILINE) == [("1", "birch")]
    assert accuracy(output) > 90
