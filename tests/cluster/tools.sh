#!/usr/bin/env bash
# Copies a file with `mcax serve` and `mcax fetch` between two network namespaces, by each btl for networks, and checks
# what the mcax command reports about UCX.
set -euxo pipefail
PATH=$MCAX_TEST_BUILDDIR/framework/tools:$MCAX_TEST_BUILDDIR/contrib/examples:$PATH:/usr/sbin

# The script runs itself with --near in a new network namespace, from which it creates a second one for the server.
if [[ ${1:-} == --near ]]; then
    unset UCX_NET_DEVICES MCAX_LINK_INTERFACES
    mkfifo ready
    mount -t sysfs sysfs /sys
    unshare --net --mount sh -c 'mount -t sysfs sysfs /sys && echo >ready && exec sleep 600' &
    far=$!
    trap 'kill "$far"' EXIT
    read -r <ready
    ip link add near up type veth peer name far netns "$far"
    ip address add 10.77.0.1/24 dev near
    nsenter --target "$far" --net sh -c 'ip address add 10.77.0.2/24 dev far && ip link set far up
        until ip link show far | grep -q "state UP"; do sleep 0.01; done'
    until ip link show near | grep -q "state UP"; do sleep 0.01; done
    nsenter --target "$far" --net --mount --wd mcax serve file | mcax fetch copy 2>said
    exit
fi

script=$(realpath "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The test data is the start of an archive of /usr.
size=$((${MCAX_TEST_FULL:-0} ? 600000000 : 30000000))
{ tar -c /usr 2>/dev/null || true; } | head -c "$size" >file
[[ $(stat -c %s file) == "$size" ]]
unshare --net --mount --map-root-user "$script" --near
cmp file copy
grep -F 'by tcp:messages' said

[[ $MCAX_COMPONENT_PATH == */components/ucx/* ]] || exit 0
rm copy ready
MCAX_BTL=^tcp unshare --net --mount --map-root-user "$script" --near
cmp file copy
grep -F 'by ucx:messages' said

# UCX's log must go to stderr, because stdout carries the key.
echo small >file
UCX_LOG_LEVEL=info MCAX_BTL=ucx mcax serve file 2>log | MCAX_BTL=ucx mcax fetch copy
grep -F 'btl ucx: warning: UCX: ' log

# A broken UCX installation causes no warning, but it is an error if the user asks for the ucx btl.
mkdir broken
echo junk >broken/libucp.so.0
[[ -z $(LD_LIBRARY_PATH=broken mcax info 2>&1 >listed) ]]
grep -E 'btl ucx.*not used: cannot load UCX: .*libucp' listed
LD_LIBRARY_PATH=broken mcax --mca btl ucx serve file 2>said && exit 1
grep -F 'libucp.so.0: file too short' said

if [[ -n ${MCAX_TEST_OTHER_UCX:-} ]]; then
    MCAX_BTL=ucx LD_LIBRARY_PATH=$MCAX_TEST_OTHER_UCX mcax serve file | MCAX_BTL=ucx mcax fetch copy 2>said && exit 1
    grep -E 'UCX 1\.[0-9]+ cannot talk to UCX 1\.[0-9]+' said
fi
