#!/usr/bin/env bash
# On one host: installs the files in FOLDER as docs/wireguard.md says, brings the tunnel up, says "ready", and
# takes it down when its input ends. It needs a mount namespace of its own, for its /etc/wireguard and /run.
#     tunnel.sh FOLDER
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if ! command -v wg-quick >/dev/null || ! command -v nft >/dev/null; then
    echo "This needs wireguard-tools and nftables, and wireguard-go if the kernel has no WireGuard." >&2
    exit 2
fi
mount -t tmpfs tmpfs /run
mount -t tmpfs -o mode=0700 tmpfs /etc/wireguard
cp -p "$1"/* /etc/wireguard/
wg-quick up gradward >&2
echo ready
read -r || true
wg-quick down gradward >&2
