"""Signing, verifying and loading with the calls that Windows lacks taken away. Windows itself is not run."""

import os
import subprocess
import sys

SCRIPT = """
import multiprocessing, os, sys
from pathlib import Path
import filelock, torch

sys.modules["fcntl"] = None
FLAGS = {name: getattr(os, name) for name in ("O_NONBLOCK", "O_NOFOLLOW", "O_NOCTTY")}
for name in "pread", "readv", *FLAGS:
    delattr(os, name)

from gradward._data.provenance import signing, verification
from gradward._base.signing import write_pair
from gradward.data import CheckedDataset, SignedFolder

vars(os).update(FLAGS)  # For filelock, which knows that this is not Windows.

if __name__ == "__main__":
    root, key, manifest = Path("data"), Path("key"), Path("manifest.json")
    public = write_pair(key)[0]
    signing.sign_path(root, key, manifest)
    assert verification.verify_path(root, manifest, [public]).ok
    (root / "1").write_text("changed")
    signed = SignedFolder(root, manifest, public, decode=bytes.decode)
    dataset = CheckedDataset(signed, on_bad="quarantine", log="log")
    worker = multiprocessing.get_context("spawn").Process(target=dataset.__getitem__, args=(1,))
    worker.start()
    worker.join(100)
    print(worker.exitcode, dataset[2], *dataset.quarantined)
"""


def test_a_spawned_worker_shares_the_table_and_the_quarantine(tmp_path):
    (tmp_path / "data").mkdir()
    for name in "012":
        (tmp_path / "data" / name).write_text(f"text{name}")
    (tmp_path / "script.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "timeout": 200, "text": True}
    assert subprocess.check_output([sys.executable, "script.py"], **options) == "0 text2 1\n"
