"""The defence itself, which knows nothing of process groups, networks or training frameworks.

`guard` owns a step. It takes verdicts from `detection` and the update from `aggregation`, which has the
Byzantine-robust rules. `replay` computes a worker's gradient again to check it, and `privacy` is DP-SGD.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
