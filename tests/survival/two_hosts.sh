#!/usr/bin/env bash
# Runs one torchrun job on two hosts, each a network namespace with a host name of its own:
#     two_hosts.sh HOST_OF_NODE_0 HOST_OF_NODE_1 PYTHON SCRIPT [ARGUMENTS]
# The namespaces are made inside private ones, so their names clash with nothing, no packet can leave, and
# they vanish with all their processes when this script ends or is killed.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $1 != --inside ]]; then
    isolate=(unshare --net --mount --pid --fork --kill-child)
    ((EUID == 0)) || isolate+=(--map-root-user)
    if ! command -v ip >/dev/null || ! "${isolate[@]}" true; then
        echo "This test needs Linux with iproute2, and either root or unprivileged user namespaces." >&2
        exit 2
    fi
    exec "${isolate[@]}" bash "$0" --inside "$@"
fi

hosts=("$2" "$3")
python=$4
shift 4
cd "$(dirname "$0")/../.."

mount -t tmpfs tmpfs /run
ip netns add "${hosts[0]}"
ip netns add "${hosts[1]}"
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for node in 0 1; do
    ip -n "${hosts[node]}" address add "192.0.2.$((node + 1))/24" dev wire
    ip -n "${hosts[node]}" link set wire up
    ip -n "${hosts[node]}" link set lo up
done

launchers=()
for node in 0 1; do
    GLOO_SOCKET_IFNAME=wire ip netns exec "${hosts[node]}" \
        unshare --uts sh -c 'hostname "$0" && exec "$@"' "${hosts[node]}" \
        "$python" -m tests.survival.warm_torchrun --nnodes=2 --node-rank="$node" --nproc-per-node=2 \
        --master-addr=192.0.2.1 --master-port=29500 "$@" &
    launchers+=($!)
done
for launcher in "${launchers[@]}"; do
    wait "$launcher"
done
