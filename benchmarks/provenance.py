"""Signing against sha256sum, checked loading against plain loading, and a large manifest's memory.

    python benchmarks/provenance.py
    python benchmarks/provenance.py --parts signing loading

It needs Linux and about 3 GB in the temporary folder. Files are read from the page cache on both sides.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from measuring import against, heading, in_fresh_process, line, machine
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from gradward._base.signing import Signer, write_pair
from gradward._data.provenance.envelope import seal
from gradward._data.provenance.manifest import statement
from gradward._data.provenance.signing import sign_path
from gradward.data import CheckedDataset, ImageSpec, LabelSpec, SignedFolder, TensorSpec

GRADWARD = Path(sys.executable).with_name("gradward")
ROUNDS = 3


def timed(command: list) -> tuple[float, float]:
    """Seconds on the clock, and of all processes on the CPU."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=600)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_signing(folder: Path) -> None:
    heading(
        "Signing",
        f"Seconds with start-up, the median of {ROUNDS}. CPU seconds are in brackets.",
        ["Files", "`find` and `sha256sum`", "`data sign`", "`data verify`", "Signing, ratio", "Target"],
    )
    for count, size, name in (
        (100_000, 100, "100 bytes"),
        (100_000, 4 << 10, "4 KiB"),
        (4, 256 << 20, "256 MiB"),
    ):
        with tempfile.TemporaryDirectory(dir=folder) as root:
            for n in range(count):
                if n < 100:
                    os.mkdir(f"{root}/{n:03}")
                Path(f"{root}/{n % 100:03}/{n:08}.bin").write_bytes(os.urandom(size))
            os.sync()
            commands = [
                ["sh", "-c", 'find "$0" -type f -print0 | xargs -0 sha256sum > "$1"', root, folder / "sums"],
                [GRADWARD, "data", "sign", root, "--key", folder / "key", "--out", folder / "m"],
                [GRADWARD, "data", "verify", root, "--key", folder / "key.pub", "--manifest", folder / "m"],
            ]
            times = np.median([[timed(command) for command in commands] for _ in range(ROUNDS)], axis=0)
        cells = [f"{wall:.2f} ({cpu:.2f})" for wall, cpu in times]
        line([f"{count:,} of {name}", *cells, *against(times[1, 0] / times[0, 0], 1)])


class Plain(Dataset):
    """What torchvision's ImageFolder does for a sample."""

    def __init__(self, samples: list[tuple[str, int]], transform: Callable | None) -> None:
        self.samples, self.transform = samples, transform

    def __getitem__(self, index: int) -> tuple:
        path, label = self.samples[index]
        with open(path, "rb") as file:
            image = Image.open(file).convert("RGB")
        return self.transform(image) if self.transform else image, label


def to_tensor(image: Image.Image) -> torch.Tensor:
    if image.width > 224:
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)


def measure_loading(folder: Path) -> None:
    heading(
        "Loading JPEGs",
        "Crops of two photographs at quality 90. Plain is in CPU microseconds a sample, and the others are "
        "ratios to it. Checked is hashed and finite. Specs add the type and the label, and after the "
        "transform the shape and the range.",
        ["Size", "Transform", "Plain", "Checked", "Target", "With specs", "Target"],
    )
    from sklearn.datasets import load_sample_images  # Here, or each spawned worker would import it.

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for width, height in ((500, 375), (224, 224), (32, 32)):
        root, samples = folder / f"jpeg{width}", []
        for n in range(200):
            x, y = rng.integers(640 - width), rng.integers(427 - height)
            (path := root / str(n % 2) / f"{n}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[n % 2][y : y + height, x : x + width]).save(path, quality=90)
            samples.append((str(path), n % 2))
        sign_path(root, folder / "key", folder / "m")
        signed = SignedFolder(root, folder / "m", folder / "key.pub")
        for transform in (None, to_tensor):
            after = transform and (TensorSpec(shape=(3, None, None), low=0, high=1), None)
            plain, checked, specified = costs(
                Plain(sorted(samples), transform),
                CheckedDataset(signed, transform=transform),
                CheckedDataset(signed, (ImageSpec(), LabelSpec(2)), transform=transform, after=after),
            )
            cells = [
                f"{width} x {height}",
                "resize, to tensor" if transform else "none",
                f"{plain * 1e6:.0f}",
            ]
            line([*cells, *against(checked / plain, 1.1), *against(specified / plain, 1.1)])


def costs(*sides: Dataset) -> np.ndarray:
    """The sides take turns at loading a batch, so that a busy spell falls on all alike."""
    times = np.zeros((5, 10, len(sides)))
    for place in np.ndindex(times.shape):
        _, turn, side = place
        start = time.process_time()
        batch = [sides[side][index] for index in range(20 * turn, 20 * turn + 20)]
        times[place] = (time.process_time() - start) / len(batch)
        del batch
    return np.median(times, axis=0).mean(axis=0)


def name_of(n: int) -> str:
    return f"n{n % 1000:08}/n{n % 1000:08}_{n:07}.JPEG"


def write_manifest(folder: Path, count: int) -> None:
    """The first 1,000 of its files exist."""
    few = sign_path(folder / "many", folder / "key", folder / "m").manifest
    files = dict.fromkeys(map(name_of, range(count)), few.files[name_of(0)])
    sealed = seal(statement(few.origin, files), Signer.load(folder / "key"))
    (folder / "m").write_bytes(sealed)


class Probe(Dataset):
    """Looks up a quarter of all entries, loads those of them that exist, and reports on its process."""

    def __init__(self, folder: Path) -> None:
        self.dataset = CheckedDataset(
            SignedFolder(folder / "many", folder / "m", folder / "key.pub", decode=bytes)
        )

    def __len__(self) -> int:
        return 4

    def __getitem__(self, worker: int) -> tuple[int, int]:
        for index in range(worker, len(self.dataset), 4):
            if int(self.dataset.origin(index)[-12:-5]) < 1000:
                self.dataset[index]
        memory = psutil.Process().memory_full_info()
        return memory.uss, memory.rss


def workers_memory(folder: Path) -> tuple[dict, float]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    start = time.process_time()
    probe = Probe(folder)
    opening = time.process_time() - start
    found = {
        method: np.max(list(DataLoader(probe, None, num_workers=4, multiprocessing_context=method)), axis=0)
        for method in ("fork", "spawn")
    }
    return found, opening


def measure_memory(folder: Path) -> None:
    for n in range(1000):
        (path := folder / "many" / name_of(n)).parent.mkdir(parents=True)
        path.write_bytes(b"x")
    results = []
    for count in (1000, 1_000_000):
        write_manifest(folder, count)
        results.append(in_fresh_process(workers_memory, folder))
    (small, _), (large, opening) = results
    heading(
        "A million entries",
        "Megabytes more than with 1,000 entries, in the largest of 4 loader workers. The manifest has "
        f"{(folder / 'm').stat().st_size / 1e6:.0f} MB, and takes {opening:.1f} CPU seconds to open.",
        ["Workers", "Private", "Resident", "Target"],
    )
    for method in large:
        private, resident = (large[method] - small[method]) / 1e6
        line([method, f"{private:.2f}", *against(resident, 50)])


def main() -> None:
    parts = {"signing": measure_signing, "loading": measure_loading, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        write_pair(Path(folder) / "key")
        for name in args.parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
