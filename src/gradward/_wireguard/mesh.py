"""The folder of a mesh. Whatever else changes in the list, a host keeps its key and its tunnel address."""

import contextlib
import ipaddress
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from gradward._errors import ConfigError
from gradward._files import write_atomically
from gradward._text import printable
from gradward._wireguard import keys
from gradward._wireguard.files import KEY, Peer, files_of
from gradward._wireguard.hosts import Host

VERSION = 1
DEFAULT_SUBNET = "10.74.20.0/22"
RECORD = "_mesh.json"  # No host's name starts like that.

_Known = Mapping[str, tuple[IPv4Address, str]]


@dataclass(frozen=True)
class Mesh:
    subnet: IPv4Network
    peers: tuple[Peer, ...]
    new_keys: tuple[str, ...]  # The hosts that are new, or whose key is.
    retired: Mapping[str, str]  # The public keys that are no longer let in, by their host's name.


def write_mesh(hosts: Sequence[Host], folder: Path, subnet: str | None = None) -> Mesh:
    """Everything is checked before anything is written. If writing fails, the same call completes it."""
    try:
        recorded, known = _read_record(folder / RECORD)
        network = _subnet(subnet or recorded, hosts)
        held = {host.name: keys.public_of(folder / host.name / KEY) for host in hosts}
        recalled = {name: public for name, (_, public) in known.items()}
        chosen = {host.name: host.public_key or held[host.name] or recalled.get(host.name) for host in hosts}
        _refuse_shared(chosen)

        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A stale key must not be copied over the one that a host has made, or serve a host that comes back.
        stale = {name for name, public in held.items() if public not in (None, chosen[name])}
        for name in stale | (known.keys() - chosen.keys()):
            _set_aside(folder, name)
        addresses, peers = _addresses(hosts, known, network), []
        for host in hosts:
            (folder / host.name).mkdir(mode=0o700, exist_ok=True)
            public = chosen[host.name] or keys.make(folder / host.name / KEY)
            peers.append(Peer(host, addresses[host.name], public))
        for peer in peers:
            for name, text in files_of(peer, peers, network).items():
                write_atomically(folder / peer.host.name / name, text.encode())
        _write_record(folder / RECORD, network, peers)
    except OSError as error:
        raise ConfigError(
            f"Cannot use {printable(error.filename or folder)}: {error.strerror}. Give a folder that you can "
            "write."
        ) from None
    in_use = {peer.public_key for peer in peers}
    return Mesh(
        network,
        tuple(peers),
        tuple(peer.host.name for peer in peers if peer.public_key != recalled.get(peer.host.name)),
        {name: public for name, public in recalled.items() if public not in in_use},
    )


def _subnet(text: str, hosts: Sequence[Host]) -> IPv4Network:
    try:
        network = IPv4Network(text.strip())
    except ValueError:
        network = None
    private = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16")
    if network is None or not any(network.subnet_of(IPv4Network(each)) for each in private):
        raise ConfigError(
            f"--subnet must be a private IPv4 network, such as {DEFAULT_SUBNET}, not {text[:80]!a}."
        )
    if network.num_addresses - 2 < len(hosts):
        raise ConfigError(f"{network} is too small for {len(hosts):,} hosts. Give a larger --subnet.")
    for host in hosts:
        with contextlib.suppress(ipaddress.AddressValueError):
            if IPv4Address(host.address) in network:
                raise ConfigError(
                    f"{host.address} lies in the tunnel's own subnet, {network}. Give a --subnet that none "
                    "of the hosts' networks uses."
                )
    return network


def _refuse_shared(chosen: Mapping[str, str | None]) -> None:
    owners: dict[str, str] = {}
    for name, public in chosen.items():
        if public and (other := owners.setdefault(public, name)) != name:
            raise ConfigError(
                f"{other} and {name} have the same key, so either could pass for the other. Give one of them "
                "a new public key in the list, or remove its copied folder."
            )


def _addresses(hosts: Sequence[Host], known: _Known, network: IPv4Network) -> dict[str, IPv4Address]:
    inside = range(int(network.network_address) + 1, int(network.broadcast_address))
    kept = {h.name: known[h.name][0] for h in hosts if h.name in known and int(known[h.name][0]) in inside}
    free = itertools.filterfalse(set(kept.values()).__contains__, network.hosts())
    return {host.name: kept.get(host.name) or next(free) for host in hosts}


def _set_aside(folder: Path, name: str) -> None:
    # By the listing, so that a name from the record can be no path.
    if name in os.listdir(folder):
        places = (folder / f"_retired-{name}-{number}" for number in itertools.count(1))
        (folder / name).rename(next(place for place in places if not os.path.lexists(place)))


def _read_record(path: Path) -> tuple[str, _Known]:
    if not os.path.lexists(path):
        return DEFAULT_SUBNET, {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        record = json.loads(path.read_bytes() if path.is_file() else "")
        if record["version"] == VERSION:
            known = {n: (IPv4Address(h["address"]), h["public_key"]) for n, h in record["hosts"].items()}
            distinct = len({address for address, _ in known.values()}) == len(known)
            if distinct and all(keys.is_key(public) for _, public in known.values()):
                return str(IPv4Network(record["subnet"])), known
    raise ConfigError(
        f"{printable(path)} is damaged, or not of version {VERSION}. Restore it, or upgrade gradward. If you "
        "move it away, the keys in the folder are kept and the tunnel's addresses are dealt anew."
    )


def _write_record(path: Path, network: IPv4Network, peers: Sequence[Peer]) -> None:
    hosts = {peer.host.name: {"address": str(peer.address), "public_key": peer.public_key} for peer in peers}
    record = {"version": VERSION, "subnet": str(network), "hosts": hosts}
    write_atomically(path, json.dumps(record, indent=2).encode() + b"\n")
