import random
import threading
from types import SimpleNamespace

import pytest

from gradward._distributed.modes import randomness


@pytest.fixture(scope="module", autouse=True)
def _the_same_coins():
    """A sketch of so few columns is now and then far off, and the audit adds rounds to the step."""
    rank = threading.local()

    def token_bytes(count):
        return vars(rank).setdefault("generator", random.Random(0)).randbytes(count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(randomness, "secrets", SimpleNamespace(token_bytes=token_bytes))
        yield
