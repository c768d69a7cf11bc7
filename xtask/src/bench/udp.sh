# shellcheck shell=sh
# Run inside fresh network and mount namespaces: lays out a UDP suite, then runs its arguments.
#
#   LOSE=1      drop 1% of the UDP packets that arrive; an offloaded batch is one packet
#   SEGMENT=1   cut batches into datagrams on the way, as a wire does
#   LINKS=N     join the namespaces host0 and host1 by N links of 4 Gbit/s
set -eu
PATH=$PATH:/usr/sbin:/sbin

ip link set lo mtu 1500 up
[ -z "${SEGMENT-}" ] || ip link set lo gso_max_segs 1

[ -z "${LOSE-}" ] || nft 'add table ip faults
    add chain ip faults input { type filter hook input priority 0; }
    add rule ip faults input meta l4proto udp numgen random mod 100 < 1 drop'

if [ -n "${LINKS-}" ]; then
    mount -t tmpfs none /run
    ip netns add host0
    ip netns add host1
    for link in $(seq "$LINKS"); do
        ip link add "eth$link" netns host0 type veth peer name "eth$link" netns host1
        for host in 0 1; do
            ip -n "host$host" addr add "10.$link.0.1$host/16" dev "eth$link"
            ip -n "host$host" link set "eth$link" up
            tc -n "host$host" qdisc add dev "eth$link" root tbf rate 4gbit burst 256kb limit 16mb
        done
        for host in 0 1; do
            until ip -n "host$host" link show "eth$link" | grep -q 'state UP'; do sleep 0.01; done
        done
    done
fi

exec "$@"
