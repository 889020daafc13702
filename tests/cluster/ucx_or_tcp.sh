#!/usr/bin/env bash
# Tests the choice between the btls ucx and tcp, for two machines that are network namespaces with two links. A machine
# "has RDMA" if its /sys and /dev list an active port as the kernel would. That is all that mcax looks at; UCX finds no
# such device, and uses TCP.
set -euxo pipefail
PATH=$MCAX_TEST_BUILDDIR/framework/tools:$PATH:/usr/sbin

if [[ ${1:-} != --near ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    env -u UCX_NET_DEVICES -u MCAX_LINK_INTERFACES -C "$scratch" \
        unshare --net --mount --map-root-user "$(realpath "$0")" --near
    exit
fi

# own_devices NAME: gives this mount namespace a /sys/class and a /dev that can be written to.
own_devices() {
    mkdir -p "$1"/{class/net,dev/shm}
    mount -t sysfs sysfs /sys
    mount --bind /sys/class/net "$1/class/net"
    for file in null zero urandom; do
        touch "$1/dev/$file" && mount --bind "/dev/$file" "$1/dev/$file"
    done
    mount --rbind "$1/class" /sys/class
    mount --rbind "$1/dev" /dev
}
export -f own_devices

# plug_in MACHINE: adds a soft-RoCE device with one active port, in place of any earlier one.
plug_in() {
    mkdir -p "$1"/{class/infiniband_verbs/uverbs0,class/infiniband/rxe0/ports/1,dev/infiniband}
    echo rxe0 >"$1/class/infiniband_verbs/uverbs0/ibdev"
    echo '1: CA' >"$1/class/infiniband/rxe0/node_type"
    echo '4: ACTIVE' >"$1/class/infiniband/rxe0/ports/1/state"
    touch "$1/dev/infiniband/uverbs0"
}

unplug() {
    rm -r "$1"/class/infiniband*
}

# has_priority NUMBER: `mcax info` gives ucx that priority here, and has not loaded UCX to find it.
has_priority() {
    LD_DEBUG=files mcax info --all --parsable >facts 2>loaded
    grep -Fx "mca:btl:ucx:param:btl_ucx_priority:value:$1" facts
    grep 'calling init: .*mcax_btl_ucx' loaded
    [[ $(grep -c 'calling init: .*libuc[pst]' loaded) == 0 ]]
}

# moves_by BTL [VARIABLE=VALUE...]: copies a file from the far machine. Only the near side gets the variables.
moves_by() {
    MCAX_LINK_INTERFACES=far0 nsenter --target "$far" --net --mount --wd mcax serve file |
        env "${@:2}" mcax fetch copy 2>said
    cmp file copy
    grep -F "by $1:messages" said
}

is_quiet() {
    [[ $(grep -c warning said) == 0 ]]
}

mkfifo ready
unshare --net --mount bash -ec 'own_devices far; echo >ready; exec sleep 600' &
far=$!
trap 'kill "$far"' EXIT
read -r <ready
own_devices near
for link in 0 1; do
    ip link add near$link up type veth peer name far$link netns "$far"
    ip address add 10.77.$link.1/24 dev near$link
    nsenter --target "$far" --net sh -c "ip address add 10.77.$link.2/24 dev far$link && ip link set far$link up
        until ip link show far$link | grep -q 'state UP'; do sleep 0.01; done"
    until ip link show near$link | grep -q "state UP"; do sleep 0.01; done
done
seq 10000 >file
export MCAX_BTL_UCX_CHECK_MEMLOCK=false # these ports pin nothing

# Only a port that UCX could use raises the priority.
has_priority 30
MCAX_BTL_UCX_PRIORITY=70 has_priority 70
plug_in near
has_priority 50
UCX_NET_DEVICES=rxe0:1 UCX_TLS=rc,cuda_copy has_priority 50
UCX_NET_DEVICES=near0 has_priority 30
UCX_TLS=tcp,cuda_copy has_priority 30
UCX_TLS=^ib has_priority 30
echo '1: DOWN' >near/class/infiniband/rxe0/ports/1/state
has_priority 30
plug_in near
rm near/dev/infiniband/uverbs0
has_priority 30

# info_says TEXT [VARIABLE=VALUE...]: that is how ucx can run. Any warning is then in the file `said`.
info_says() {
    env "${@:2}" mcax info >facts 2>said
    grep -E "btl ucx .*: $1" facts
}

# warns_once TEXT
warns_once() {
    [[ $(grep -c warning said) == 1 ]]
    grep -E "warning: $1.*; active RDMA ports: rxe0:1$" said
}

# mcax info says whether RDMA would be used. A misspelt word gets a warning, but only if there is RDMA to lose.
info_says 'can run only over TCP, since there is no active RDMA port' UCX_TLS=rcc,tcp UCX_NET_DEVICES=rxeO:1,near0
is_quiet
plug_in near
for setting in UCX_TLS=all UCX_TLS=rc,cuda_copy UCX_NET_DEVICES=rxe0:1,near0 UCX_NET_DEVICES=^rxe7:1; do
    info_says 'can run by RDMA on rxe0:1$' $setting
    is_quiet
done
info_says 'can run by RDMA on rxe0:1 only if UCX_TLS also has ud' UCX_TLS=rc_verbs
mcax info --parsable >facts
grep -Fx 'mca:btl:ucx:remark:by RDMA on rxe0:1' facts
grep -Fx mca:btl:ucx:selected:true facts
info_says 'can run only over TCP, since UCX_TLS allows no RDMA' UCX_TLS=tcp,sm,cuda_copy
is_quiet
info_says 'can run only over TCP, since UCX_NET_DEVICES allows no' UCX_NET_DEVICES=lo
is_quiet
info_says 'can run only over TCP' UCX_TLS=rcc,tcp
warns_once 'UCX_TLS names "rcc", .* so RDMA is not used'
info_says 'not used: .* no TCP, .*names "rcc".*ports: rxe0:1$' UCX_TLS=rcc
warns_once 'UCX_TLS names "rcc"'
info_says 'not used: .*names "rxeO:1".*ports: rxe0:1$' UCX_NET_DEVICES=rxeO:1
warns_once 'UCX_NET_DEVICES names "rxeO:1", .* so RDMA is not used'
info_says 'can run by RDMA on rxe0:1$' UCX_NET_DEVICES=rxe0:1,rxe0:2
warns_once 'UCX_NET_DEVICES names "rxe0:2"'

# ucx.conf is read only for the first peer.
plug_in far
echo UCX_TLS=rcc,tcp >ucx.conf
moves_by ucx
[[ $(grep -c 'warning: UCX_TLS names "rcc"' said) == 1 ]]
rm ucx.conf

# UCX starts with `self` alone, and then cannot make an endpoint. Its log is advised only if it is not shown.
MCAX_BTL=ucx UCX_TLS=rc_verbs,self moves_by ucx && exit 1
grep -E 'verbose=1 shows its log.* no auxiliary transport.* write rc' said
[[ $(grep -c UCX_IB_GID_INDEX said) == 0 ]]
MCAX_VERBOSE=1 MCAX_BTL=ucx UCX_TLS=rc_verbs,self moves_by ucx && exit 1
grep -F 'write rc' said
[[ $(grep -c 'shows its log' said) == 0 ]]
unplug far

# ucx wins only if both sides have RDMA, or if the user says so.
unplug near
moves_by tcp
is_quiet
moves_by ucx MCAX_BTL=^tcp
is_quiet
moves_by ucx MCAX_BTL=smcuda,ucx
moves_by ucx MCAX_BTL_UCX_PRIORITY=70
plug_in far
moves_by tcp
plug_in near
moves_by ucx
grep -F 'this machine has an RDMA port, but UCX reaches a peer only by its own TCP transport' said
unplug far
moves_by tcp
unplug near

# mcax info says why ucx cannot run. If it is named, that fails mcax_open.
cannot_run() {
    env "${@:2}" mcax info >facts
    grep -E "btl ucx .* not used: .*$1" facts
    env "${@:2}" MCAX_BTL=ucx mcax info 2>said && return 1
    grep -E "asks for \"ucx\", but .* cannot run: .*$1" said
    [[ $(grep -c 'folders searched' said) == 0 ]]
}
cannot_run 'UCX_TLS \(rc\) .* no TCP, and no active RDMA port' UCX_TLS=rc
cannot_run 'UCX_NET_DEVICES \(mlx5_9:1\) .* no interface' UCX_NET_DEVICES=mlx5_9:1
UCX_TLS=sm MCAX_BTL=ucx mcax info | grep -E 'btl ucx .*: can run'
echo UCX_TLS=rc >ucx.conf
MCAX_BTL=ucx mcax info 2>said && exit 1
grep -F 'UCX_TLS (rc)' said
rm ucx.conf
UCX_MAX_EAGER_RAILS=many MCAX_BTL=ucx mcax info 2>said && exit 1
grep -F 'cannot read the UCX_* variables' said
plug_in near
(
    ulimit -l 64
    cannot_run 'needs 32768 KiB .*ulimit -l. is 64 KiB, of which 0 KiB' MCAX_BTL_UCX_CHECK_MEMLOCK=true
)
unplug near

# A UCX that cannot be loaded gets a warning, but only if there is RDMA to lose and ucx is not excluded.
mkdir broken && touch broken/libucp.so.0
info_says 'not used: cannot load UCX' LD_LIBRARY_PATH=broken
is_quiet
plug_in near
info_says 'not used: cannot load UCX' LD_LIBRARY_PATH=broken
grep -F 'warning: other machines will be reached by the btl tcp and not by RDMA, because cannot load UCX' said
LD_LIBRARY_PATH=broken MCAX_BTL=^ucx mcax info >facts 2>said
is_quiet
unplug near

# tcp warns if it passes over the interface that the user has chosen for UCX.
moves_by tcp UCX_NET_DEVICES=near1
grep -E 'warning: UCX_NET_DEVICES names near1, .* on near0; set btl_tcp_if_include=near1' said
for devices in near1,near0 all mlx5_0:1; do
    moves_by tcp UCX_NET_DEVICES=$devices
    is_quiet
done

# It also warns if the user has chosen an RDMA device that cannot serve, as when its port is down.
plug_in near
echo '1: DOWN' >near/class/infiniband/rxe0/ports/1/state
moves_by tcp UCX_NET_DEVICES=rxe0:1
grep -F "warning: UCX_NET_DEVICES is rxe0:1, but a peer's data goes by TCP on near0" said
moves_by tcp UCX_NET_DEVICES=rxe0:1,near0
is_quiet
