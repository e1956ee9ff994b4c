"""The system tools that some tests run, by their names in `.ci/packages`."""

import functools
import os
import subprocess
from pathlib import Path

PACKAGES = Path(__file__).parents[1] / ".ci" / "packages"


@functools.cache
def need(*tools):
    """Fails if one of them is missing. With INSTALL_TOOLS set, as under `make`, installs it first."""
    only_check = [] if os.environ.get("INSTALL_TOOLS") else ["--check"]
    done = subprocess.run([PACKAGES, *only_check, *tools], capture_output=True, text=True, timeout=230)
    assert done.returncode == 0, done.stdout + done.stderr
