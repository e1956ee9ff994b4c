#!/usr/bin/env bash
# On one host: installs the files in FOLDER as docs/deployment.md says, brings the tunnel up, says "ready", and
# takes it down when its input ends. It runs each line of that input, and answers with its exit code. It needs
# a mount namespace of its own, for its /etc/wireguard and /run.
#     tunnel.sh FOLDER
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if ! command -v wg-quick >/dev/null || ! command -v nft >/dev/null; then
    echo "This needs wireguard-tools and nftables, and wireguard-go if the kernel has no WireGuard." >&2
    exit 2
fi
mount -t tmpfs tmpfs /run
mount -t tmpfs -o mode=0700 tmpfs /etc/wireguard
mkdir -p /run/systemd/system # As under systemd, though none can be reached from here.
folder=$1

install() {
    cp -p "$folder"/* /etc/wireguard/
}

# What `systemctl reload wg-quick@gradward` runs: the ExecReload lines of the unit and of its drop-ins.
reload() {
    local line steps=()
    while read -r line; do
        if [[ $line ]]; then steps+=("${line//%i/gradward}"); else steps=(); fi
    done < <(sed -n 's/^ExecReload=//p' /lib/systemd/system/wg-quick@.service "${dropins[@]}")
    ((${#steps[@]})) || return
    for line in "${steps[@]}"; do eval "$line" || return; done
}

install
wg-quick up gradward >&2
shopt -s nullglob
dropins=(/run/systemd/system/wg-quick@gradward.service.d/*.conf)
echo ready
while read -r command; do
    eval "$command" </dev/null >&2 && echo 0 || echo $?
done
wg-quick down gradward >&2
