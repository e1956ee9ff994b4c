"""For a process that ranks will fork from: does once what each of them would spend seconds on."""

import contextlib
import gc
import importlib
import sys

_ALWAYS = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.launcher",
    "gradward._distributed.entry",
)


def warm_up(*modules):
    gc.disable()  # A quarter of the imports' time would go to collections that find nothing.
    # torch loads Triton if it can, which would report what is frozen as leaks.
    hidden = sys.modules.setdefault("triton", None) is None
    for module in (*_ALWAYS, *modules):
        importlib.import_module(module)
    if hidden:
        del sys.modules["triton"]
    with contextlib.suppress(Exception):  # A broken guard is for the tests to report.
        _compile_the_usual_kernels()
    gc.freeze()  # Or each collection in a rank would copy every page.
    gc.enable()


def _compile_the_usual_kernels():
    import torch

    import gradward

    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    generator = torch.Generator().manual_seed(0)
    for n, rule in (3, "auto"), (3, "median"), (4, "median"), (5, "median"):
        guard = gradward.Guard(n, rule, seed=0)
        for factor in 1, 1, -100:
            rows = torch.randn(n, 100, generator=generator)
            rows[0] *= factor
            guard.step(rows)
    rows[0] = torch.nan  # For the kernel that measures lengths alone.
    gradward.aggregate(rows, "median")
