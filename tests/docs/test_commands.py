"""The manual's `gradward` commands, run page by page in a folder with the files that they name."""

import re
import shlex
import shutil

import pytest
import typer

from gradward import _cli
from gradward._base.signing import write_pair
from gradward._server.identity.authority import Authority
from tests.data.scanner.sets import blobs, encoded, write
from tests.docs.pages import PAGES, ROOT, blocks
from tests.evidence.report.runs import guarded

# These need a server, an HSM, a download or many processes. Here their words are only parsed.
RUN_ELSEWHERE = {
    "demo": "tests/sim/demo/test_processes.py",
    "serve": "tests/server/test_processes.py",
    "admin": "tests/server/test_access.py",
    "--hsm-module": "tests/server/identity/test_hsm.py",
    "--certificate": "tests/server/identity/test_foreign.py",
    "--tpm": "tests/cli/test_attest.py",
    "inspect": "tests/cli/test_attest_inspect.py",
    "--encoder": "tests/distributed/trainers/test_encoder.py",
    "fashion-mnist": "tests/sim/datasets/test_fashion_mnist.py",
}
# It runs the commands whose prompt names a host, such as `hub$`.
ON_SEVERAL_HOSTS = "tests/server/test_processes.py"


def commands(path):
    """Each command's host, if its prompt names one, and its words."""
    text = "".join(blocks(path, "sh", "console")).replace("\\\n", "")
    lines = re.findall(r"^(?:(\w*)\$ +)?gradward (.*)$", text, re.MULTILINE)
    return [(host, shlex.split(re.split(r" (?:&|>|\|)", line)[0], comments=True)) for host, line in lines]


def parse(words):
    command, context = typer.main.get_command(_cli.app), None
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("gradward", list(words), context)


def shortening(words):
    """An arena ends two steps after its last attack has started."""
    start = max(map(int, re.findall(r"start=(\d+)", " ".join(words))), default=0)
    return ["--steps", str(start + 2), *["--defence", "auto"] * bool(start)] if words[0] == "arena" else []


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    images = {
        f"{label}/{at}.png": encoded(image) for at, (image, label) in enumerate(zip(*blobs(60), strict=True))
    }
    for name in "images", "data/train":
        write(folder / name, images)
    write(
        folder,
        {
            "prepare.py": "",
            "project/train.py": "",
            "hosts.txt": "alder 192.0.2.1\nbirch 192.0.2.2\ncedar 192.0.2.3\n",
        },
    )
    write_pair(folder / "job.key")
    Authority.init(folder / "ca")
    for run, heads in ("runs/job", None), ("runs/a", folder / "vault/a"):
        guarded(folder / run, steps=3, audit_key=folder / "job.key", heads_dir=heads)
    return folder


@pytest.mark.parametrize("path", [path for path in PAGES if commands(path)], ids=lambda path: path.name)
def test_a_pages_commands_work(path, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    monkeypatch.setenv("GRADWARD_CREDENTIALS", "ops")
    for host, words in commands(path):
        parse(words)
        if host or RUN_ELSEWHERE.keys() & words or any("$" in word for word in words):
            continue
        if words[:2] == ["keygen", "job.key"]:
            for old in tmp_path.glob("page/job.key*"):
                old.unlink()
        if words[:2] == ["ca", "sign"]:  # The operator is sent the worker's request.
            shutil.copy(next(tmp_path.glob("page/*/request.pem")), ".")
        with pytest.raises(SystemExit) as ended:
            _cli.main(words + shortening(words))
        assert ended.value.code == 0, (words, capsys.readouterr())


def test_what_is_left_to_other_tests_has_them():
    assert [name for name in (*RUN_ELSEWHERE.values(), ON_SEVERAL_HOSTS) if not (ROOT / name).exists()] == []
