"""Checks a job's network exposure: the channels between its ranks, and its rendezvous store."""

import functools
import importlib.util
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradward._deploy.checker.addresses import is_local, is_wildcard, redacted
from gradward._deploy.checker.config.shell import parse_count
from gradward._deploy.checker.context import UNKNOWN, CheckContext, Launch, Setting, shortened
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.sources import HAS_MODES, NO_MODES

_TUNNEL = re.compile(r"gradward|(wg|tailscale)[\w-]*")
_TLS = "GLOO_DEVICE_TRANSPORT_TCP_TLS"
_BACKENDS = ("nccl", "gloo", "mpi")
_CHANNELS = {
    "NCCL over TCP": "NCCL has no TLS. TCP's checksum catches accidents only.",
    "NCCL over RDMA": "RDMA goes round the kernel, and so round firewalls and tunnels. Its CRC has no key.",
    "Gloo": "",
    "MPI": "MPI's standard has no encryption, and its launcher's login covers only the start.",
}
_GLOO = {
    True: "The installed torch has Gloo's TLS, which GLOO_DEVICE_TRANSPORT=TCP_TLS turns on.",
    False: "The installed torch was built without Gloo's TLS.",
    None: "Whether the installed torch has Gloo's TLS could not be found out.",
}
_CHUNK = 1 << 20

_CLOSED_PORTS = {29400, 29500, *range(32768, 61000)}  # By the firewall that `gradward wireguard` writes.
_PUBLIC = re.compile(r"/(tmp|var/tmp|dev/shm)/[^/]*")
_OPEN = "asks for no password, and listens on every interface"


@functools.cache
def gloo_has_tls() -> bool | None:
    """Whether the installed torch was compiled with that transport. None if its library is not found."""
    spec = importlib.util.find_spec("torch")
    folders = spec.submodule_search_locations if spec else None
    for library in (each for folder in folders or () for each in Path(folder, "lib").glob("*torch_cpu.*")):
        if library.suffix != ".lib":
            return built_with_tls(library)
    return None


def built_with_tls(library: Path) -> bool | None:
    """Whether the library holds the name of a variable that only Gloo's TLS transport reads.

    Torch reads its transport once in a process, so asking torch would need a new process, and seconds.
    """
    mark, tail = f"{_TLS}_PKEY".encode(), b""
    try:
        with library.open("rb") as file:
            while chunk := file.read(_CHUNK):
                if mark in chunk or mark in tail + chunk[: len(mark)]:
                    return True
                tail = chunk[-len(mark) :]
    except OSError:
        return None
    return False


def check_channels(context: CheckContext) -> list[dict[str, Any]]:
    """Return the report's table of channels. One is safe only if it is so in every launch that uses it."""
    multi_node = [launch for launch in context.launches if launch.leaves_machine]
    unknown = [launch for launch in context.launches if launch.nodes is None and not _on_loopback(launch)]
    for launch in multi_node or unknown[:1]:
        if plaintext := [
            channel for channel in _channels_of(context, launch) if not _protection(channel, launch)
        ]:
            names = " and ".join([", ".join(plaintext[:-1]), plaintext[-1]] if plaintext[1:] else plaintext)
            when = "The job spans machines" if multi_node else "If the job spans machines"
            message = (
                f"{when}{', and' if multi_node else ','} anyone on their network can read and alter {names}."
            )
            context.add("plaintext-channel", "medium" if multi_node else "low", launch.location, message)
    for launch in context.launches:
        if launch.value("GLOO_DEVICE_TRANSPORT") == "TCP_TLS" and not _has_tls(launch):
            why = "It needs a key, a certificate and a CA." if gloo_has_tls() else _GLOO[gloo_has_tls()]
            location = launch.variables["GLOO_DEVICE_TRANSPORT"].location
            fix = (
                f"Set {_TLS}_PKEY, _CERT and _CA_FILE with a torch that has it, or use `gradward wireguard`."
            )
            context.add(
                "plaintext-channel", "medium", location, f"Gloo's TLS is asked for in vain. {why}", fix
            )

    rows = []
    for channel, note in _CHANNELS.items():
        users = [
            launch for launch in multi_node or context.launches if channel in _channels_of(context, launch)
        ]
        protections = [_protection(channel, launch) for launch in users]
        safe = bool(protections) and all(protections)
        rows.append(
            _row(channel, bool(users), safe, protections[0] if safe else note or _GLOO[gloo_has_tls()])
        )
    served = context.connects or any(each.topology == "server" for each in context.guards)
    return [*rows, _row("gradward's server", served, True, "Mutual TLS, with no plaintext mode.")]


def _on_loopback(launch: Launch) -> bool:
    return launch.store is not None and is_local(launch.store.value)


def _row(channel: str, used: bool, safe: bool, note: str) -> dict[str, Any]:
    properties = dict.fromkeys(("encrypted", "authenticated", "integrity_checked"), safe)
    return {"channel": channel, "used": used, **properties, "note": note}


