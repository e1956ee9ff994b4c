import pytest

from tests.server.attestation.workers import install, project, use_packages


@pytest.fixture(scope="module", autouse=True)
def _small_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        use_packages(
            patch, install(tmp_path_factory.mktemp("site"), "maths", "1.0", {"maths.py": "PI = 3\n"})
        )
        yield


@pytest.fixture
def code(tmp_path):
    return project(tmp_path / "project")
