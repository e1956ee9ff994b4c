import hashlib

import pytest

from gradward._server.attestation.confidential import roots
from gradward._server.attestation.confidential.inspection import inspect_evidence
from tests.server.attestation.confidential.hardware import simulate
from tests.server.attestation.confidential.makers import NOW, saved


@pytest.fixture
def hardware(tmp_path, monkeypatch):
    return simulate(monkeypatch, tmp_path / "devices")


@pytest.fixture
def inspect(tmp_path):
    def inspect(kind, evidence, *trust, now=NOW):
        path, *files = saved(tmp_path, evidence, *trust)
        return inspect_evidence(path, kind, files, now).document()

    return inspect


@pytest.fixture
def publish(monkeypatch):
    """Makes a test's root one that gradward knows by its digest."""
    return lambda root, maker: monkeypatch.setitem(
        roots._PUBLISHED, hashlib.sha256(root.der).hexdigest(), maker
    )