def _channels_of(context: CheckContext, launch: Launch) -> Iterator[str]:
    backends: set[str] = set()
    for named in (
        [launch.backend] if launch.backend else [group.value for group in context.process_groups] or [""]
    ):
        # Where none is named, torch chooses between two by the device.
        backends.update([backend for backend in _BACKENDS if backend in named] or ["nccl", "gloo"])
    if "nccl" in backends:
        yield "NCCL over TCP"
        plugin = launch.value("FI_PROVIDER") or launch.value("NCCL_NET_PLUGIN") not in ("", "none")
        if launch.value("NCCL_NET").lower() != "socket" and (
            plugin or launch.value("NCCL_IB_DISABLE") != "1"
        ):
            yield "NCCL over RDMA"
    yield from (channel for channel in ("Gloo", "MPI") if channel.lower() in backends)


def _protection(channel: str, launch: Launch) -> str:
    """A sentence on what encrypts the channel, or "" if nothing does."""
    if channel == "Gloo" and _has_tls(launch):
        return "Gloo's own TLS, with certificates at both ends. It does not cover the store."
    variable = {"Gloo": "GLOO_SOCKET_IFNAME", "NCCL over TCP": "NCCL_SOCKET_IFNAME"}.get(channel)
    if variable and all(map(_TUNNEL.fullmatch, launch.value(variable).removeprefix("=").split(","))):
        return f"By WireGuard, if the interface {launch.value(variable)} is what its name says."
    return ""


def _has_tls(launch: Launch) -> bool:
    trusts = launch.value(f"{_TLS}_CA_FILE") or launch.value(f"{_TLS}_CA_PATH")
    given = trusts and launch.value(f"{_TLS}_PKEY") and launch.value(f"{_TLS}_CERT")
    return bool(launch.value("GLOO_DEVICE_TRANSPORT") == "TCP_TLS" and given and gloo_has_tls())


def check_stores(context: CheckContext) -> None:
    """Report rendezvous stores that other machines can reach, or that other users can write."""
    stores = [*context.stores, *(launch.store for launch in context.launches if launch.store)]
    for store in stores:
        if store.value.startswith("file://"):
            _check_file_store(context, store)
    only_files = context.stores and all(store.value.startswith("file://") for store in context.stores)
    minor: list[tuple[Location, str]] = []
    for launch in context.launches:
        address = launch.store.value if launch.store else ""
        if (
            address.startswith(("file://", "none"))
            or launch.backend == "mpi"
            or (only_files and not launch.torchrun)
        ):
            continue
        location = launch.store.location if launch.store and launch.store.location.file else launch.location
        name = f"The store at {redacted(address)}" if address.strip(UNKNOWN) else "The store"
        if launch.location in context.behind_policy:
            minor.append((location, f"{name} {_OPEN}. Only the network policy guards it."))
        elif _behind_firewall(launch, address):
            minor.append((location, f"{name} {_OPEN}. Only the tunnel's firewall guards it."))
        elif launch.leaves_machine or is_wildcard(address):
            context.add(
                "open-store", "high", location, f"{name} {_OPEN}: whoever reaches it can take over the job."
            )
        else:
            minor.append((location, f"{name} {_OPEN}, even when all ranks are on one machine."))
    for location, message in minor[:1]:
        context.add("open-store", "low", location, message)


def _behind_firewall(launch: Launch, address: str) -> bool:
    port = parse_count(address.rpartition(":")[2]) or parse_count(launch.value("MASTER_PORT")) or 29500
    return port in _CLOSED_PORTS and "gradward" in map(
        launch.value, ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    )


def _check_file_store(context: CheckContext, store: Setting) -> None:
    text = store.value.removeprefix("file://").partition("?")[0].replace("\0", UNKNOWN)
    path, what = (
        Path(os.path.normpath(context.root / text)),
        f"The permissions of the store {shortened(text)}",
    )
    if UNKNOWN in str(path.parent) or text.startswith(UNKNOWN):
        context.skip(what, "its folder is known only when the job runs")
        return
    if not HAS_MODES:
        context.skip(what, NO_MODES)
        return
    # Whoever can write to the nearest folder that exists can make the rest first.
    nearest = next(each for each in path.parents if os.path.exists(each))
    modes = [os.stat(each).st_mode for each in (path, nearest) if os.path.exists(each)]
    if _PUBLIC.fullmatch(str(path)) or any(mode & stat.S_IWOTH for mode in modes):
        message = f"Any user can create or change {shortened(text)}, and so redirect the ranks."
        context.add("writable-store", "high", store.location, message)
    elif nearest != path.parent:
        context.skip(what, "its folder is not on this machine")
    elif any(mode & stat.S_IWGRP for mode in modes):
        message = (
            f"The group's other users can create or change {shortened(text)}, and so redirect the ranks."
        )
        context.add("writable-store", "medium", store.location, message)
