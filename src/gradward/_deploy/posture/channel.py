"""Whether what the ranks send each other is encrypted, authenticated and checked."""

import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradward._deploy.posture.addresses import is_local
from gradward._deploy.posture.survey import Launch, Survey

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
    """Only the code that makes a TLS device names this variable.

    Torch reads its transport once in a process, so asking it would take a new one, and seconds.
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


def check_channels(survey: Survey) -> list[dict[str, Any]]:
    """One row for each channel. It counts as safe only if it is so in every launch that matters."""
    spread = [launch for launch in survey.launches if launch.leaves_machine]
    unknown = [launch for launch in survey.launches if launch.nodes is None and not _on_loopback(launch)]
    for launch in spread or unknown[:1]:
        if bare := [channel for channel in _used(survey, launch) if not _cover(channel, launch)]:
            names = " and ".join([", ".join(bare[:-1]), bare[-1]] if bare[1:] else bare)
            when = "The job spans machines" if spread else "If the job spans machines"
            message = (
                f"{when}{', and' if spread else ','} anyone on their network can read and alter {names}."
            )
            survey.add("plaintext-channel", "medium" if spread else "low", launch.place, message)
    for launch in survey.launches:
        if launch.value("GLOO_DEVICE_TRANSPORT") == "TCP_TLS" and not _has_tls(launch):
            why = "It needs a key, a certificate and a CA." if gloo_has_tls() else _GLOO[gloo_has_tls()]
            place = launch.variables["GLOO_DEVICE_TRANSPORT"].place
            fix = (
                f"Set {_TLS}_PKEY, _CERT and _CA_FILE with a torch that has it, or use `gradward wireguard`."
            )
            survey.add("plaintext-channel", "medium", place, f"Gloo's TLS is asked for in vain. {why}", fix)

    rows = []
    for channel, note in _CHANNELS.items():
        users = [launch for launch in spread or survey.launches if channel in _used(survey, launch)]
        covers = [_cover(channel, launch) for launch in users]
        safe = bool(covers) and all(covers)
        rows.append(_row(channel, bool(users), safe, covers[0] if safe else note or _GLOO[gloo_has_tls()]))
    served = survey.connects or any(each.topology == "server" for each in survey.defences)
    return [*rows, _row("gradward's server", served, True, "Mutual TLS, with no plaintext mode.")]


def _on_loopback(launch: Launch) -> bool:
    return launch.store is not None and is_local(launch.store.value)


def _row(channel: str, used: bool, safe: bool, note: str) -> dict[str, Any]:
    properties = dict.fromkeys(("encrypted", "authenticated", "integrity_checked"), safe)
    return {"channel": channel, "used": used, **properties, "note": note}


def _used(survey: Survey, launch: Launch) -> Iterator[str]:
    backends: set[str] = set()
    for named in [launch.backend] if launch.backend else [group.value for group in survey.groups] or [""]:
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


def _cover(channel: str, launch: Launch) -> str:
    """What protects it, if anything does."""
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
