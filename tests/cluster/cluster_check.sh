#!/usr/bin/env bash
# Tests contrib/cluster-check, and so `mcax verify --remote` and `mcax bench --remote`. The other machine has network,
# mount, process and time namespaces of its own, and a launcher that acts as ssh does: it passes no environment, has a shell
# read its arguments again, and prints a greeting.
set -euxo pipefail
PATH=$MCAX_TEST_BUILDDIR/framework/tools:$PATH:/usr/sbin

if [[ ${1:-} != --near ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    env -u UCX_NET_DEVICES -u MCAX_LINK_INTERFACES -C "$scratch" TMPDIR="$scratch" \
        unshare --net --pid --fork --kill-child --mount-proc --map-root-user "$(realpath "$0")" --near
    exit
fi

mkfifo ready
mount -t sysfs sysfs /sys
unshare --net --pid --mount-proc --time --monotonic 100000 --fork --kill-child \
    sh -c 'mount -t sysfs sysfs /sys; echo >ready; exec sleep infinity' &
holder=$!
read -r <ready
read -r far _ <"/proc/$holder/task/$holder/children" || true
ip link set lo up
ip link add near0 type veth peer name far0 netns "$far"
ip address add 10.77.0.1/24 dev near0 && ip link set near0 up
nsenter --target "$far" --net sh -c 'ip link set lo up && ip address add 10.77.0.2/24 dev far0 && ip link set far0 up'
until grep -qx up /sys/class/net/near0/operstate && grep -qx up "/proc/$far/root/sys/class/net/far0/operstate"; do
    ((SECONDS < 60))
    sleep 0.05
done

mkdir bin
cat >bin/ssh <<END
#!/bin/bash
[[ \$4 == other ]] || { echo "ssh: no route to \$4" >&2; exit 255; }
echo Welcome
exec nsenter --target $far --net --pid --mount --time env -i PATH="$PATH" HOME="$HOME" sh -c "\${*:5}"
END
chmod +x bin/ssh
PATH=$PWD/bin:$PATH

# check STATUS ARGUMENT...: cluster-check exits with that status. Its output is then in the file `said`.
check() {
    local status=0
    "$MCAX_TEST_SRCDIR/contrib/cluster-check" "${@:2}" >said 2>&1 || status=$?
    cat said
    [[ $status == "$1" ]]
}

if [[ ${MCAX_TEST_FULL:-} == 1 ]]; then
    MCAX_TEST_FULL=0 check 0 --allow-tcp other
    grep -E '^bandwidth +get +malloc +16 MiB +1 +tcp:messages' said
else
    check 0 --allow-tcp --cases 'aborted_put_gives fail_after_kill no_byte_moves stopped_holder threads_share_a_remote' --groups latency other
fi
grep -E '^[1-9][0-9]* passed, 0 broken' said
grep -E '^latency +send' said
grep -x 'PASSED, but without RDMA' said

check 3 other
grep -F 'FAILED: RDMA was not used: puts went by tcp:messages' said
if [[ $MCAX_COMPONENT_PATH == */components/ucx/* ]]; then
    grep -E '^This machine: +btl ucx .*can run only over TCP' said
    grep -E '^Other machine: btl ucx .*can run only over TCP' said
    check 3 --env=UCX_NET_DEVICES=lo --env MCAX_BTL=^ucx other
    grep -E '^Other machine: .*warning: UCX_NET_DEVICES names lo' said
    grep -E '^Other machine: btl ucx.*not used: excluded' said
    # The path alone is no proof: UCX emulates puts over TCP.
    MCAX_BTL=ucx MCAX_BTL_UCX_RMA=native check 3 --launcher 'ssh -T -o BatchMode=yes other'
    grep -E '^Devices there +tcp/far0$' said
    grep -F 'FAILED: RDMA was not used: puts went by ucx:rma through tcp/near0' said
fi

check 3 --launcher=env
grep -F 'the launcher stayed on this machine' said

# This launcher starts everything but the suite.
printf '#!/bin/sh\ncase "$*" in *" verify "*) exit 1 ;; esac\nexec ssh -T -o BatchMode=yes other "$@"\n' >bin/no-suite
chmod +x bin/no-suite
check 1 --allow-tcp --cases=threads_share_a_remote --groups=rate --launcher no-suite
grep -x 'FAILED: the suite has failed' said
check 1 --env MCAX_BTL=smcuda other
grep -x 'FAILED: the two machines cannot move data' said
check 1 elsewhere
grep -F 'FAILED: cannot run' said
check 1 --launcher true
grep -F 'printed nothing' said
check 1 --launcher no_such_command
grep -F 'was not found' said
check 2 --cases 'no_byte_moves no_such_case' other
grep -F "no case has 'no_such_case'" said
check 2 --groups=no_such_group other
grep -F "unknown group 'no_such_group'" said
check 2 --timeout=soon other
grep -F 'a number of seconds' said
check 2 --env 'A=b c' other
check 2
[[ $(mcax verify --remote false 2>&1) == *'has not started mcax on the other machine'* ]]
[[ $(mcax bench --remote false 2>&1) == *'has not started the second process'* ]]
