import pytest

from gradward._server.identity.authority import Authority


@pytest.fixture
def authority(tmp_path):
    return Authority.init(tmp_path / "ca")


@pytest.fixture
def worker(authority, tmp_path):
    return authority.issue("w1", "worker", tmp_path / "w1")


@pytest.fixture
def server(authority, tmp_path):
    return authority.issue("hub", "server", tmp_path / "hub", hosts=["hub.example"])
