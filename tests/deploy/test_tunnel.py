"""The files of `gradward wireguard`, brought up by wg-quick on hosts that are network namespaces."""

import base64
import contextlib
import json
import shutil
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradward._deploy import read_hosts, write_mesh
from tests.commands import launched, output_of
from tests.deploy.marked_job import MARK
from tests.deploy.tunnels import run_on, socket_on, tunnel, variables
from tests.distributed.liveness.hosts import move_to, wired
from tests.server.jobs import until
from tests.tools import need

MEMBERS, REMOVED, STRANGER = ("alder", "birch", "cedar"), "elm", "fir"
STORE, OPENED = 29500, 60999
# For elm alone, since the system may hand the same port to a listener that the others must not reach.
SITE_RULE = f"ip saddr 192.0.2.4 tcp dport {OPENED} accept\n"
_EVERY_PROTOCOL, _RECEIVE_BUFFER = 3, 1 << 22


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """Three members, of which cedar made its own key; elm, with the files that it had before its removal."""
    need("wg", "wireguard-go", "nft")
    root, names = tmp_path_factory.mktemp("mesh"), (*MEMBERS, REMOVED, STRANGER)
    with wired(names) as keeper, contextlib.ExitStack() as stack:
        make = "umask 077; wg genkey | tee own.key | wg pubkey"
        public = run_on(keeper, "cedar", "sh", "-c", make, cwd=root, capture_output=True, text=True).stdout
        lines = ["alder 192.0.2.1", "birch 192.0.2.2:40000", f"cedar 192.0.2.3 {public}", "elm 192.0.2.4"]
        for listed in lines, lines[:3]:
            (root / "hosts").write_text("\n".join(listed))
            write_mesh(read_hosts(root / "hosts"), root / "out")
            shutil.copytree(root / "out", root / "installed", dirs_exist_ok=True)
        folders = {name: root / "installed" / name for name in names}
        (root / "own.key").rename(folders["cedar"] / "gradward.key")
        (folders["alder"] / "gradward-site.nft").write_text(SITE_RULE)
        up = {name: stack.enter_context(contextlib.ExitStack()) for name in (*MEMBERS, REMOVED)}
        shell = {name: held.enter_context(tunnel(keeper, name, folders[name])) for name, held in up.items()}
        yield SimpleNamespace(keeper=keeper, folders=folders, up=up, shell=shell)


@contextlib.contextmanager
def tapped(keeper, host, interface):
    """Yields a function that gives the packets so far, without their link's header."""
    packets = []
    with socket_on(keeper, host, socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
        tap.bind((interface, _EVERY_PROTOCOL))
        tap.setblocking(False)

        def drain():
            with contextlib.suppress(BlockingIOError):
                while True:
                    packets.append(tap.recv(1 << 16))
            return packets

        yield drain


def over_ip(packets):
    """Less IGMP, with which the kernel announces the switch's multicast groups whenever it likes."""
    return [packet for packet in packets if packet[0] >> 4 == 4 and packet[9] != socket.IPPROTO_IGMP]


def test_a_protected_job_runs_and_the_wire_shows_nothing_of_it(mesh):
    script = Path(__file__).with_name("marked_job.py")
    with contextlib.ExitStack() as stack:
        taps = [stack.enter_context(tapped(mesh.keeper, "alder", each)) for each in ("wire", "gradward")]
        with socket_on(mesh.keeper, "alder", kind=socket.SOCK_DGRAM) as member:  # So that there is some.
            group = socket.inet_aton("239.0.0.1") + socket.inet_aton("192.0.2.1")
            member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
            until(lambda: any(each[0] >> 4 == 4 and each[9] == socket.IPPROTO_IGMP for each in taps[0]()))
        launchers = [
            stack.enter_context(
                launched(script, prepare=partial(move_to, mesh.keeper, name), **variables(mesh.folders[name]))
            )
            for name in MEMBERS
        ]

        def running():
            for drain in taps:
                drain()
            return any(each.poll() is None for each in launchers)

        until(lambda: not running())
        results = [json.loads(output_of(each)) for each in launchers]
        wire, inside = (drain() for drain in taps)
    assert results == [{"rank": rank, "defended": True} for rank in range(3)]
    assert any(MARK in packet for packet in inside)
    assert any(b"stored" + MARK[:8] in packet for packet in inside)
    assert not any(MARK[:8] in packet for packet in wire)
    assert {packet[9] for packet in over_ip(wire)} == {socket.IPPROTO_UDP}
    assert sum(map(len, over_ip(wire))) > sum(map(len, over_ip(inside)))


def reaches(mesh, source, address, port, patience):
    """Whether a connection gets to a listener on every interface of alder, as torchrun's store is."""
    with socket_on(mesh.keeper, "alder") as listener, socket_on(mesh.keeper, source) as caller:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("0.0.0.0", port))
        listener.listen()
        caller.settimeout(patience)
        return caller.connect_ex((address, listener.getsockname()[1])) == 0


