"""Writes and updates the folder of a mesh. When the list changes, a host keeps its key and tunnel address."""

import contextlib
import hashlib
import ipaddress
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NamedTuple

from gradward._base.errors import ConfigError
from gradward._base.files import read_typed, write_atomically, write_new
from gradward._base.text import printable
from gradward._deploy.wireguard.files import CONFIGURATION, KEY, Peer, files_of, without_key
from gradward._deploy.wireguard.hosts import Host
from gradward._deploy.wireguard.keys import generate_key, is_key, public_key_of, read_private_key

VERSION = 2
DEFAULT_SUBNET = "10.74.20.0/22"
RECORD = "_mesh.json"  # No host's name starts like that.


class _Recorded(NamedTuple):
    """What the folder's record keeps of a host from one run to the next."""

    address: IPv4Address
    public_key: str
    digests: Mapping[str, str]  # Of its files, as they were written. Version 1 has none.


_Known = Mapping[str, _Recorded]


@dataclass(frozen=True)
class Mesh:
    """What `write_mesh` has written, and what has changed since its last run in that folder."""

    subnet: IPv4Network
    peers: tuple[Peer, ...]
    new_keys: tuple[str, ...]  # The hosts that are new, or whose key is.
    retired: Mapping[str, str]  # The public keys that are no longer let in, by their host's name.
    copies: tuple[Path, ...]  # Of replaced files that may have been edited.


def write_mesh(hosts: Sequence[Host], folder: Path, subnet: str | None = None) -> Mesh:
    """Everything is checked before anything is written. If writing fails, the same call completes it."""
    try:
        recorded, known = _read_record(folder / RECORD)
        network = _subnet(subnet or recorded, hosts)
        private = {host.name: key for host in hosts if (key := read_private_key(folder / host.name / KEY))}
        local_keys = {name: public_key_of(key) for name, key in private.items()}
        last_keys = {name: each.public_key for name, each in known.items()}
        chosen = {h.name: h.public_key or local_keys.get(h.name) or last_keys.get(h.name) for h in hosts}
        _refuse_shared(chosen)

        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True)
            write_atomically(folder / ".gitignore", b"# This folder holds private keys.\n*\n")
        # A stale key must not be copied over the one that a host has made, or serve a host that comes back.
        stale = {name for name, public in local_keys.items() if public != chosen[name]}
        for name in stale | (known.keys() - chosen.keys()):
            _retire(folder, name)
            private.pop(name, None)
        addresses, peers = _addresses(hosts, known, network), []
        for host in hosts:
            (folder / host.name).mkdir(mode=0o700, exist_ok=True)
            if not (public := chosen[host.name]):
                private[host.name] = generate_key(folder / host.name / KEY)
                public = public_key_of(private[host.name])
            peers.append(Peer(host, addresses[host.name], public))
        copies = _write_files(folder, network, peers, private, known)
    except OSError as error:
        raise ConfigError(
            f"Cannot use {printable(error.filename or folder)}: {error.strerror}. Give a folder that you can "
            "write."
        ) from None
    in_use = {peer.public_key for peer in peers}
    return Mesh(
        network,
        tuple(peers),
        tuple(peer.host.name for peer in peers if peer.public_key != last_keys.get(peer.host.name)),
        {name: public for name, public in last_keys.items() if public not in in_use},
        tuple(copies),
    )


def _write_files(
    folder: Path, network: IPv4Network, peers: Sequence[Peer], private: Mapping[str, str], known: _Known
) -> list[Path]:
    """Write every host's files, and then the record. Returns the copies of files that had been edited."""
    written, copies = {}, []
    for peer in peers:
        name = peer.host.name
        files = {
            file: text.encode() for file, text in files_of(peer, private.get(name), peers, network).items()
        }
        digests = {file: _digest(content) for file, content in files.items()}
        copies += _copy_edited(folder / name, digests, known[name].digests if name in known else {})
        for file, content in files.items():
            write_atomically(folder / name / file, content, 0o600 if file == CONFIGURATION else None)
        written[name] = _Recorded(peer.address, peer.public_key, digests)
    _write_record(folder / RECORD, network, written)
    return copies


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
    earlier = {host.name: known[host.name].address for host in hosts if host.name in known}
    kept = {name: address for name, address in earlier.items() if int(address) in inside}
    free = itertools.filterfalse(set(kept.values()).__contains__, network.hosts())
    return {host.name: kept.get(host.name) or next(free) for host in hosts}


def _retire(folder: Path, name: str) -> None:
    # By the listing, so that a name from the record can be no path.
    if name in os.listdir(folder):
        (folder / name).rename(_unused(folder, f"_retired-{name}"))


def _copy_edited(home: Path, new: Mapping[str, str], last: Mapping[str, str]) -> list[Path]:
    """Copies a host's files that are neither as last written nor as they will be, less the private key."""
    old = {file: read_typed(home / file, "a host's file") for file in new if (home / file).is_file()}
    edited = [file for file, content in old.items() if _digest(content) not in (new[file], last.get(file))]
    if not edited:
        return []
    (aside := _unused(home.parent, f"_replaced-{home.name}")).mkdir(mode=0o700)
    for file in edited:
        write_new(aside / file, without_key(old[file]))
    return [aside / file for file in edited]


def _unused(folder: Path, stem: str) -> Path:
    places = (folder / f"{stem}-{number}" for number in itertools.count(1))
    return next(place for place in places if not os.path.lexists(place))


def _digest(content: bytes) -> str:
    """Short, since it only has to show an edit."""
    return hashlib.sha256(without_key(content)).hexdigest()[:16]


def _read_record(path: Path) -> tuple[str, _Known]:
    if not os.path.lexists(path):
        return DEFAULT_SUBNET, {}
    content = read_typed(path, "the record of a mesh") if path.is_file() else b""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        record = json.loads(content)
        if record["version"] in (1, VERSION):
            known = {
                name: _Recorded(IPv4Address(host["address"]), host["public_key"], {**host.get("digests", {})})
                for name, host in record["hosts"].items()
            }
            distinct = len({each.address for each in known.values()}) == len(known)
            if distinct and all(is_key(each.public_key) for each in known.values()):
                return str(IPv4Network(record["subnet"])), known
    raise ConfigError(
        f"{printable(path)} is damaged, or of a version after {VERSION}. Restore it, or upgrade gradward. If "
        "you move it away, the keys in the folder are kept and the tunnel's addresses are assigned anew."
    )


def _write_record(path: Path, network: IPv4Network, known: _Known) -> None:
    hosts = {name: each._asdict() | {"address": str(each.address)} for name, each in known.items()}
    record = {"version": VERSION, "subnet": str(network), "hosts": hosts}
    write_atomically(path, json.dumps(record, indent=2).encode() + b"\n")
