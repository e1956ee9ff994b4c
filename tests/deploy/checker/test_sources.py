"""Whatever a folder holds, the check ends, and says what it could not examine."""

import os
import re

import pytest
from hypothesis import given, settings, strategies as st

from gradward import ConfigError
from gradward._deploy import run_checks
from gradward._deploy.checker import sources
from tests.deploy.checker.projects import checked, found, skipped, write

BAD = "import pickle\npickle.load(file)\n"
BOMB = "apiVersion: v1\na0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


def test_nothing_is_run_and_what_cannot_be_read_fails_the_check(tmp_path):
    unreadable = {
        "syntax.py": "def (",
        "binary.py": bytes(range(256)),
        "deep.py": "x = " + "(" * 500 + ")" * 500,
        "long.py": "x = 1" + " + 1" * 20_000,
        "torn.ipynb": '{"cells": [',
        "bomb.yaml": BOMB,
        "loop.yaml": "apiVersion: &a [*a]",
        "deep.yaml": "services: " + "{a: " * 600,
        "broken.yaml": "services:\n\ta: b",
        "chart/job.yaml": "apiVersion: v1\n{{- if .Values.on }}\nspec:\n  hostNetwork: true\n{{- end }}",
        "pod.yaml.j2": "apiVersion: v1\nkind: Pod\nspec: {{ spec }}",
        "quote.sh": "echo 'never closed\ntorchrun a.py",
        "pyproject.toml": "[project",
        "cert.crt": "-----BEGIN CERTIFICATE-----\nAAAA",
    }
    ran = tmp_path / "ran"
    harmless = {
        "trap.py": f"open({str(ran)!r}, 'w')",
        "trap.yaml": f"apiVersion: !!python/object/apply:os.mkdir [{ran}]",
        "trap.sh": f"X=$(touch {ran})\nsource trap.sh\n" + "X=$X$X$X$X\n" * 40,
        "circle.py": "from circle import a as b\nfrom circle import *\na = b\nb = a.c\nb(a, d)",
        "retired.yaml": "# apiVersion: v1",
        "number.py": "import os\nos.environ['A'] = 0x" + "f" * 9000,
        "notes.yaml": "{{ not a deployment",
        "env/pyvenv.cfg": "",
        "env/lib/a.py": BAD,
        "weights.bin": bytes(100),
    }
    write(tmp_path, unreadable | harmless)
    os.mkfifo(tmp_path / "pipe.py")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "self.py").symlink_to("self.py")
    (tmp_path / "dangling.sh").symlink_to("nowhere")
    (tmp_path / "chart/up").symlink_to(tmp_path)
    (tmp_path / "outside").symlink_to(tmp_path.parent)
    with (tmp_path / "huge.py").open("wb") as file:
        file.truncate(1 << 34)

    report = checked(tmp_path)
    assert not ran.exists()
    assert not report["ok"]
    odd = {"pipe.py", "self.py", "dangling.sh", "huge.py"}
    assert {file for file, *_ in found(report, "not-examined")} == unreadable.keys() | odd
    assert found(report) - found(report, "not-examined") == {("chart/job.yaml", 4, "host-network", "high")}
    assert "env: it holds installed packages" in skipped(report)
    assert "outside: it is a link" in skipped(report)


def test_other_encodings_and_line_ends_give_the_same_lines(tmp_path):
    files = {
        "latin.py": "# coding: latin-1\nimport pickle; pickle.load('é')".encode("latin-1"),
        "undeclared.py": "import pickle  # é\npickle.load(file)".encode("cp1252"),
        "marked.py": BAD.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.py": BAD.encode("utf-16"),
        "script": f"#!/usr/bin/env python3\r{BAD.replace(chr(10), ';')}".encode(),
        "requirements.txt": "a==1\r\nb\r\n".encode("utf-16"),
    }
    report = checked(tmp_path, files)
    assert {(file, line) for file, line, *_ in found(report)} == {(name, 2) for name in files}
    assert not found(report, "not-examined")


