"""`--ignore` means what a .gitignore means, and stored manifests keep their own meaning."""

import subprocess

import pytest

from tests.data.provenance.trees import Tree, put
from tests.tools import need

NAMES = ["a.log", "keep.log", "runs/x.log", "runs/x.txt", "runs/old/x.log", "b/runs/x.log", "b/old"]
NAMES += ["b/c/d.bin", "logs/1", "data"]


@pytest.fixture
def tree(tmp_path):
    return Tree.of(tmp_path, {name: name.encode() for name in NAMES})


@pytest.mark.parametrize(
    "patterns",
    [
        "runs/*.log",
        "runs/**/*.log",
        "runs?x.log runs/o[^x]d",
        "*/x.log",
        "*.log !keep.log",
        "runs/* !runs/x.txt",
        "runs/** !runs/x.txt",
        "* !*/ !*.bin",
        "old/ data/",
        "/runs",
        "**/runs/*.log",
    ],
)
def test_the_files_signed_are_those_that_git_would_add(tree, patterns, tmp_path):
    tree.sign(*(f"--ignore={each}" for each in patterns.split()))
    need("git")
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "git"], check=True, timeout=60)
    git = ["git", "--git-dir", tmp_path / "git", "--work-tree", ".", "ls-files", "--others"]
    git += [f"--exclude={each}" for each in patterns.split()]
    kept = subprocess.check_output(git, cwd=tree.root, text=True, timeout=60).split()
    assert [each["name"] for each in tree.statement()["subject"]] == sorted(kept)
    tree.verify()


@pytest.mark.parametrize("pattern", ["runs/*.log", "./runs/*.log"])
def test_a_star_stops_at_a_folder(tree, pattern):
    tree.sign("--ignore", pattern)
    put(tree.root, {"runs/x.log": b"new", "runs/old/x.log": b"new"})
    assert tree.verify("--json", code=1)["changed"] == ["runs/old/x.log"]


def test_a_manifest_of_format_1_keeps_its_meaning_and_says_so(tree):
    tree.sign("--ignore", "runs/*.log")
    stored = tree.statement() | {"predicateType": "urn:gradward:manifest:v1"}
    stored["subject"] = [each for each in stored["subject"] if each["name"] != "runs/old/x.log"]
    tree.reseal(stored)
    assert "runs/*.log also leaves out files in deeper folders" in tree.verify()
    put(tree.root, {"runs/old/x.txt": b"new"})
    assert tree.verify("--json", code=1)["added"] == ["runs/old/x.txt"]


def test_a_pattern_that_makes_no_sense_is_refused(tree):
    assert "Cannot understand" in tree.sign("--ignore", "runs[9-0]", code=2)
