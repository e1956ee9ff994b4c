import pytest

from tests.launching import Launcher

JOBS = "trainers.hugging_face_jobs", "trainers.lightning_jobs", "stacks.deepspeed_jobs"


@pytest.fixture(scope="session")
def launcher():
    with Launcher(*(f"tests.distributed.{each}" for each in JOBS)) as pool:
        yield pool


@pytest.fixture
def ranks(launcher):
    return launcher.ranks


@pytest.fixture
def alone(launcher):
    return launcher.alone
