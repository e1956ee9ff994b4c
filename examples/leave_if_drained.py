"""Runs a training script under torchrun, and takes this node out of the job if gradward has listed it.

torchrun --max-restarts 3 ... examples/leave_if_drained.py DRAIN_DIR train.py [ARGUMENTS]

It signals its parent, so torchrun must start it directly. docs/recovery.md#launchers has the whole command.
"""

import os
import runpy
import signal
import socket
import sys
from pathlib import Path


def main() -> None:
    if len(sys.argv) < 3 or "TORCHELASTIC_RUN_ID" not in os.environ:
        sys.exit(__doc__)
    _, folder, *sys.argv = sys.argv
    machine = os.environ.get("GRADWARD_MACHINE", "").strip() or socket.gethostname()
    entry, torchrun = Path(folder, machine.partition("/")[0]).absolute(), os.getppid()
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))  # as `python train.py` would
    try:
        if entry.exists():
            sys.exit(f"This host is listed in {folder}.")
        # gradward: ignore[executed-file] like python itself, it runs the script on its command line
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        finished = isinstance(error, SystemExit) and not error.code
        if entry.exists() and not finished and os.getppid() == torchrun:
            # Only a signal makes torchrun leave without closing the rendezvous for all other nodes.
            os.kill(torchrun, signal.SIGTERM)
        raise


if __name__ == "__main__":
    main()
