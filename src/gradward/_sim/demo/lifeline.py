"""Ends the demo's processes when the command does, even if it is killed outright.

Their standard input is a pipe that only the command holds open, and never writes to. The kernel closes it
however the command ends, so no signal has to be caught or passed on.
"""

import os
import threading
from collections.abc import Callable


def when_cut(action: Callable[[], object]) -> threading.Thread:
    """Run `action` on a thread of its own once the command has gone, or has let go."""

    def watch() -> None:
        try:
            os.read(0, 1)
        finally:
            action()

    thread = threading.Thread(target=watch, name="gradward-lifeline", daemon=True)
    thread.start()
    return thread
