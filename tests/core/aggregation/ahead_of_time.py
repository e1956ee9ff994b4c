"""Compiles the Triton kernels for a CUDA target without a GPU, and prints what each one uses, as JSON.

    python -m tests.core.aggregation.ahead_of_time --capability 90 --rows 8 16 --dtypes float32 bfloat16

The launches are those of the real host code, on tensors without memory, so they are specialised as on a card.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gradward._core.aggregation.kernels import gpu
from gradward._core.aggregation.kernels.block import SEGMENT, Block, Mixing, SketchMap, Window
from gradward._core.aggregation.kernels.bucket import BucketMap, Spans


def jobs(n, width, dtype):
    data = torch.empty(n, width, dtype=dtype, device="meta")
    block, centred, out = Block.whole(data), Block(data, np.arange(n), data[0]), data[0]
    places = data.new_empty((-(-width // SEGMENT), 2), dtype=torch.int64)
    sketches = data.new_empty((n, 2048), dtype=torch.float64)
    mix = gpu.mixer(Mixing(np.ones((1, n)), np.ones(1)))
    spans, bucket_map = Spans((0, 1), (width // n - 4096, 4096), n), BucketMap.drawn(b"", data.device)
    return {
        "summary": lambda: gpu.summarise(out, spans, bucket_map),
        "scale": lambda: gpu.scale(out, sketches[0, 0]),
        "median": lambda: gpu.window(block, Window((n - 1) // 2, n // 2 + 1), out),
        "phocas": lambda: gpu.window(block, Window(n // 4, n - n // 4, n - n // 4), out),
        "norms": lambda: gpu.measure(block, "norms"),
        "distances": lambda: gpu.measure(block, "distances"),
        "products": lambda: gpu.measure(centred, "products"),
        "mix": lambda: mix(block, out[None]),
        "centred mix": lambda: mix(centred, out[None]),
        "sketch": lambda: gpu.sketch(block, SketchMap(sketches[0], places), sketches),
    }


@contextlib.contextmanager
def compiling(capability):
    """Launches only compile. Yields the list of their results."""
    compiled, run, target = [], triton.JITFunction.run, GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(*arguments, **keywords):
        compiled.append(run(*arguments, **keywords | {"warmup": True}))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield compiled


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", listing)[1]),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]\.b32", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "flushes_subnormals": ".ftz" in ptx,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--rows", type=int, nargs="+", default=[8])
    parser.add_argument("--width", type=int, default=64_000_000)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--kernels", nargs="+", help="all by default")
    options = parser.parse_args()
    with compiling(options.capability) as compiled:
        for n in options.rows:
            for dtype in options.dtypes:
                for name, job in jobs(n, options.width, getattr(torch, dtype)).items():
                    if name in (options.kernels or [name]):
                        job()
                        line = {"kernel": name, "rows": n, "dtype": dtype, **usage(compiled.pop())}
                        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
