"""The demo as a user runs it: what it finds, and what it leaves behind when things go wrong."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest

from gradward._sim.demo import supervisor
from tests.commands import Forked, fork_instead_of_starting

ENDLESS = ("--workers", 3, "--steps", 100_000)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Demo:
    """The command and its launcher fork with their imports done, unless `afresh` is "launcher" or "both"."""

    def __init__(self, temporary, options, afresh):
        self.temporary, self.family = temporary, []
        arguments, env = ["demo", *map(str, options)], os.environ | {"TMPDIR": str(temporary)}
        if afresh == "both":
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gradward", *arguments],
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        else:
            prepare = None if afresh else partial(fork_instead_of_starting, "gradward._sim.demo.launcher")
            self.process = Forked("gradward", arguments, env, prepare=prepare)

    def alive(self):
        assert self.process.poll() is None, self.process.communicate()[1]
        return True

    def launched(self):
        self.family = until(
            lambda: self.alive() and psutil.Process(self.process.pid).children(recursive=True)
        )
        return self

    def training(self):
        until(lambda: self.alive() and any(self.temporary.glob("*/messages.jsonl")))
        return self.launched()

    def workers(self):
        return [member for member in self.family if member.net_connections("tcp")]

    def finish(self, code):
        output, errors = self.process.communicate(timeout=200)
        assert self.process.returncode == code, errors
        assert "Traceback" not in errors
        if code == -signal.SIGKILL:  # the others can only follow, once it has gone
            until(lambda: not any(map(running, self.family)), seconds=30)
        assert not any(map(running, self.family))
        assert list(self.temporary.iterdir()) == []
        return output, errors

    def result(self):
        return json.loads(self.finish(0)[0])

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=30)
        for member in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture
def demo(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*options, afresh=None):
            started = Demo(tmp_path_factory.mktemp("demo"), options, afresh)
            stack.callback(started.kill)
            return started

        yield start


def test_by_default_the_attack_wrecks_plain_ddp_and_not_the_defended_run(demo):
    run = demo("--json", afresh="both").training()
    assert len(run.workers()) == 7
    sockets = [socket for member in run.family for socket in member.net_connections("inet")]
    assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)

    result = run.result()
    accuracy = result["accuracy"]
    assert accuracy["clean"] > 0.95
    assert accuracy["undefended"] <= accuracy["clean"] - 0.20
    assert accuracy["defended"] >= accuracy["clean"] - 0.02
    assert result["attackers"] == [5, 6]
    assert result["named"] == [5, 6]
    assert not any("was named" in note for note in result["notes"])


def test_two_demos_at_once_keep_out_of_each_others_way(demo):
    nan = demo("--workers", 4, "--attack", "nan", "--steps", 60, "--json")
    ipm = demo("--workers", 5, "--attack", "ipm", "--rule", "multi_krum", "--steps", 60, "--json")
    named, unharmed = nan.result(), ipm.result()
    assert named["named"] == named["attackers"] == [3]
    assert named["diverged_at"] == {"clean": None, "undefended": 1, "defended": None}
    assert min(named["accuracy"]["defended"], unharmed["accuracy"]["defended"]) > 0.8


def test_the_attack_is_the_same_with_the_guard_and_without(demo):
    options = ("--workers", 3, "--attack", "sign_flip", "--rule", "mean", "--steps", 20, "--json")
    accuracy = demo(*options).result()["accuracy"]
    assert accuracy["defended"] == pytest.approx(accuracy["undefended"], abs=0.005)
    assert accuracy["defended"] < accuracy["clean"] - 0.05


@pytest.mark.parametrize("workers", [1, 2])
def test_too_few_workers_still_run_and_are_told_why_they_are_not_safe(workers, demo):
    output, errors = demo("--workers", workers, "--steps", 8).finish(0)
    assert "majority" in output
    assert "Attacking: nobody" in output
    assert "step 8/8" in errors


def test_ctrl_c_pressed_again_and_again_leaves_nothing(demo):
    run = demo(*ENDLESS, afresh="both").training()
    for _ in range(3):
        os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish(130)[0] == ""


@pytest.mark.parametrize(
    ("moment", "number", "code"),
    [
        (Demo.launched, signal.SIGINT, 130),
        (Demo.launched, signal.SIGKILL, -signal.SIGKILL),
        (Demo.training, signal.SIGTERM, 143),
        (Demo.training, signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_to_the_command_alone_leaves_nothing(moment, number, code, demo):
    run = moment(demo(*ENDLESS, afresh="launcher"))
    run.process.send_signal(number)
    run.finish(code)


def test_a_killed_worker_is_the_one_reported(demo):
    run = demo(*ENDLESS).training()
    max(run.workers(), key=lambda worker: (worker.create_time(), worker.pid)).kill()
    assert "Rank 2 was killed by SIGKILL" in run.finish(3)[1]


def test_a_killed_launcher_takes_its_workers_with_it(demo):
    run = demo(*ENDLESS).training()
    run.family[0].kill()
    assert "The launcher was killed" in run.finish(3)[1]


def test_a_workers_error_is_passed_on(demo):
    run = demo("--workers", 3, "--attack", "nan", "--rule", "trimmed_mean", "--f", 0, "--steps", 3)
    errors = run.finish(3)[1]
    assert "stopped: " in errors
    assert "finite" in errors


def test_silence_ends_the_run(plan):
    before = psutil.Process().children()
    with pytest.raises(supervisor.RunError, match="no progress"):
        supervisor.run_demo(replace(plan, steps=100_000), watch=print, should_stop=lambda: False, silence=0.0)
    assert psutil.Process().children() == before


def test_the_fsdp_topology(demo):
    result = demo("--topology", "fsdp", "--workers", 3, "--steps", 40, "--json").result()
    accuracy = result["accuracy"]
    assert accuracy["undefended"] + 0.2 < accuracy["clean"] < accuracy["defended"] + 0.03
    assert result["named"] == result["attackers"] == [2]


def test_the_server_topology_with_masks(demo):
    options = ("--topology", "server", "--secure-groups", 2, "--attack", "nan", "--steps", 12, "--json")
    result = demo(*options).result()
    assert result["named"] == result["attackers"] == [6]
    assert result["diverged_at"] == {"clean": None, "undefended": 1, "defended": None}
    assert result["accuracy"]["defended"] > result["accuracy"]["clean"] - 0.1 > 0.5
