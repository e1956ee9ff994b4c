"""The process that starts the workers. The supervisor runs it with a plan and a private folder."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

from gradward._sim.demo.messages import MessageFile, on_command_exit
from gradward._sim.demo.plan import DemoPlan

_REAP_SECONDS = 2.0
_SWEEPS = 3


def main(plan: DemoPlan, scratch: Path) -> None:
    # The supervisor has made this process the leader of a new group, which the workers then join.
    group = os.getpid()
    watcher = on_command_exit(lambda: _end(group, scratch))
    messages = MessageFile(scratch)
    try:
        from gradward._sim.demo.agent import launch  # takes seconds, in which the command may be killed

        messages.send("end", exit_codes=list(launch(plan, scratch).items()))
    except Exception as error:
        traceback.print_exc()
        messages.send("crash", error=f"{type(error).__name__}: {error}")
    finally:
        watcher.join()  # the folder has to stay until the command has read the last message


def _end(group: int, scratch: Path) -> None:
    try:
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.kill()
        # Reap them here: in a container there may be no init to do it.
        for worker in workers:
            worker.join(_REAP_SECONDS)
    finally:
        for _ in range(_SWEEPS):  # the main thread may be writing there, about the workers' end
            shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main(DemoPlan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
