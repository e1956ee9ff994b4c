"""Runs a container's command with its mounts, on a read-only root, as its user and with no capability.

This is no engine: there is no image, cgroup or seccomp filter, and Python comes from this environment.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import gradward
from tests.commands import Forked
from tests.deploy.manifests import instructions, job_files
from tests.distributed.liveness.hosts import move_to

_NEW_MOUNTS, _NEW_USERS, _CAPABILITIES_V3 = 0x20000, 0x10000000, 0x20080522
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sys.prefix, Path(gradward.__file__).parents[1])


def start(container, keeper, host, scratch, server):
    """`server` is the name that the first host has in the containers' DNS."""
    command = container.command
    module, *arguments = command[2:] if command[:2] == ["python", "-m"] else command
    enter = partial(_enter, container, keeper, host, Path(tempfile.mkdtemp(dir=scratch)), server)
    return Forked(module, arguments, container.variables, prepare=enter)


def _enter(container, keeper, host, root, server):
    (start_in,) = instructions("WORKDIR")
    move_to(keeper, host)
    _call("unshare", _NEW_MOUNTS)
    _mount("--make-rprivate", "/")
    _mount("-t", "tmpfs", "-o", "mode=0755", "root", root)
    for folder in "etc", "job", "dev", "proc":
        (root / folder).mkdir()
    (root / "etc/hosts").write_text(f"192.0.2.1 {server}\n")
    for file in job_files():
        shutil.copy(file, root / "job")
    system = {str(path): (Path(path), False) for path in _SYSTEM if os.path.exists(path)}
    for folder in "dev", "proc":
        _mount("--rbind", f"/{folder}", root / folder)
    for target, (source, writable) in sorted((system | container.mounts).items()):
        place = root / target.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        if not place.exists():
            place.touch() if source and source.is_file() else place.mkdir()
        if source is None:
            _mount("-t", "tmpfs", "-o", "noexec,nosuid,nodev", "empty", place)
        else:
            _mount("--bind", "-o", "rw" if writable else "ro", source, place)
    _mount("-o", "remount,bind,ro", root)

    _call("unshare", _NEW_USERS)
    mapping = f"{container.user} 0 1"
    for name, text in ("setgroups", "deny"), ("uid_map", mapping), ("gid_map", mapping):
        Path("/proc/self", name).write_text(text)
    os.chroot(root)
    os.chdir(start_in)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())
    assert os.getuid() == container.user != 0
    assert not os.access(".", os.W_OK)
    sys.path.insert(0, container.variables["PYTHONPATH"])
    torch.seed()  # As a new process would have.


def _mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True, timeout=60)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), name)
