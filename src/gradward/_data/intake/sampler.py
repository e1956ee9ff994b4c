"""A distributed sampler whose order only the holders of a secret key can predict."""

import hashlib
import hmac
import itertools
import operator
import os
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.events import Verdict
from gradward._base.options import whole_number
from gradward._base.text import printable

_MIN_KEY_BYTES = 16
_MAX_KEY_BYTES = 64 << 10
_KEY_HINT = "Give the private file from `gradward keygen KEY`, or at least 16 random bytes."


class KeyedSampler(DistributedSampler[int]):
    """Stands in for DistributedSampler. Every rank needs the same `key`: a secret file, or bytes.

    Each epoch sorts the samples by numbers from SHAKE-256, so the order is the same on any machine and
    with any release of torch or NumPy. It hides nothing from a rank, since each holds the key.
    To ask afterwards what a worker saw, `dataset` may be just its length.
    """

    def __init__(
        self,
        dataset: Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        key: bytes | str | os.PathLike[str],
    ) -> None:
        if not shuffle:
            raise ConfigError(
                "Anyone can predict an order that is not shuffled. Use DistributedSampler for it."
            )
        samples: Any = dataset if isinstance(dataset, Sized) else range(whole_number("`dataset`", dataset, 0))
        if num_replicas is not None:
            num_replicas = whole_number("`num_replicas`", num_replicas, 1)
        try:
            super().__init__(samples, num_replicas, rank, True, operator.index(seed), drop_last)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"{str(error).rstrip('.')}. Make the sampler after init_process_group, or give it "
                "`num_replicas` and `rank`."
            ) from None
        self._count = len(samples)
        self._key = hmac.digest(_load_secret(key), b"gradward sampler v1", "sha256")
        self._resumed: tuple[int, int] | None = None

    @property
    def fingerprint(self) -> str:
        """Equal wherever the key and the settings are. It is safe to log."""
        settings = (self.seed, self._count, self.num_replicas, self.total_size)
        return hmac.digest(self._key, b"fingerprint %d %d %d %d" % settings, "sha256").hex()[:32]

    def __iter__(self) -> Iterator[int]:
        # A generator, since a DataLoader makes iterators that it never reads.
        start = 0
        if self._resumed and self._resumed[0] == self.epoch:
            start, self._resumed = self._resumed[1], None
        yield from self._share(self.rank, self.epoch)[start:].tolist()

    def resume(self, step: int, *, batch_size: int, accumulate: int = 1, drop_last: bool = False) -> int:
        """Go on after `step` steps: the next pass over that epoch starts there. Returns the epoch.

        `batch_size` and `drop_last` are the loader's, and `accumulate` is the batches in a step.
        """
        epoch, part = self._locate(step, batch_size, accumulate, drop_last)
        self.set_epoch(epoch)
        self._resumed = epoch, part.start
        return epoch

    def seen(
        self,
        worker: int | Verdict,
        step: int | range | None = None,
        *,
        batch_size: int,
        accumulate: int = 1,
        drop_last: bool = False,
    ) -> list[int]:
        """The indices that a rank was dealt at a step, or a range of them, in order. Steps count from 0.

        For a verdict they are its worker's, from `since` to `step` inclusive. It holds if the job called
        `set_epoch` with 0, 1, 2 and so on, and ran each epoch to its end. Keywords are as for `resume`.
        """
        rank: Any = worker
        if isinstance(worker, Verdict):
            rank, step = worker.worker, range(worker.since, worker.step + 1) if step is None else step
        if step is None:
            raise ConfigError("Say which step, or give a verdict in place of the rank.")
        if isinstance(rank, str) or whole_number("`worker`", rank, 0) >= self.num_replicas:
            raise ConfigError(f"Worker {rank!r} is no rank from 0 to {self.num_replicas - 1}. Give its rank.")
        steps = step if isinstance(step, range) else [step]
        places = (self._locate(each, batch_size, accumulate, drop_last) for each in steps)
        found: list[int] = []
        for epoch, parts in itertools.groupby(places, operator.itemgetter(0)):
            share = self._share(rank, epoch)
            for _, part in parts:
                found += share[part].tolist()
        return found

    def _locate(self, step: int, batch_size: int, accumulate: int, drop_last: bool) -> tuple[int, slice]:
        batch_size = whole_number("`batch_size`", batch_size, 1)
        stride = batch_size * whole_number("`accumulate`", accumulate, 1)
        used = self.num_samples - (self.num_samples % batch_size if drop_last else 0)
        if used <= 0:
            raise ConfigError(f"A rank's {self.num_samples} samples make no batch of {batch_size}.")
        epoch, within = divmod(whole_number("`step`", step, 0), -(-used // stride))
        return epoch, slice(within * stride, min((within + 1) * stride, used))

    def _share(self, rank: int, epoch: int) -> np.ndarray:
        seed = hmac.digest(self._key, b"order %d %d" % (self.seed, epoch), "sha256")
        draws = np.frombuffer(hashlib.shake_256(seed).digest(8 * self._count), "<u8")
        # Repeated from its start, or cut, to a length that the ranks share evenly.
        return np.resize(np.argsort(draws, kind="stable"), self.total_size)[rank :: self.num_replicas]


def _load_secret(key: Any) -> bytes:
    """The key's bytes. No message repeats `key`, which may be the secret itself."""
    if isinstance(key, str | os.PathLike):
        if not os.path.isfile(path := Path(key).expanduser()):
            raise ConfigError(f"`key` is text, which names a file, and there is no such file. {_KEY_HINT}")
        with explaining_os_errors(f"Cannot read the key file {printable(path)}"), path.open("rb") as file:
            key = file.read(_MAX_KEY_BYTES + 1)
    if not isinstance(key, bytes | bytearray):
        raise ConfigError(f"`key` cannot be of type {type(key).__name__}. {_KEY_HINT}")
    if (b"PUBLIC KEY-----" in key and b"PRIVATE KEY-----" not in key) or key.startswith(b"ssh-"):
        raise ConfigError(f"`key` is a public key, which is no secret. {_KEY_HINT}")
    # An editor's line ends must not give one machine another order.
    text = b"".join(key.removeprefix(b"\xef\xbb\xbf").split())
    secret = text if text.isascii() and text.decode().isprintable() else key
    if not _MIN_KEY_BYTES <= len(secret) <= _MAX_KEY_BYTES:
        raise ConfigError(
            f"`key` must have from {_MIN_KEY_BYTES} bytes to {_MAX_KEY_BYTES >> 10} KiB. {_KEY_HINT}"
        )
    return bytes(secret)
