import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from gradward._base.signing import write_pair
from tests.data.provenance.trees import Tree, data, put

FILES = {"cat/1.jpg": b"one", "cat/2.jpg": b"two", "dog/3.jpg": b"three", "dog/4.jpg": b"four", "empty": b""}


@pytest.fixture
def tree(tmp_path):
    tree = Tree.of(tmp_path, FILES)
    tree.sign()
    return tree


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def disturb(root):
    before = (root / "cat/1.jpg").stat()
    put(root, {"cat/1.jpg": b"ONE", ".new": b"new"})
    os.utime(root / "cat/1.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "cat/2.jpg").rename(root / "dog/2.jpg")
    (root / "dog/3.jpg").unlink()
    return {
        "changed": ["cat/1.jpg"],
        "added": [".new"],
        "removed": ["dog/3.jpg"],
        "moved": [{"from": "cat/2.jpg", "to": "dog/2.jpg"}],
    }


def test_a_copy_elsewhere_verifies(tree, tmp_path):
    copy = shutil.copytree(tree.root, tmp_path / "copy", copy_function=shutil.copy)
    assert "OK. The signature holds, and covers 5 files." in replace(tree, root=copy).verify()


def test_each_difference_is_named_whatever_the_size_and_time(tree):
    expected = disturb(tree.root)
    assert (expected | {"ok": False, "status": "differs"}).items() <= tree.verify("--json", code=1).items()
    told = tree.verify(code=1)
    for line in ("changed  cat/1.jpg", "added    .new", "removed  dog/3.jpg", "cat/2.jpg -> dog/2.jpg"):
        assert line in told


def test_diff_needs_no_data_and_tells_of_the_origin(tree, tmp_path):
    expected = disturb(tree.root)
    later = replace(tree, manifest=tmp_path / "later.json")
    later.sign("--parent", tree.manifest, "--source", "elsewhere")
    shutil.rmtree(tree.root)
    found = data(1, "diff", tree.manifest, later.manifest, "--key", tree.public, "--json")
    assert (expected | {"fields": ["source"], "is_parent": True}).items() <= found.items()
    assert "anybody could have signed" in data(0, "diff", tree.manifest, tree.manifest)
    other, _ = write_pair(tmp_path / "other")
    assert "another key" in data(1, "diff", tree.manifest, later.manifest, "--key", other)


def test_a_wrong_key_and_a_tampered_manifest_are_told_apart(tree, tmp_path):
    other, _ = write_pair(tmp_path / "other")
    assert replace(tree, public=other).verify("--json", code=1)["status"] == "wrong_key"
    assert "signed by another key" in replace(tree, public=other).verify(code=1)
    tree.verify("--key", other)
    text = tree.manifest.read_text()
    tree.manifest.write_text(text[:300] + text[300:400].swapcase() + text[400:])
    assert tree.verify("--json", code=1)["status"] == "tampered"
    assert "tampered" in data(1, "diff", tree.manifest, tree.manifest)


def test_the_origin_is_recorded(tree, tmp_path):
    put(tmp_path, {"resize.py": b"pass", "code/a.py": b"a", "code/__pycache__/a.pyc": b"noise"})
    later = replace(tree, manifest=tmp_path / "later.json")
    steps = ["--step", f"resize to=224={tmp_path}/resize.py", "--step", f"clean={tmp_path}/code"]
    later.sign("--source", "camera 7", "--parent", tree.manifest, *steps)
    found = later.verify("--json")["manifest"]
    listing = f"{sha256(tmp_path / 'code/a.py')}  a.py\n".encode()
    assert found["steps"] == [
        {"name": "resize to=224", "sha256": sha256(tmp_path / "resize.py")},
        {"name": "clean", "sha256": hashlib.sha256(listing).hexdigest()},
    ]
    assert (found["source"], found["version"], found["parent"]) == ("camera 7", 2, sha256(tree.manifest))
    assert found["sha256"] == sha256(later.manifest)


def test_the_chain_is_followed_across_a_change_of_key(tree, tmp_path):
    second = Tree(tree.root, tmp_path / "2.json", tmp_path / "new", write_pair(tmp_path / "new")[0])
    assert "--parent-key" in second.sign("--parent", tree.manifest, code=1)
    second.sign("--parent", tree.manifest, "--parent-key", tree.public)
    third = replace(second, manifest=tmp_path / "3.json")
    third.sign("--parent", second.manifest)
    first = ["--parent", tree.manifest, "--key", tree.public]
    assert "back to version 1" in third.verify(*first, "--parent", second.manifest)
    assert "parent of version 2 was not checked" in third.verify("--parent", second.manifest)
    assert third.verify(*first, "--json", code=1)["status"] == "broken_chain"


def test_one_file_is_signed_and_may_be_renamed(tree):
    one = replace(tree, root=tree.root / "cat/1.jpg")
    assert "is a file" in one.verify(code=2)
    one.sign()
    one.root = one.root.rename(tree.root / "best.pt")
    one.verify()
    one.root.write_bytes(b"ONE")
    assert one.verify("--json", code=1)["changed"] == ["1.jpg"]


def test_a_manifest_in_the_folder_is_no_hiding_place(tree):
    inner = replace(tree, manifest=tree.root / "manifest.json")
    inner.sign()
    inner.sign()
    inner.verify()
    shutil.copy(inner.manifest, tree.manifest)
    tree.verify()
    inner.manifest.write_text("poison")
    shutil.copy(tree.manifest, tree.root / "shadow.py")
    assert tree.verify("--json", code=1)["added"] == ["manifest.json", "shadow.py"]


def test_keys_in_the_folder_are_refused_or_warned_of(tree):
    assert (
        "public key lies in the folder" in replace(tree, public=shutil.copy(tree.public, tree.root)).verify()
    )
    assert "Move it out" in replace(tree, key=shutil.copy(tree.key, tree.root)).sign(code=2)


def test_nothing_but_a_manifest_is_overwritten(tree):
    for out in (tree.key, tree.root / "cat/1.jpg", tree.root / "cat"):
        assert "is no manifest" in replace(tree, manifest=out).sign(code=2)
    assert "is an input" in tree.sign("--parent", tree.manifest, code=2)
    tree.verify()


def test_what_the_signer_ignored_is_ignored_and_said(tree):
    tree.sign("--ignore", "__pycache__", "--ignore", "*.log", "--ignore", "dog/4*")
    put(tree.root, {"cat/__pycache__/a.pyc": b"", "cat/a.log": b"", "dog/4.jpg": b"other"})
    assert "Not covered, by the signer's choice: __pycache__, *.log, dog/4*" in tree.verify()
    put(tree.root, {"cat/dog/4.jpg": b"x", "__pycache__2/a": b"y"})
    assert tree.verify("--json", code=1)["added"] == ["__pycache__2/a", "cat/dog/4.jpg"]


def test_an_empty_folder_is_noted_and_an_empty_root_refused(tree):
    (tree.root / "bird").mkdir()
    assert "such as bird. That shifts the labels" in tree.verify()
    assert "0 files" in replace(tree, root=tree.root / "bird").sign(code=2)
    tree.sign()
    assert tree.verify("--json")["notes"] == []


def test_wrong_usage_names_the_cause(tree, tmp_path):
    assert "no folder or regular file" in replace(tree, root=tmp_path / "no").sign(code=2)
    assert "Cannot write" in replace(tree, manifest=tmp_path / "no/m").sign(code=2)
    assert "is a public key" in replace(tree, key=tree.public).sign(code=2)
    assert "name and its code" in tree.sign("--step", "resize", code=2)
    assert "--allow-root" in tree.sign("--allow-root", tmp_path / "no", code=2)
    assert "no manifest file" in replace(tree, manifest=tmp_path / "no").verify(code=2)


def test_names_cannot_drive_the_terminal(tree):
    put(tree.root, {"\x1b[2J\nOK": b"x"})
    assert "added    \\x1b[2J\\nOK" in tree.verify(code=1)
