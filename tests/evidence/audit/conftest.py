import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def python():
    """Starts a script in a new interpreter, which does not outlive the test."""
    children = []

    def start(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.append(subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
