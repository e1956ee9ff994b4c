"""Real tunnels between hosts in network namespaces, from what `gradward wireguard` wrote."""

import contextlib
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.distributed.liveness.hosts import entering

_HAND_OVER = """
import socket, sys
back, *kind = map(int, sys.argv[1:])
made = socket.socket(*kind)
socket.send_fds(socket.socket(fileno=back), [b"."], [made.fileno()])
"""


@contextlib.contextmanager
def tunnel(keeper, host, folder):
    """Yields a function that runs a line of shell among the host's files, which must succeed."""
    script = Path(__file__).with_name("tunnel.sh")
    command = [*entering(keeper, host), "unshare", "--mount", "bash", script, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stderr=log, **pipes)

        def expect(line):
            answer = select.select([process.stdout], [], [], 60)[0] and process.stdout.readline()
            assert answer == f"{line}\n", os.pread(log.fileno(), 1 << 20, 0).decode()

        def run(command):
            print(command, file=process.stdin, flush=True)
            expect(0)

        try:
            expect("ready")
            yield run
        finally:
            process.stdin.close()
            process.stdout.close()
            process.wait(60)


def variables(folder):
    """What sourcing the host's gradward.env sets."""
    return dict(re.findall(r"^export (\w+)=([\w.=]+)$", (folder / "gradward.env").read_text(), re.MULTILINE))


def run_on(keeper, host, *command, **options):
    return subprocess.run([*entering(keeper, host), *map(str, command)], timeout=60, **options)


def socket_on(keeper, host, family=socket.AF_INET, kind=socket.SOCK_STREAM):
    """A socket of that host's, for use in this process."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        numbers = theirs.fileno(), int(family), int(kind)
        run_on(
            keeper, host, sys.executable, "-IS", "-c", _HAND_OVER, *numbers, pass_fds=numbers[:1], check=True
        )
        return socket.socket(family, kind, 0, socket.recv_fds(ours, 1, 1)[1][0])
