#!/usr/bin/env bash
# Wires hosts to one switch, each a network namespace, says "ready", and keeps them until its input ends:
#     hosts.sh HOST_AT_192.0.2.1 HOST_AT_192.0.2.2 ...
# The namespaces are made inside private ones, so their names clash with nothing, no packet can leave, and
# they vanish with their last process.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $1 != --inside ]]; then
    isolate=(unshare --net --mount)
    ((EUID == 0)) || isolate+=(--map-root-user)
    if ! command -v ip >/dev/null || ! "${isolate[@]}" true; then
        echo "This test needs Linux with iproute2, and either root or unprivileged user namespaces." >&2
        exit 2
    fi
    exec "${isolate[@]}" bash "$0" --inside "$@"
fi

hosts=("${@:2}")
mount -t tmpfs tmpfs /run
ip link add switch up type bridge
for node in "${!hosts[@]}"; do
    ip netns add "${hosts[node]}"
    ip link add "port$node" master switch up type veth peer name wire netns "${hosts[node]}"
    ip -n "${hosts[node]}" address add "192.0.2.$((node + 1))/24" dev wire
    ip -n "${hosts[node]}" link set wire up
    ip -n "${hosts[node]}" link set lo up
done

echo ready
read -r || true