def test_past_the_limit_on_files_the_rest_is_not_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MOST_ENTRIES", 5)
    report = checked(tmp_path, {"z.py": BAD} | {f"data/{n}.jpg": "" for n in range(9)})
    assert found(report) == {("z.py", 2, "pickle", "high"), ("data", None, "not-examined", "medium")}


def test_a_folder_with_nothing_to_check_is_not_passed(tmp_path):
    with pytest.raises(ConfigError, match="nothing that can be checked"):
        checked(tmp_path, {"README.md": "Hello"})


def test_what_lies_beside_a_script_is_read_or_said_to_be_left_out(tmp_path):
    files = {"a.py": "", "Dockerfile": "FROM a", "setup.cfg": "[options]\ninstall_requires = b"}
    report = checked(write(tmp_path, files) / "a.py")
    assert report["examined"] == ["a.py", "setup.cfg"]
    assert "Dockerfile: the script is not named" in skipped(report)


def test_what_may_belong_to_the_job_and_cannot_be_opened_fails_the_check(tmp_path, monkeypatch):
    def refusing(name, flags):
        if os.path.basename(name) in ("launch", "run.sh"):
            raise PermissionError(13, "Permission denied")
        return os.open(name, flags)

    write(tmp_path, {"a.py": "", "launch": "#!/bin/sh", "run.sh": "torchrun a.py"})
    monkeypatch.setattr(sources, "without_waiting", refusing)  # Root may open any file.
    assert {file for file, *_ in found(checked(tmp_path), "not-examined")} == {"launch", "run.sh"}
    assert found(checked(tmp_path / "a.py")) == {("run.sh", None, "not-examined", "medium")}


def test_code_that_is_imported_through_a_link_is_read(tmp_path):
    write(tmp_path, {"job/a.py": "import common.io", "shared/io.py": BAD})
    (tmp_path / "job/common").symlink_to(tmp_path / "shared")
    assert found(checked(tmp_path / "job")) == {("common/io.py", 2, "pickle", "high")}


def test_code_that_is_not_read_is_listed(tmp_path):
    files = {"pyproject.toml": "", "src/mine/__init__.py": BAD, "scripts/a.py": "import mine, torch"}
    write(
        tmp_path, files | {"scripts/run.sh": "python -c 'import a'\npython3 - <<E\nimport a\nE\npython a.py"}
    )
    said = skipped(checked(tmp_path / "scripts/a.py"))
    assert re.findall(r"The imported module (\w+)", said) == ["mine"]
    assert re.findall(r"The Python at run.sh:(\d)", said) == ["1", "2"]


def test_with_no_script_and_no_job_nothing_is_passed():
    assert not run_checks(None, "high", None, [], None, offline=True, running=True, environment={})["ok"]


def test_names_stay_text(tmp_path):
    text = str(checked(tmp_path, {"a\x1b[2J\n.py": BAD, os.fsdecode(b"\xff.py"): BAD}))
    assert text.replace("\n", "").isprintable()
    assert r"a\x1b[2J\n.py:2" in text


WORDS = """' " \\ $ ${ } $( ) ( [ ] , : = # ; <<E E A A= A=( -c -e -r -N -- --nnodes 0 9 torchrun srun bash
docker run pip install source curl http:// file:// tcp:// --init-method FROM RUN USER ENV CMD MASTER_ADDR="""
PIECES = WORDS.split()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from(["", " ", " ", "\n"])), max_size=40))
def test_any_text_gives_a_report(tmp_path_factory, pieces):
    text = "".join(piece + gap for piece, gap in pieces).encode()
    folder, names = tmp_path_factory.getbasetemp() / "any", ("a.sh", "Dockerfile", "requirements.txt", ".env")
    report = checked(folder, dict.fromkeys(names, text))
    assert {*names} <= {*report["examined"], *(file for file, *_ in found(report, "not-examined"))}
