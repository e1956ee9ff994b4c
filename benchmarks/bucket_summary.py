"""Time to summarise a bucket of gradients, relative to reading it once with `sum()`.

    python benchmarks/bucket_summary.py
    python benchmarks/bucket_summary.py --device cuda

Contenders take turns on the same bucket, which holds a transformer layer's tensors. 25 MiB is DDP's default
bucket, and the largest is about one layer of a 7B model.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from measuring import against, heading, line, machine

from gradward._core.aggregation.kernels import bucket_kernels_for, portable
from gradward._core.aggregation.kernels.bucket import BucketMap, Spans

TARGET = 1.5


def seconds(call: Callable[[], object], cuda: bool) -> float:
    """On a GPU several calls are queued, as in a backward pass, so that the host's part overlaps."""
    count, began = 10 if cuda else 1, time.perf_counter()
    for _ in range(count):
        call()
    if cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def compare(dtype: torch.dtype, mebibytes: int, device: torch.device, rounds: int) -> None:
    width = int((mebibytes * 2**20 / dtype.itemsize / 12) ** 0.5) // 8 * 8
    spans = Spans(tuple(range(8)), (*[width**2] * 4, *[4 * width**2] * 2, width, width))
    values, bucket_map = torch.randn(spans.pitch, device=device).to(dtype), BucketMap.drawn(b"", device)
    kernels = bucket_kernels_for(device), portable
    calls = [values.sum, *(lambda each=each: each.summarise(values, spans, bucket_map) for each in kernels)]
    torch.testing.assert_close(calls[1](), calls[2](), rtol=1e-4, atol=0.1)
    cuda = device.type == "cuda"
    pairs = [[seconds(call, cuda) for call in calls[:2]] for _ in range(rounds)]
    read, slow = (
        statistics.median(plain for plain, _ in pairs),
        min(seconds(calls[2], cuda) for _ in range(3)),
    )
    fast = against(statistics.median(ours / plain for plain, ours in pairs), TARGET)
    cells = str(dtype).removeprefix("torch."), str(mebibytes), f"{read * 1e3:.3f}", f"{slow / read:.1f}"
    line([*cells, kernels[0].__name__.rpartition(".")[2], *fast])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--sizes", nargs="+", type=int, default=[25, 100, 400], help="in MiB")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    cuda = options.device.type == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.exit(2, "torch sees no CUDA device, so nothing was measured.\n")
    where = torch.cuda.get_device_name() if cuda else f"{machine()}, {torch.get_num_threads()} threads"
    columns = ["Type", "MiB", "`sum()`, ms", "Portable", "Default kernel", "Its time", "Target"]
    heading("The summary of a bucket", f"{where}. Medians of {options.rounds} rounds.", columns)
    for dtype in torch.float32, torch.bfloat16:
        for mebibytes in options.sizes:
            compare(dtype, mebibytes, options.device, options.rounds)


if __name__ == "__main__":
    main()
