import os

import pytest
import torch

from tests.syncs import unwatched

# Triton reads this as it is imported, and torch may import it at any time.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's kernels as they run in its interpreter, out of sight of a `PretendedDevice`."""
    executor = pytest.importorskip("triton.runtime.interpreter").GridExecutor
    from gradward._core.aggregation.kernels import gpu

    if not gpu.INTERPRETED:
        pytest.skip("Triton compiles here. Set TRITON_INTERPRET=1 to interpret instead.")
    monkeypatch.setattr(executor, "__call__", unwatched(executor.__call__))
    return gpu
