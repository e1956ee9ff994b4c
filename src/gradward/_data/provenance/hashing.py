"""SHA-256 of many files, on all cores.

A small file costs mostly Python's time, so batches of those go to processes. A large one is hashed without
the GIL, so those go to threads.
"""

import hashlib
import io
import itertools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gradward._base.errors import GradwardError
from gradward._base.files import NO_FOLLOW, NO_WAIT

HashProgress = Callable[[int, int], None]  # Files done, and files in all.

_BATCH = 2000
_BLOCK = 256 << 10
_MAX_WORKERS = 16
# The walk saw a regular file, but a pipe or a link may have taken its place since.
_FLAGS = os.O_RDONLY | NO_WAIT | NO_FOLLOW


@dataclass
class HashResult:
    """The digests of many files, and why any could not be hashed.

    `digests` are in hex, in the order of the paths. One is empty if `failures` has its position.
    """

    digests: list[str] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    size: int = 0


def hash_files(paths: Iterable[str], progress: HashProgress | None = None) -> HashResult:
    result, all_paths = HashResult(), list[str]()

    def batches() -> Iterator[list[str]]:
        remaining = iter(paths)
        while batch := list(itertools.islice(remaining, _BATCH)):
            all_paths.extend(batch)
            yield batch

    done, report = 0, progress or (lambda done, total: None)
    for digests, size in _hash_batches(batches()):
        result.digests += digests
        result.size += size
        report(done := done + len(digests) - digests.count(""), len(all_paths))
    left = [at for at, digest in enumerate(result.digests) if not digest]
    stop = threading.Event()
    threads = ThreadPoolExecutor(_cores())
    try:
        outcomes = threads.map(lambda at: _hash_file(all_paths[at], stop), left)
        for at, outcome in zip(left, outcomes, strict=True):
            if isinstance(outcome, str):
                result.failures[at] = outcome
            else:
                result.digests[at] = outcome[0]
                result.size += outcome[1]
            report(done := done + 1, len(all_paths))
    finally:
        stop.set()  # Lets Ctrl-C end the threads in the middle of a large file.
        threads.shutdown(cancel_futures=True)
    return result


def _cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _MAX_WORKERS)


def _hash_batches(batches: Iterator[list[str]]) -> Iterator[tuple[list[str], int]]:
    first = list(itertools.islice(batches, 2))
    batches = itertools.chain(first, batches)
    if len(first) < 2 or _cores() == 1:
        yield from map(_hash_small_files, batches)
        return
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    try:
        pool = ProcessPoolExecutor(_cores(), multiprocessing.get_context("fork"), _exit_with_parent)
    # A container without /dev/shm has no semaphores, and Windows cannot fork.
    except (OSError, NotImplementedError, ValueError):
        yield from map(_hash_small_files, batches)
        return
    try:
        yield from pool.map(_hash_small_files, batches)
    except BrokenProcessPool:
        raise GradwardError("A process that was hashing files was killed. Run the command again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _exit_with_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it does."""
    import multiprocessing
    import signal

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _hash_small_files(paths: list[str]) -> tuple[list[str], int]:
    """The fast path, at five system calls a file. One that is large, odd or being written is skipped."""
    buffer = memoryview(bytearray(_BLOCK))
    digests, total = [], 0
    # File times come from a coarser clock, which lags by up to a tick.
    started = time.time() - 0.02
    for path in paths:
        digest = ""
        try:
            file = os.open(path, _FLAGS)
            try:
                size = io.FileIO(file, closefd=False).readinto(buffer) or 0
                status = os.fstat(file)
            finally:
                os.close(file)
            changed = max(status.st_ctime, status.st_mtime)  # On Windows, the first is when it was made.
            if size == status.st_size and changed < started and stat.S_ISREG(status.st_mode):
                digest = hashlib.sha256(buffer[:size]).hexdigest()
                total += size
        except OSError:
            pass
        digests.append(digest)
    return digests, total


def _hash_file(path: str, stop: threading.Event) -> tuple[str, int] | str:
    """The digest and the size, or why there are none."""
    try:
        with open(os.open(path, _FLAGS), "rb", buffering=0) as file:
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode):
                return "It is no longer a regular file."
            digest, size = hashlib.sha256(), 0
            buffer = memoryview(bytearray(min(before.st_size + 1, _BLOCK)))
            while size <= before.st_size and not stop.is_set() and (count := file.readinto(buffer)):
                digest.update(buffer[:count])
                size += count
            if size != before.st_size or _file_version(before) != _file_version(os.stat(path)):
                return "It changed while it was read. Stop whatever writes to it."
            return digest.hexdigest(), size
    except OSError as error:
        return f"It cannot be read: {error.strerror}."


def _file_version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
