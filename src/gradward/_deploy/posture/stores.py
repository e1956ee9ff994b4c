"""Who can write to the store through which the ranks find each other."""

import os
import re
import stat
from pathlib import Path

from gradward._deploy.posture.addresses import is_remote, is_wildcard, shown
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.flags import count
from gradward._deploy.posture.survey import UNKNOWN, Launch, Setting, Survey, in_tests, quoted
from gradward._deploy.posture.walk import HAS_MODES, NO_MODES

_CLOSED_PORTS = {29400, 29500, *range(32768, 61000)}  # By the firewall that `gradward wireguard` writes.
_PUBLIC = re.compile(r"/(tmp|var/tmp|dev/shm)/[^/]*")
_OPEN = "asks for no password, and listens on every interface"


def settle_launches(survey: Survey) -> None:
    """Leaves the ways in which the job is started, each with all that is known of it."""
    launches = [
        launch
        for launch in survey.launches
        if not in_tests(launch.place.file) and not (launch.implied and launch.place.file in survey.sourced)
    ]
    for store in survey.stores:
        if store.value.startswith("tcp://"):
            launches.append(Launch(store.place, store=store, implied=True))
    inherited = {"MASTER_ADDR", "WORLD_SIZE"} & survey.environment.keys()
    if survey.groups and (not launches or (inherited and all(each.place.file for each in launches))):
        launches.append(Launch(survey.groups[0].place, implied=True))
    for launch in launches:
        launch.variables = survey.environment | launch.variables
        launch.store = (
            launch.store or launch.variables.get("PET_MASTER_ADDR") or launch.variables.get("MASTER_ADDR")
        )
        if launch.implied:
            launch.total = launch.total or count(launch.value("WORLD_SIZE"))
            launch.nodes = launch.nodes or count(launch.value("PET_NNODES") or launch.value("SLURM_NNODES"))
        if (
            launch.nodes is None
            and launch.store
            and not launch.store.value.startswith(("file:", "none", "env:"))
        ):
            launch.spread |= is_remote(launch.store.value)
    survey.launches = launches


def check_stores(survey: Survey) -> None:
    stores = [*survey.stores, *(launch.store for launch in survey.launches if launch.store)]
    for store in stores:
        if store.value.startswith("file://"):
            _check_file(survey, store)
    only_files = survey.stores and all(store.value.startswith("file://") for store in survey.stores)
    quiet: list[tuple[Place, str]] = []
    for launch in survey.launches:
        address = launch.store.value if launch.store else ""
        if (
            address.startswith(("file://", "none"))
            or launch.backend == "mpi"
            or (only_files and not launch.torchrun)
        ):
            continue
        place = launch.store.place if launch.store and launch.store.place.file else launch.place
        name = f"The store at {shown(address)}" if address.strip(UNKNOWN) else "The store"
        if launch.place in survey.fenced:
            quiet.append((place, f"{name} {_OPEN}. Only the network policy guards it."))
        elif _behind_firewall(launch, address):
            quiet.append((place, f"{name} {_OPEN}. Only the tunnel's firewall guards it."))
        elif launch.leaves_machine or is_wildcard(address):
            survey.add(
                "open-store", "high", place, f"{name} {_OPEN}: whoever reaches it can take over the job."
            )
        else:
            quiet.append((place, f"{name} {_OPEN}, even when all ranks are on one machine."))
    for place, message in quiet[:1]:
        survey.add("open-store", "low", place, message)


def _behind_firewall(launch: Launch, address: str) -> bool:
    port = count(address.rpartition(":")[2]) or count(launch.value("MASTER_PORT")) or 29500
    return port in _CLOSED_PORTS and "gradward" in map(
        launch.value, ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    )


def _check_file(survey: Survey, store: Setting) -> None:
    text = store.value.removeprefix("file://").partition("?")[0].replace("\0", UNKNOWN)
    path, what = Path(os.path.normpath(survey.root / text)), f"The permissions of the store {quoted(text)}"
    if UNKNOWN in str(path.parent) or text.startswith(UNKNOWN):
        survey.skip(what, "its folder is known only when the job runs")
        return
    if not HAS_MODES:
        survey.skip(what, NO_MODES)
        return
    # Whoever can write to the nearest folder that exists can make the rest first.
    nearest = next(each for each in path.parents if os.path.exists(each))
    modes = [os.stat(each).st_mode for each in (path, nearest) if os.path.exists(each)]
    if _PUBLIC.fullmatch(str(path)) or any(mode & stat.S_IWOTH for mode in modes):
        message = f"Any user can create or change {quoted(text)}, and so redirect the ranks."
        survey.add("writable-store", "high", store.place, message)
    elif nearest != path.parent:
        survey.skip(what, "its folder is not on this machine")
    elif any(mode & stat.S_IWGRP for mode in modes):
        message = f"The group's other users can create or change {quoted(text)}, and so redirect the ranks."
        survey.add("writable-store", "medium", store.place, message)
