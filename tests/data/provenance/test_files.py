import hashlib
import os
import time

import pytest

from gradward._data.provenance import hashing
from gradward._data.provenance.verification import compare_files
from tests.data.provenance.trees import Tree, put

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"


def problems(document):
    return {problem["path"]: problem["cause"] for problem in document["problems"]}


def test_names_verify_in_either_unicode_form_and_in_none(tmp_path):
    odd = {b"caf\xe9 %41.txt": b"latin", "caf%E9 %41.txt": b"plain", 'a"\\\n': b"quoted"}
    tree = Tree.of(tmp_path, {f"{DECOMPOSED}/{DECOMPOSED}": b"mac", **odd})
    tree.sign()
    (tree.root / DECOMPOSED).rename(tree.root / COMPOSED)
    assert tree.verify("--json")["manifest"]["files"] == 4
    put(tree.root, {b"caf\xe9 %41.txt": b"other"})
    assert tree.verify("--json", code=1)["changed"] == ["caf\udce9 %41.txt"]


def test_names_that_collide_are_an_error(tmp_path):
    tree = Tree.of(tmp_path, {COMPOSED: b"same"})
    tree.sign()
    put(tree.root, {DECOMPOSED: b"same"})
    for document in (tree.sign("--json", code=1), tree.verify("--json", code=1)):
        assert "Unicode forms" in problems(document)[COMPOSED]


def test_links_are_hashed_inside_the_allowed_roots(tmp_path):
    tree = Tree.of(tmp_path, {"a/file": b"in"})
    put(tmp_path, {"data2/file": b"out"})
    for name, target in {"to_file": "a/file", "to_folder": "a", "far": "../data2/file"}.items():
        (tree.root / name).symlink_to(target)
    assert list(problems(tree.sign("--json", code=1))) == ["far"]
    assert not tree.manifest.exists()
    allow = ["--allow-root", tmp_path / "data2"]
    tree.sign(*allow)
    tree.verify(*allow)
    assert "outside the folder" in tree.verify(code=1)
    put(tmp_path, {"data2/file": b"OUT", "data/a/file": b"IN"})
    assert tree.verify(*allow, "--json", code=1)["changed"] == ["a/file", "far", "to_file", "to_folder/file"]


def test_a_hugging_face_snapshot_may_reach_its_blobs_and_nothing_else(tmp_path):
    tree = Tree.of(tmp_path, {"datasets--a--b/blobs/0f": b"rows", "token": b"secret"})
    tree.root /= "datasets--a--b/snapshots/abc"
    tree.root.mkdir(parents=True)
    (tree.root / "train.csv").symlink_to("../../blobs/0f")
    tree.sign()
    digest = hashlib.sha256(b"rows").hexdigest()
    assert tree.statement()["subject"] == [{"name": "train.csv", "digest": {"sha256": digest}}]
    (tree.root / "token").symlink_to("../../../token")
    assert list(problems(tree.verify("--json", code=1))) == ["token"]


def test_loops_dangling_links_and_pipes_are_reported(tmp_path):
    tree = Tree.of(tmp_path, {"a/file": b"x", "pipe": b"was a file"})
    tree.sign()
    (tree.root / "pipe").unlink()
    os.mkfifo(tree.root / "pipe")
    for name, target in {"a/up": "..", "self": "self", "gone": "nothing", "to_pipe": "pipe"}.items():
        (tree.root / name).symlink_to(target)
    expected = {"a/up": "holds it", "gone": "nothing", "pipe": "pipe", "self": "itself", "to_pipe": "pipe"}
    for document in (tree.sign("--json", code=1), tree.verify("--json", code=1)):
        assert list(found := problems(document)) == list(expected)
        assert all(word in found[name] for name, word in expected.items())


def test_links_that_double_at_each_level_end(tmp_path):
    tree = Tree.of(tmp_path, {"30/file": b"x"})
    for level in range(30):
        (tree.root / str(level)).mkdir()
        for name in "ab":
            (tree.root / str(level) / name).symlink_to(f"../{level + 1}")
    assert "more than 100 times" in tree.sign(code=1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_and_threads_give_each_file_its_own_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_BATCH", 3)
    monkeypatch.setattr(hashing, "_cores", lambda: 2)
    sizes = [0, 1, 100, hashing._BLOCK - 1, hashing._BLOCK, hashing._BLOCK + 1, 3 * hashing._BLOCK, 7]
    put(tmp_path, files := {str(size): os.urandom(size) for size in sizes})
    os.mkfifo(tmp_path / "pipe")
    time.sleep(0.03)  # Files that are brand new all go the careful way.
    hashed = hashing.hash_files(str(tmp_path / name) for name in [*files, "pipe", "absent"])
    assert hashed.digests == [hashlib.sha256(content).hexdigest() for content in files.values()] + ["", ""]
    assert (hashed.size, list(hashed.failures)) == (sum(sizes), [8, 9])


def test_a_file_that_is_written_while_it_is_read_is_not_signed(tmp_path, monkeypatch):
    tree = Tree.of(tmp_path, {"large": bytes(2 * hashing._BLOCK)})
    os.utime(tree.root / "large", (0, 0))
    sha256 = hashlib.sha256

    def write_first(*content):
        with (tree.root / "large").open("r+b") as file:
            file.write(b"x")
        return sha256(*content)

    monkeypatch.setattr(hashlib, "sha256", write_first)
    assert "changed while it was read" in tree.sign(code=1)


def test_copies_move_under_their_own_names_and_swaps_are_changes():
    old = {"a/1": "x", "a/2": "x", "a/3": "x", "p": "p", "q": "q"}
    changes = compare_files(old, {"b/2": "x", "c/1": "x", "p": "q", "q": "p", "copy": "p"})
    assert changes.moved == [("a/1", "c/1"), ("a/2", "b/2")]
    assert (changes.removed, changes.added, changes.changed) == (["a/3"], ["copy"], ["p", "q"])
