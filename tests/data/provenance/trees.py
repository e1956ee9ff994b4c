"""Folders to sign, and the commands run in this process."""

import base64
import contextlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradward import _cli
from gradward._base.signing import Signer, write_pair
from gradward._data.provenance.envelope import seal


def put(root, files):
    for name, content in files.items():
        (path := root / os.fsdecode(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def data(code, *arguments):
    """What `gradward data ...` prints on both streams, or with --json its document."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        _cli.main(["data", *map(str, arguments)])
    assert stop.value.code == code, out.getvalue() + err.getvalue()
    return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue() + err.getvalue()


@dataclass
class Tree:
    root: Path
    manifest: Path
    key: Path
    public: Path

    @classmethod
    def of(cls, folder, files):
        put(folder / "data", files)
        return cls(folder / "data", folder / "manifest.json", folder / "key", write_pair(folder / "key")[0])

    def sign(self, *options, code=0):
        return data(code, "sign", self.root, "--key", self.key, "--out", self.manifest, *options)

    def verify(self, *options, code=0):
        return data(code, "verify", self.root, "--manifest", self.manifest, "--key", self.public, *options)

    def statement(self):
        return json.loads(base64.b64decode(json.loads(self.manifest.read_bytes())["payload"]))

    def reseal(self, statement):
        payload = statement if isinstance(statement, bytes) else json.dumps(statement).encode()
        self.manifest.write_bytes(seal(payload, Signer.load(self.key)))
