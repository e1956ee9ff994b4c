"""What all commands have in common: flags, streams and exit codes."""

import collections
import contextlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import gradward
from gradward import _cli
from gradward._base.signing import Signer
from gradward._sim.demo.plan import PHASES, DemoResult, PhaseResult
from tests.data.scanner.sets import write
from tests.evidence.audit import logs
from tests.server.attestation.confidential.makers import AMD
from tests.server.attestation.workers import use_packages

APP = typer.main.get_command(_cli.app)  # Built once, since that takes longer than most commands.

# A line that works for each command. `<` marks a path that it reads, and `>` one that it writes.
LINES = {
    "demo": "--workers 3 --out >new",
    "arena": "--workers 3 --steps 1 --attack none --defence mean --out >new",
    "check": "<code --offline --manifest <code.json --key <key.pub",
    "report": "<run --key <key.pub --heads <heads --out >new",
    "keygen": ">new",
    "wireguard": "<hosts --out >new",
    "audit verify": "<run --key <key.pub --heads <heads",
    "attest measure": "<code",
    "attest inspect": "<report --kind sev-snp --trust <ark.der",
    "data sign": "<code --key <key --parent <code.json --out >new",
    "data verify": "<code --manifest <code.json --key <key.pub",
    "data diff": "<code.json <code.json --key <key.pub",
    "data scan": "<table.csv --kinds corrupt --out >new",
    "ca init": "--ca >new",
    "ca issue": "w2 --role worker --ca <ca --out >new",
    "ca request": ">new",
    "ca sign": "<asked/request.pem w2 --role worker --ca <ca --out >new",
    "ca renew": "<w1/cert.pem --ca <ca --out >new",
    "ca revoke": "w1 --ca <ca",
    "ca list": "--ca <ca",
}
# These work only with a server, as in tests/server.
SERVED = {"serve": "<job.toml", "admin status": "--credentials <w1"} | {
    f"admin {order}": "w1 --credentials <w1" for order in ("evict", "pardon", "admit", "decoy")
}
# Not even root can read a link to itself, or write below a file.
WRONG_PATHS = {"<": ["absent/path", "loop"], ">": ["hosts/below"]}


def commands(command=APP, *words):
    yield " ".join(words), command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, *words, name)


LEAVES = {name: command for name, command in commands() if not hasattr(command, "commands")}


def line(name):
    return f"{name} {(LINES | SERVED)[name]}"


def run(text, out=None, errors=None):
    streams = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out or streams[0]),
        contextlib.redirect_stderr(errors or streams[1]),
        pytest.raises(SystemExit) as end,
    ):
        _cli.main([word.lstrip("<>") for word in text.split()])
    return end.value.code, *(stream.getvalue() for stream in streams)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    def trained(plan, **_):
        gradward.Guard(plan.workers, run_dir=plan.out).close()
        return DemoResult(plan, dict.fromkeys(PHASES, PhaseResult(0.5, None, 1.0)), {}, ())

    folder = tmp_path_factory.mktemp("files")
    table = "a,b,label\n" + "".join(f"{at},{at * at},{at % 2}\n" for at in range(9))
    write(folder, {"code/train.py": "", "hosts": "192.0.2.1\n192.0.2.2\n", "table.csv": table})
    chip = AMD.machine()
    write(folder, {"report": chip.report() + chip.table(), "ark.der": AMD.root.der})
    (folder / "loop").symlink_to("loop")
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        patch.setenv("GRADWARD_SERVER", f"127.0.0.1:{deaf.getsockname()[1]}")
        patch.setattr(_cli, "app", APP)
        patch.setattr("gradward._sim.run_demo", trained)
        use_packages(patch, folder / "code")  # This environment's take seconds to measure.
        for each in ("keygen key", "data sign code --key key --out code.json", "ca init", "ca request asked"):
            assert run(each)[0] == 0
        assert run("ca issue w1 --role worker")[0] == 0
        logs.write(folder / "run", signer=Signer.load("key"), heads_dir=folder / "heads")
        yield folder


@pytest.fixture
def fresh(files, tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(files, tmp_path / name, symlinks=True))


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def test_every_command_is_in_the_table():
    assert LEAVES.keys() == (LINES | SERVED).keys()


@pytest.mark.usefixtures("files")
def test_help_explains_each_argument_in_plain_text():
    code, out, errors = run("data verify -h")
    assert (code, errors) == (0, "")
    assert " ".join(out.split()).count("DIR A folder of data or code, or one file. [required]") == 1
    out = run("--help")[1]
    assert ("Exit codes" in out, "..." in out.partition("Commands:")[2]) == (True, False)


def test_a_flag_has_one_type_and_the_common_ones_one_meaning():
    types, meanings = collections.defaultdict(set), collections.defaultdict(set)
    for name, command in LEAVES.items():
        assert command.params[-1].opts in (["--json"], ["--sarif"]), name
        for each in command.params:
            types[each.opts[0]].add(each.type.name.removesuffix(" range"))
            meanings["KEY.pub" if each.metavar == "KEY.pub" and "--key" in each.opts else each.opts[0]].add(
                each.help
            )
    assert [flag for flag in types if flag.startswith("--") and len(types[flag]) > 1] == []
    for flag in ("--json", "--seed", "--data-dir", "--heads", "--ca", "KEY.pub"):
        assert len(meanings[flag]) == 1, flag


