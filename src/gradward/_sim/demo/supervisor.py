"""Runs the launcher, follows its messages, and sees that nothing outlives the demo."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gradward._base.errors import GradwardError
from gradward._sim.demo.messages import Message, MessageFile
from gradward._sim.demo.plan import DemoPlan, DemoResult, PhaseResult
from gradward._sim.demo.preflight import plan_tolerance

_POLL_SECONDS = 0.05
_STOP_SECONDS = 5.0
_SILENCE_SECONDS = 180.0
_LOG_TAIL = 2000


class RunError(GradwardError, RuntimeError):
    """A process of the demo died or stalled."""


class DemoStopped(Exception):
    """The caller asked for the demo to stop, and it has."""


def run_demo(
    plan: DemoPlan,
    *,
    watch: Callable[[Message], None],
    should_stop: Callable[[], bool],
    silence: float = _SILENCE_SECONDS,
) -> DemoResult:
    """Run a checked `plan`, passing each message to `watch`. Gives up after `silence` seconds with none."""
    kept: list[Message] = []
    with (
        tempfile.TemporaryDirectory(prefix="gradward-demo-", ignore_cleanup_errors=True) as folder,
        _launcher(plan, Path(folder)) as process,
    ):
        for message in _follow(process, Path(folder), should_stop, silence):
            watch(message)
            if message["kind"] != "step":
                kept.append(message)
    _raise_failure(kept)
    return _result(plan, kept)


@contextlib.contextmanager
def _launcher(plan: DemoPlan, scratch: Path) -> Iterator["subprocess.Popen[bytes]"]:
    # -P keeps files in the user's working directory from shadowing modules.
    command = [
        sys.executable,
        "-P",
        "-m",
        "gradward._sim.demo.launcher",
        json.dumps(vars(plan)),
        str(scratch),
    ]
    settings = {"GLOO_SOCKET_IFNAME": _loopback(), "OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}
    # These would have the agent open a health port or a watchdog pipe, if the demo is run inside a job.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TORCHELASTIC_")}
    with (scratch / "log").open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=inherited | settings,
            start_new_session=True,  # so that Ctrl-C reaches the command alone, and one kill reaches the rest
        )
    try:
        yield process
    finally:
        _stop(process)


def _loopback() -> str:
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return name
    raise RunError("This machine has no loopback interface (lo or lo0), and the demo will use no other.")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if process.stdin:
        process.stdin.close()  # which tells the launcher and the workers to exit
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    # Normally the group is empty by now. If not, the launcher is stuck, or died before its workers.
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
        while time.monotonic() < deadline:
            os.killpg(process.pid, signal.SIGKILL)
            process.poll()
            time.sleep(_POLL_SECONDS)


def _follow(
    process: "subprocess.Popen[bytes]", scratch: Path, should_stop: Callable[[], bool], silence: float
) -> Iterator[Message]:
    messages, quiet = MessageFile(scratch), 0.0
    while not should_stop():
        for message in messages.receive():
            quiet = 0.0
            yield message
            if message["kind"] in ("end", "crash"):
                return
        if (code := process.poll()) is not None:
            raise RunError(f"The launcher {_describe_exit(code)}.{_log_tail(scratch)}")
        if quiet > silence:
            raise RunError(
                f"The workers made no progress for {silence:g} s, and were stopped. If the machine is "
                f"short of memory or cores, try fewer --workers.{_log_tail(scratch)}"
            )
        time.sleep(_POLL_SECONDS)
        quiet += _POLL_SECONDS  # counted rather than read off a clock: time under Ctrl-Z is not a stall
    raise DemoStopped


def _raise_failure(messages: list[Message]) -> None:
    last = messages[-1]
    if last["kind"] == "crash":
        raise RunError(f"The launcher failed: {last['error']}")
    errors = [message for message in messages if message["kind"] == "error"]
    for rank, code in last["exit_codes"]:
        if code < 0 or not errors:
            raise RunError(f"Rank {rank} {_describe_exit(code)}, so the demo could not go on.")
    if errors:
        raise RunError(f"Rank {errors[0]['rank']} stopped: {errors[0]['error']}")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL (if memory ran out, try fewer --workers)"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _log_tail(scratch: Path) -> str:
    with contextlib.suppress(OSError):
        if text := (scratch / "log").read_text(errors="replace")[-_LOG_TAIL:].strip():
            return f" The last output was:\n{text}"
    return ""


def _result(plan: DemoPlan, messages: list[Message]) -> DemoResult:
    trained = {message["phase"]: message for message in messages if message["kind"] == "trained"}
    verdicts = dict(trained["defended"]["verdicts"])
    for message in sorted((each for each in messages if each["kind"] == "named"), key=lambda m: m["by"]):
        verdicts.setdefault(message["worker"], message["verdict"])
    # A verdict says all that the warnings about its worker did.
    notes = dict.fromkeys(m["text"] for m in messages if m["kind"] == "note" and m["about"] not in verdicts)
    spent = [each for each in messages if each["kind"] == "spent" and each["epsilon"] is not None]
    return DemoResult(
        plan,
        {phase: PhaseResult(m["accuracy"], m["diverged_at"], m["seconds"]) for phase, m in trained.items()},
        verdicts,
        tuple(note for note in notes if not note.startswith(tuple(verdicts.values()))),
        plan_tolerance(plan),
        {phase: max(m["epsilon"] for m in spent if m["phase"] == phase) for phase in trained if spent},
    )
