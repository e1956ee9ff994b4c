"""For tests that run on the CPU, and also on a GPU where there is one. `make gpu-check` runs the latter."""

import pytest
import torch

CPU = torch.device("cpu")
needs_cuda = pytest.mark.cuda
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