@pytest.mark.parametrize("name", LINES)
def test_json_is_one_document_and_a_closed_pipe_loses_no_file(name, fresh):
    fresh("json")
    code, out, errors = run(f"{line(name)} --json")
    assert (code, type(json.loads(out))) == (0, dict), errors
    written = set(Path().rglob("*"))

    fresh("piped")
    with closed_pipe() as out, closed_pipe() as errors:
        assert run(line(name), out, errors)[0] == 0
    assert set(Path().rglob("*")) == written


def test_a_closed_pipe_keeps_the_verdict_and_a_full_disk_is_an_error(fresh):
    fresh("changed")
    Path("code/train.py").write_text("changed")
    with closed_pipe() as out:
        assert run(line("data verify"), out) == (1, "", "")
    with open("/dev/full", "w") as out:
        code, _, errors = run(line("ca list"), out)
    assert (code, errors) == (3, "Error: Cannot write to standard output: No space left on device.\n")


@pytest.mark.parametrize("name", LEAVES)
def test_a_wrong_path_or_value_exits_with_2_says_which_and_changes_nothing(name, fresh):
    fresh("wrong")
    before, words = set(Path().rglob("*")), line(name).split()
    mistakes = [
        ([*words[:at], path, *words[at + 1 :]], path)
        for at, word in enumerate(words)
        for path in WRONG_PATHS.get(word[0], ())
    ]
    for each in LEAVES[name].params:
        if each.opts[0] in ("--seed", "--workers", "--steps", "--valid", "--role", "--kinds", "--fail-on"):
            mistakes.append(([*words, f"{each.opts[0]}=-1"], "-1"))
    for mistake, culprit in [*mistakes, ([*words, "--jsno"], "--jsno")]:
        code, out, errors = run(" ".join([*mistake, "--json"]))
        assert (code, out) == (2, ""), (mistake, errors)
        assert culprit in errors.partition("Error: ")[2], (mistake, errors)
    assert set(Path().rglob("*")) == before


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("name", LEAVES)
def test_ctrl_c_and_a_crash_are_never_taken_for_findings(name):
    def ending(error):
        def strike(frame, event, _):
            """At the command's first call of the library. An import is no such call."""
            module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            caller = frame.f_back.f_globals.get("__name__", "")
            ours = module.startswith("gradward.") and not module.startswith("gradward._cli")
            if event == "call" and caller.startswith("gradward._cli.") and ours and function[0] != "<":
                raise error

        sys.setprofile(strike)
        try:
            return run(f"{line(name)} --json")
        finally:
            sys.setprofile(None)

    code, out, errors = ending(KeyboardInterrupt())
    assert (code, out, "Traceback" in errors) == (130, "", False)
    code, out, errors = ending(KeyError("a bug"))
    assert (code, out, errors.splitlines()[-1]) == (3, "", "KeyError: 'a bug'")


@pytest.mark.usefixtures("files")
def test_a_name_stays_text_on_any_terminal():
    out, errors = (io.TextIOWrapper(io.BytesIO(), "ascii") for _ in range(2))
    assert run("keygen caf\xe9", out)[0] == 0
    assert run("audit verify caf\xe9\x1b[2J", errors=errors)[0] == 2
    assert rb"caf\xe9.pub" in out.buffer.getvalue()
    assert rb"caf\xe9\x1b[2J" in errors.buffer.getvalue()


_IMPORTS = """
import contextlib, json, sys, typer
from gradward import _cli

def loaded():
    print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules})), file=sys.stderr)

_cli.app = typer.main.get_command(_cli.app)
for name in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        _cli.main([*name.split(), "--help"])
loaded()
import gradward.data, gradward.live
gradward.data.scan
loaded()
"""


def test_help_imports_nothing_slow_and_the_package_no_extra():
    names = [name for name, _ in commands()]
    done = subprocess.run(
        [sys.executable, "-c", _IMPORTS, *names], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout.count("Usage: gradward")) == (0, len(names)), done.stderr
    for_help, for_the_package = (set(json.loads(each)) for each in done.stderr.splitlines())
    extras = {"accelerate", "flwr", "lightning", "opacus", "pip_audit", "pkcs11", "prometheus_client"}
    extras |= {"pyarrow", "tensorboard", "transformers", "triton", "dcap_qvl", "pynvml", "signxml"}
    slow = {"torch", "numpy", "grpc", "cryptography", "jinja2", "llvmlite", "PIL", "scipy", "sklearn", "yaml"}
    slow |= {"pydantic", "rich"}
    assert ("typer" in for_help, for_help & (slow | extras)) == (True, set())
    assert ("numpy" in for_the_package, for_the_package & {"torch", *extras}) == (True, set())
