"""`gradward serve` for a supervisor: python -m serve JOB.TOML

The command exits with 0 also when it is stopped half way, and Kubernetes would take that for a finished Job.
This exits with 0 only once the job has made all its steps, and with 3 if it has to be started again.
"""

import contextlib
import runpy
import sys


class Watched:
    """Passes everything on, and notes whether the result says that the job is finished."""

    def __init__(self, stream):
        self.stream, self.finished = stream, False

    def write(self, text):
        self.finished |= '"finished": true' in text
        return self.stream.write(text)

    def __getattr__(self, name):
        return getattr(self.stream, name)


if __name__ == "__main__":
    sys.argv = ["gradward", "serve", *sys.argv[1:], "--json"]
    with contextlib.redirect_stdout(Watched(sys.stdout)) as output:
        try:
            runpy.run_module("gradward", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    sys.exit(0 if output.finished else 3)
