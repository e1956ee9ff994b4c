"""`python -m module`, in a real process that forks from one which has done the imports."""

import contextlib
import gc
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests import processes


class Forked:
    """Stands in for a `Popen` in a new session, with its output captured as text.

    The process ends without the interpreter's shutdown. `prepare` is called in it first.
    """

    def __init__(self, module, arguments, env, cwd=None, prepare=None):
        self._folder, self._output = tempfile.TemporaryDirectory(), None
        self._files = [Path(self._folder.name, name) for name in ("out", "err")]
        for file in self._files:
            file.touch()
        command = [module, *map(str, arguments)]
        self._process = processes.CONTEXT.Process(
            target=_start, args=(command, env, cwd or Path.cwd(), self._files, prepare)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.pid, timeout)
        if self._output is None:
            with self._folder:
                self._output = tuple(file.read_text() for file in self._files)
        return self._output

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def warm_torchrun(*arguments, cwd=None, **variables):
    """The output of a job on loopback that must succeed."""
    with launched("--standalone", "--local-addr=127.0.0.1", *arguments, cwd=cwd, **variables) as launcher:
        return output_of(launcher)


@contextlib.contextmanager
def launched(*arguments, cwd=None, prepare=None, **variables):
    """A running torchrun, whose ranks fork from it."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": processes.LOOPBACK, "OMP_NUM_THREADS": "1"} | variables
    env.pop("GRADWARD_MACHINE", None)
    arguments = ["--start-method=fork", "--run-path", *arguments]
    launcher = Forked("torch.distributed.run", arguments, env, cwd, prepare)
    try:
        yield launcher
    finally:
        launcher.send_signal(signal.SIGTERM)  # unlike a kill, this lets torchrun end its workers


def output_of(process):
    output, errors = process.communicate(timeout=180)
    assert process.returncode == 0, errors
    return output


def fork_instead_of_starting(module):
    """From now on this process's `Popen` of `python -m module` keeps the imports, and is otherwise real."""

    class Popen(subprocess.Popen):
        def __init__(self, command, *rest, **keywords):
            if module in command:
                own = command[command.index(module) :]
                keywords["preexec_fn"] = lambda: _instead_of_exec(own, keywords.get("env") or os.environ)
            super().__init__(command, *rest, **keywords)

    subprocess.Popen = Popen


def _instead_of_exec(command, env):
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # As the exec would. `Popen` waits for that.
    gc.freeze()  # No object of the parent may close one of those numbers again.
    gc.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        _run(command, dict(env))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _start(command, env, cwd, files, prepare):
    os.setsid()
    os.chdir(cwd)
    for descriptor, path in enumerate(files, 1):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    if prepare:
        prepare()
    _run(command, env)


def _run(command, env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # It remembers TMPDIR.
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)
