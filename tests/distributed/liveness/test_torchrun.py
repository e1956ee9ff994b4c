"""examples/resume.py under the real launcher: a restart, fewer ranks, two hosts, and a spare."""

import contextlib
import re
from functools import partial
from pathlib import Path

from tests.commands import launched, output_of, warm_torchrun
from tests.distributed.liveness.hosts import move_to, torchrun_on_two_hosts, wired
from tests.distributed.liveness.rank import wait_for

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


def test_a_spare_node_takes_over_from_a_faulty_one_at_the_next_checkpoint(tmp_path):
    # torchrun numbers the nodes by their addresses, so the spare gets the faulty node's rank.
    hosts, drain = ("alder", "birch", "spare", "cedar"), tmp_path / "drain"
    job = SCRIPT.with_name("leave_if_drained.py"), drain, SCRIPT, tmp_path / "job.pt", f"--drain-dir={drain}"
    elastic = "--nnodes=3", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400"

    with wired(hosts) as keeper, contextlib.ExitStack() as stack:

        def start(host):
            own = f"--local-addr=192.0.2.{hosts.index(host) + 1}", f"--rdzv-conf=is_host={host == 'alder'}"
            arguments = *elastic, "--rdzv-id=job", *own, *job, "--bad-host=birch", "--steps=80"
            move = partial(move_to, keeper, host)
            return stack.enter_context(
                launched(*arguments, prepare=move, GLOO_SOCKET_IFNAME="wire", **OWN_STORE)
            )

        alder, birch, cedar = map(start, ("alder", "birch", "cedar"))
        assert wait_for(drain.exists, 120)  # The job has begun, so a further node has to wait.
        output, *_ = map(output_of, (alder, cedar, start("spare")))
        assert "got signal: 15" in birch.communicate(timeout=60)[1]

    assert [path.name for path in drain.iterdir()] == ["birch"]
    assert starts(output) == ["step 0 on 3 ranks, named: []", "step 40 on 3 ranks, named: []"]
    assert "Named: nobody. Named in an earlier run, and not in this one: 'birch' (cpu).\n" in output
    assert "Protected: 40 of 40 optimizer steps." in output
    assert accuracy(output) > 90
