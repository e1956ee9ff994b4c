import dataclasses

import pytest
import torch

from gradward._sim.arena import builtin_task


@pytest.fixture(scope="session")
def digits():
    return builtin_task("digits")


@pytest.fixture(scope="session")
def language():
    return builtin_task("language")


@pytest.fixture(scope="session")
def short_language(language):
    """With few held-out texts, for runs that are too short for their score to matter."""
    return dataclasses.replace(language, test_x=language.test_x[:8], test_y=language.test_y[:8])


@pytest.fixture(autouse=True)
def _one_thread():
    """These models are so small that more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
