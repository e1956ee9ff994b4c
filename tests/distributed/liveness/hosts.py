"""Several hosts on one machine, each a network namespace with a host name of its own."""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
from functools import partial
from pathlib import Path

from tests.commands import launched, output_of
from tests.tools import need

_RENDEZVOUS = ("--nnodes=2", "--master-addr=192.0.2.1", "--master-port=29500")
_CLONE_NEWUTS = 0x04000000


def torchrun_on_two_hosts(hosts, *arguments, **variables):
    """The output of both launchers, which must succeed."""
    with wired(hosts) as keeper, contextlib.ExitStack() as stack:
        launchers = []
        for node, host in enumerate(hosts):
            options = f"--node-rank={node}", *_RENDEZVOUS, *arguments
            move = partial(move_to, keeper, host)
            launchers.append(
                stack.enter_context(launched(*options, prepare=move, GLOO_SOCKET_IFNAME="wire", **variables))
            )
        return "".join(map(output_of, launchers))


@contextlib.contextmanager
def wired(hosts):
    """Yields the folder in /proc of the process that keeps the namespaces."""
    need("ip")
    command = ["bash", Path(__file__).with_name("hosts.sh"), *hosts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        try:
            assert select.select([keeper.stdout], [], [], 60)[0], "The hosts were not ready in time."
            assert keeper.stdout.readline() == "ready\n", "The hosts could not be made: see standard error."
            yield Path("/proc", str(keeper.pid))
        finally:
            keeper.kill()


def move_to(keeper, host):
    """As `ip netns exec` and `unshare --uts` would, but with no exec, which would lose the imports."""
    if os.geteuid() != 0:
        _enter(keeper / "ns/user")
    _enter(keeper / "root/run/netns" / host)
    _call("unshare", _CLONE_NEWUTS)
    socket.sethostname(host)


def entering(keeper, host):
    """What to put before a command. With a `preexec_fn`, gRPC would wake in the child, and abort."""
    user = [f"--user={keeper / 'ns/user'}", "--preserve-credentials"] if os.geteuid() != 0 else []
    return ["nsenter", *user, f"--net={keeper / 'root/run/netns' / host}"]


def _enter(namespace):
    with namespace.open("rb") as file:
        _call("setns", file.fileno(), 0)


def _call(name, *arguments):
    """Python has these calls only from 3.12 on."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
