"""Renders one host's files: its WireGuard configuration, firewall rules, variables and key script.

`systemctl reload` gives the interface the key in its configuration, or none. So the configuration holds the
private key. Where only the host has that key, a script on the host copies it in.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from gradward._deploy.wireguard.hosts import Host

INTERFACE = "gradward"
KEY = f"{INTERFACE}.key"
CONFIGURATION = f"{INTERFACE}.conf"
_SCRIPT = f"{INTERFACE}.sh"
_HOME = "/etc/wireguard"
_HEAD = "# Written by `gradward wireguard`, which replaces it. Change the list of hosts instead."


@dataclass(frozen=True)
class Peer:
    """A host with its address and key inside the tunnel."""

    host: Host
    address: IPv4Address  # Inside the tunnel.
    public_key: str


def files_of(
    own: Peer, private_key: str | None, peers: Sequence[Peer], subnet: IPv4Network
) -> dict[str, str]:
    return {
        CONFIGURATION: _configuration(own, private_key, peers, subnet),
        f"{INTERFACE}.nft": _firewall(subnet),
        f"{INTERFACE}.env": _environment(own, peers),
        _SCRIPT: _key_script(),
    }


def without_key(content: bytes) -> bytes:
    return re.sub(rb"(?im)^[ \t]*PrivateKey[ \t]*=.*\n?", b"", content)


def _configuration(own: Peer, private_key: str | None, peers: Sequence[Peer], subnet: IPv4Network) -> str:
    key = f"\nPrivateKey = {private_key}" if private_key else ""
    # A peer may send from its own address only, so no host can pass for another.
    others = (
        f"""
[Peer]
# {peer.host.name}
PublicKey = {peer.public_key}
Endpoint = {peer.host.endpoint}
AllowedIPs = {peer.address}/32
"""
        for peer in peers
        if peer is not own
    )
    return f"""{_HEAD}
[Interface]{key}
# {own.host.name}
Address = {own.address}/{subnet.prefixlen}
ListenPort = {own.host.port}
PreUp = nft -f {_HOME}/{INTERFACE}.nft
PostUp = wg set %i private-key {_HOME}/{KEY}
PostUp = sh {_HOME}/{_SCRIPT} || echo 'Restart %i after a change: a reload may not work.' >&2
{"".join(others)}"""


def _key_script() -> str:
    return f"""{_HEAD}
# A reload takes the private key from {CONFIGURATION}, so this copies the host's own key into that file.
set -eu

# A newly copied {CONFIGURATION} lacks the key again, so systemd must run this before each reload.
unit=/run/systemd/system/wg-quick@{INTERFACE}.service.d
if [ -d /run/systemd/system ] && [ ! -e $unit/key.conf ]; then
    mkdir -p $unit
    cat >$unit/key.conf <<'END'
[Service]
ExecReload=
ExecReload=/bin/sh {_HOME}/{_SCRIPT}
ExecReload=/bin/bash -c 'exec wg syncconf {INTERFACE} <(exec wg-quick strip {INTERFACE})'
END
    systemctl daemon-reload || echo 'Run `systemctl daemon-reload` before any reload of {INTERFACE}.' >&2
fi

cd {_HOME}
umask 077
chmod 600 {CONFIGURATION} # A copy onto an older file keeps that file's mode.
key=$(cat {KEY})
echo "PrivateKey = $key" | grep -qxFf - {CONFIGURATION} && exit
echo "PrivateKey = $key" |
    sed -e '/^PrivateKey/d' -e '/^.Interface.$/r /dev/stdin' {CONFIGURATION} >.{CONFIGURATION}.partial
mv .{CONFIGURATION}.partial {CONFIGURATION}
"""


def _firewall(subnet: IPv4Network) -> str:
    return f"""{_HEAD}
# The table stays when the tunnel goes down, so that nothing falls back to the bare network.
table inet {INTERFACE}
delete table inet {INTERFACE}
table inet {INTERFACE} {{
    chain input {{
        type filter hook input priority filter
        iifname {{ "lo", "{INTERFACE}" }} accept
        # Linux takes a packet for any of its addresses on any interface.
        ip daddr {subnet} drop
        ip saddr {subnet} drop
        include "{_HOME}/{INTERFACE}-*.nft"
        # torchrun's two ports, and those that the system hands to its store, to Gloo and to NCCL.
        tcp flags & (syn | ack) == syn tcp dport {{ 29400, 29500, 32768-60999 }} reject with tcp reset
    }}
    chain output {{
        type filter hook output priority filter
        ip daddr {subnet} oifname != {{ "lo", "{INTERFACE}" }} reject
    }}
}}
"""


def _environment(own: Peer, peers: Sequence[Peer]) -> str:
    return f"""{_HEAD}
export GLOO_SOCKET_IFNAME={INTERFACE}
export TP_SOCKET_IFNAME={INTERFACE}
export NCCL_SOCKET_IFNAME={INTERFACE}
# RDMA, network plugins and NVLink between hosts would go round the tunnel.
export NCCL_NET=Socket
export NCCL_IB_DISABLE=1
export NCCL_MNNVL_ENABLE=0
# torchrun takes these as its defaults.
export PET_NNODES={len(peers)}
export PET_NODE_RANK={peers.index(own)}
export PET_MASTER_ADDR={peers[0].address}
export PET_LOCAL_ADDR={own.address}
export PET_RDZV_CONF=is_host={int(own is peers[0])}
"""
