"""The text of one host's files. None holds a secret: the key is a file of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from gradward._wireguard.hosts import Host

INTERFACE = "gradward"
KEY = f"{INTERFACE}.key"
_HOME = "/etc/wireguard"
_HEAD = "# Written by `gradward wireguard`, which replaces it. Change the list of hosts instead."


@dataclass(frozen=True)
class Peer:
    host: Host
    address: IPv4Address  # Inside the tunnel.
    public_key: str


def files_of(own: Peer, peers: Sequence[Peer], subnet: IPv4Network) -> dict[str, str]:
    return {
        f"{INTERFACE}.conf": _configuration(own, peers, subnet),
        f"{INTERFACE}.nft": _firewall(subnet),
        f"{INTERFACE}.env": _environment(own, peers),
    }


def _configuration(own: Peer, peers: Sequence[Peer], subnet: IPv4Network) -> str:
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
[Interface]
# {own.host.name}
Address = {own.address}/{subnet.prefixlen}
ListenPort = {own.host.port}
PreUp = nft -f {_HOME}/{INTERFACE}.nft
PostUp = wg set %i private-key {_HOME}/{KEY}
{"".join(others)}"""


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
