import contextlib
import os

import pytest

from tests.commands import Forked
from tests.ports import free_port
from tests.server.jobs import Site

FACTORY = """
import torch

def make():
    model = torch.nn.Linear(8, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
"""


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def start():
    """Starts `python -m module`, and sees that it ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(module, *arguments, cwd, prepare=None):
            process = Forked(module, arguments, dict(os.environ), cwd, prepare)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def serve(site, start):
    site.address = f"127.0.0.1:{free_port()}"

    def serve(lr=0.1, options=("--json",), **settings):
        (site.folder / "job.py").write_text(FACTORY.replace("lr=0.1", f"lr={lr}"))
        return start("gradward", "serve", site.write(**settings), *options, cwd=site.folder)

    return serve
