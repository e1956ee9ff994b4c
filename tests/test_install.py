"""Installed away from the checkout, the package is whole and its demo runs. Nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.tools import need

CHECKOUT = Path(__file__).parents[1]


def call(*command: object, cwd: Path) -> str:
    # Git's variables, set when tests run from a hook, would point the copy's git at the checkout.
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" and key[:4] != "GIT_"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path: Path) -> Path:
    """A copy of the working tree, so that what is tested includes changes not yet committed."""
    copy = tmp_path / "source"
    shutil.copytree(CHECKOUT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def wheel(source: Path) -> str:
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the sdist, and the wheel from that
    (built,) = (source / "dist").glob("*.whl")
    return str(built)


def git_url(source: Path) -> str:
    need("git")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *author, "commit", "--no-verify", "-m", "Copy the working tree", cwd=source)
    return f"git+{source.as_uri()}"


def environment(home: Path) -> Path:
    """A new environment that borrows this one's dependencies, but not its editable gradward.

    Python does not read the .pth files of a folder that was itself added by one.
    """
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return packages


def installed(package, source: Path, home: Path) -> dict[Path, bytes]:
    """Installs it in a new environment. Returns the files of the package, and the command."""
    packages, python = environment(home), home / "bin" / "python"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    call(python, "-m", "pip", "install", *offline, "--no-compile", package(source), cwd=home)
    files = [path for path in (packages / "gradward").rglob("*") if path.is_file()]
    return {
        path.relative_to(home): path.read_bytes().replace(bytes(home), b"")
        for path in (*files, home / "bin" / "gradward")
    }


def test_a_wheel_and_a_git_url_install_the_same_and_its_demo_runs(source, tmp_path):
    home, elsewhere = tmp_path / "env", tmp_path / "else where"
    assert installed(git_url, source, tmp_path / "git") == installed(wheel, source, home)
    shutil.rmtree(source)
    elsewhere.mkdir()
    (elsewhere / "torch.py").write_text("raise SystemExit('imported from the working directory')")

    found = call(home / "bin" / "python", "-c", "import gradward; print(gradward.__file__)", cwd=elsewhere)
    (package,) = home.glob("lib/python*/site-packages/gradward")
    assert Path(found.strip()).parent.samefile(package)
    assert (package / "py.typed").is_file()

    options = ("--workers", 3, "--steps", 40, "--json")
    accuracy = json.loads(call(home / "bin" / "gradward", "demo", *options, cwd=elsewhere))["accuracy"]
    assert accuracy["undefended"] < 0.3
    assert accuracy["defended"] > 0.7
