import pytest
import torch

from gradward._sim.arena import builtin_task


@pytest.fixture(scope="session")
def digits():
    return builtin_task("digits")


@pytest.fixture(autouse=True)
def _one_thread():
    """These models are so small that more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
