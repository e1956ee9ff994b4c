"""What can work on Windows does so without the modules and names that Windows lacks. The rest says why not.

This is a simulation: the files still behave as on Linux, and the dependencies keep what they have imported.
"""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = "fcntl grp pty pwd readline resource syslog termios tty"
NAMES = {
    "os": """O_CLOEXEC O_DIRECTORY O_DSYNC O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH O_SYNC O_TMPFILE chown fchmod
        fchown fdatasync fork forkpty fstatvfs get_blocking getegid geteuid getgid getloadavg getpgid
        getuid killpg lockf mkfifo nice pathconf posix_fadvise posix_fallocate pread preadv pwrite pwritev
        readv register_at_fork sched_getaffinity sendfile set_blocking setsid statvfs sync sysconf uname
        writev""",
    "signal": """SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 alarm pause
        pthread_kill pthread_sigmask setitimer""",
    "socket": "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL SO_REUSEPORT",
    "select": "epoll poll",
    "multiprocessing.reduction": "DupFd",
}
# These have code of their own for Windows, which they choose by `sys.platform`.
DEPENDENCIES = """asyncio concurrent.futures.process filelock grpc multiprocessing.popen_spawn_posix
    sklearn.datasets sklearn.ensemble torch torch._dynamo torch.distributed.fsdp"""
REFUSED = {
    "gradward._sim.demo.agent",
    "gradward._server.runtime.server",
}  # Their commands stop before the import.
EXTRAS = {"accelerate", "flwr", "lightning", "opacus", "transformers", "triton"}


def become_windows():
    import importlib
    import types

    for name in DEPENDENCIES.split():
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.startswith("filelock") and hasattr(module, "os"):
            module.os = types.SimpleNamespace(**vars(os))
    for module, names in NAMES.items():
        for name in names.split():
            vars(importlib.import_module(module)).pop(name, None)
    sys.modules.update(dict.fromkeys(MODULES.split()))
    del (
        multiprocessing.context._concrete_contexts["fork"],
        multiprocessing.context._concrete_contexts["forkserver"],
    )

    def open_no_folder(path, *rest, real=os.open, **keywords):
        if (
            os.path.isdir(path)
            and not keywords
            and sys._getframe(1).f_globals["__name__"].startswith("gradward")
        ):
            raise PermissionError(13, "Permission denied", path)
        return real(path, *rest, **keywords)

    def no_handler(*_):
        raise NotImplementedError

    os.open = open_no_folder
    sys.modules["asyncio"].SelectorEventLoop.add_signal_handler = no_handler
    sys.modules["tempfile"]._O_TMPFILE_WORKS = False


def command(line):
    import contextlib
    import io

    from gradward._cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        try:
            main(line.split())
        except SystemExit as end:
            return [end.code, out.getvalue()]


def every_module():
    import importlib

    import gradward

    package, failed = Path(gradward.__file__).parent, {}
    sys.modules.update(dict.fromkeys(EXTRAS))
    for path in sorted(package.rglob("[!_]*.py")) + sorted(package.glob("_[!_]*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        try:
            if name not in REFUSED:
                importlib.import_module(name)
        except Exception as error:
            if not any(extra in str(error).lower() for extra in (*EXTRAS, "flower")):
                failed[name] = repr(error)
    assert callable(gradward.connect)
    return [int(bool(failed)), str(failed)]


def a_guard_with_a_log():
    import torch

    import gradward

    for _ in range(2):  # The second goes on with the first one's log.
        guard = gradward.Guard(5, seed=0, run_dir="run", audit_key="key")
        for step in range(20):
            rows = torch.randn(5, 50, generator=torch.Generator().manual_seed(step))
            rows[4] *= 1000
            guard.step(rows)
        guard.close()
    return [0, f"named {list(guard.named)}"]


def a_checked_dataset():
    import torch

    import gradward.data

    rows = [(torch.zeros(2), 0), (torch.full((2,), torch.nan), 1), (torch.ones(2), 1)]
    checked = gradward.data.CheckedDataset(rows, on_bad="quarantine", log="quarantine.jsonl")
    return [0, f"finite: {all(bool(checked[at][0].isfinite().all()) for at in range(3))}"]


def the_server():
    from unittest import mock

    with mock.patch("sys.platform", "win32"):
        return command("serve job.toml")


STEPS = {
    every_module: (0, "{}"),
    "keygen key": (0, "key.pub"),
    a_guard_with_a_log: (0, "named [4]"),
    a_checked_dataset: (0, "finite: True"),
    "audit verify run --key key.pub": (0, "audit.jsonl: intact"),
    "report run": (0, "report.html"),
    "data sign job --key key --out manifest.json": (0, "Signed 2,101 files"),
    "data verify job --key key.pub --manifest manifest.json": (0, "2,101 files"),
    "data scan table.csv --out scan": (0, "scan"),
    "check job --offline --manifest manifest.json --key key.pub --workers 4": (1, "[pickle]"),
    "wireguard hosts": (0, "2 hosts"),
    "check wireguard --offline": (0, "The permissions of alder/gradward.key: not checked"),
    "ca init --ca ca": (0, "ca"),
    "ca issue w1 --ca ca --role worker --out w1": (0, "w1"),
    the_server: (2, "Linux or macOS"),
    "demo": (2, "Linux or macOS"),
}


def name_of(step):
    return getattr(step, "__name__", step)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    (folder / "job").mkdir()
    (folder / "job/train.py").write_text("import pickle\npickle.load(file)\n")
    for number in range(2100):  # So many that other systems would hash them in forks.
        (folder / f"job/{number}.txt").write_bytes(b"a\r\n\x1a")
    (folder / "hosts").write_text("alder 192.0.2.1\nbirch 192.0.2.2\n")
    rows = "".join(f"{n % 2 * 5 + n / 100},{n * 37 % 60 / 60},{n % 2}\n" for n in range(60))
    (folder / "table.csv").write_text(f"a,b,label\n{rows}")
    done = subprocess.run([sys.executable, "-P", __file__], cwd=folder, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("step", STEPS, ids=name_of)
def test_it_works_or_says_why_not(results, step):
    code, said = results[name_of(step)]
    assert (code, STEPS[step][1] in said) == (STEPS[step][0], True), said


if __name__ == "__main__":
    import traceback

    become_windows()
    outcomes = {}
    for each in STEPS:
        try:
            outcomes[name_of(each)] = each() if callable(each) else command(each)
        except Exception:
            outcomes[name_of(each)] = [None, traceback.format_exc()]
    Path("results.json").write_text(json.dumps(outcomes))
