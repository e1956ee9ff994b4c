"""What keeps the suite quick and repeatable: the files' order, the scheduler, a small heap, and seeds."""

import contextlib
import gc
import os
import random
import sys

import pytest

TRAINERS = "tests/distributed/trainers/"
# Started first, so that no worker is left with a long file at the end. The first one mostly waits, and the
# second can use the cores that it leaves.
LONGEST = (
    "tests/distributed/liveness/test_lost_ranks.py",
    TRAINERS,
    "tests/sim/demo/test_processes.py",
    "tests/distributed/jobs/",
    "tests/distributed/native/",
    "tests/distributed/liveness/",
    "tests/test_",
    "tests/core/detection/",
    "tests/server/",
    "tests/deploy/",
    "tests/evidence/",
    "tests/data/screening/",
    "tests/data/scanner/",
    "tests/data/readers/",
)


def pytest_configure():
    """With more ranks than cores, threads that interrupt each other on waking waste much of their time."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave half a million objects, which the collector and `protect` would search every time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaks.


def pytest_collection_modifyitems(items):
    def place(item):
        return next((at for at, start in enumerate(LONGEST) if item.nodeid.startswith(start)), len(LONGEST))

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not sys.modules["torch"].cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Under `--dist loadfile` the trainers' tests count as one file, so that one worker imports them."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return TRAINERS if nodeid.startswith(TRAINERS) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(autouse=True)
def _the_same_random_numbers():
    """Or a model's first weights would depend on the run, and on which tests its process had before."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _garbage_stays_with_its_file():
    """Or its sockets and threads linger, and its warnings fail a test in some later file."""
    gc.collect()
    gc.freeze()  # What earlier files have imported would be searched again by every job.
    yield
    gc.collect()
