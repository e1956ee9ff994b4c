import pytest

from tests.server.jobs import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