@pytest.mark.parametrize("port", [STORE, 29400, 0])
def test_the_stores_ports_answer_in_the_tunnel_only(mesh, port):
    assert reaches(mesh, "birch", "10.74.20.1", port, 30)
    assert not reaches(mesh, "birch", "192.0.2.1", port, 30)
    assert not reaches(mesh, STRANGER, "192.0.2.1", port, 30)


@pytest.mark.parametrize(("source", "port"), [(STRANGER, 22), (REMOVED, OPENED)])
def test_other_services_and_a_sites_own_rules_are_left_alone(mesh, source, port):
    assert reaches(mesh, source, "192.0.2.1", port, 30)


@pytest.mark.parametrize("host", ["birch", "cedar"], ids=["key made here", "its own key"])
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param("(dropins=(); reload)", id="the stock unit"),
        pytest.param("install && chmod 644 /etc/wireguard/gradward.conf && reload", id="new files"),
        pytest.param("sed -i /^PrivateKey/d /etc/wireguard/gradward.conf && reload", id="without the key"),
    ],
)
def test_a_reload_keeps_the_tunnel_up_and_drops_a_peer_that_is_not_listed(mesh, host, steps):
    shell, unlisted = mesh.shell[host], base64.b64encode(bytes(range(32))).decode()
    shell(f"wg set gradward peer {unlisted}")
    shell(steps)
    shell("[[ $(wg show gradward private-key | wg pubkey) == $(wg pubkey </etc/wireguard/gradward.key) ]]")
    shell(f'[[ $(wg show gradward peers) != *"{unlisted}"* ]]')
    shell("[[ $(stat -c %a /etc/wireguard/gradward.conf) == 600 ]]")
    assert reaches(mesh, host, "10.74.20.1", STORE, 30)


def test_a_removed_host_gets_no_handshake(mesh):
    with tapped(mesh.keeper, REMOVED, "wire") as drain:
        assert not reaches(mesh, REMOVED, "10.74.20.1", STORE, 0.5)
        senders = {socket.inet_ntoa(packet[12:16]) for packet in until(lambda: over_ip(drain()))}
    assert senders == {"192.0.2.4"}


def test_the_tunnels_address_is_not_reached_over_the_wire(mesh):
    run_on(mesh.keeper, STRANGER, "ip", "route", "add", "10.74.20.1", "via", "192.0.2.1", check=True)
    assert not reaches(mesh, STRANGER, "10.74.20.1", 22, 0.5)


def test_with_the_tunnel_down_nothing_takes_the_default_route(mesh):
    mesh.up["birch"].close()
    run_on(mesh.keeper, "birch", "ip", "route", "add", "default", "via", "192.0.2.5", check=True)
    with socket_on(mesh.keeper, "birch", kind=socket.SOCK_DGRAM) as sender:
        sender.sendto(MARK, ("192.0.2.5", 9))
        with pytest.raises(PermissionError):
            sender.sendto(MARK, ("10.74.20.1", 9))
    mesh.up["birch"].enter_context(tunnel(mesh.keeper, "birch", mesh.folders["birch"]))
    assert reaches(mesh, "birch", "10.74.20.1", STORE, 30)
