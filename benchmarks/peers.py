"""ByzFL, the peer that the benchmarks run beside gradward."""

import importlib
import importlib.util
import sys
from types import ModuleType


def load_byzfl() -> ModuleType:
    """ByzFL's `aggregators` module, with its rules and its pre-aggregators.

    The package's own `__init__` imports torchvision, which the rules do not need, so it is never run.
    """
    if "byzfl" not in sys.modules:
        spec = importlib.util.find_spec("byzfl")
        if spec is None:
            raise SystemExit("This benchmark needs ByzFL: pip install --no-deps byzfl==0.0.11")
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module("byzfl.aggregators")
