#!/usr/bin/env bash
# Runs ranks under two daemons of Open MPI's mpirun, on two machines that are network and host-name namespaces.
set -euxo pipefail
PATH=$MCAX_TEST_BUILDDIR/tests/cluster:$PATH:/usr/sbin

if [[ ${1:-} != --near ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    env -u UCX_NET_DEVICES -u MCAX_LINK_INTERFACES -C "$scratch" \
        unshare --net --uts --pid --fork --kill-child --mount-proc --map-root-user "$(realpath "$0")" --near
    exit
fi

mkfifo ready
unshare --net --uts sh -c 'hostname far; echo >ready; exec sleep infinity' &
far=$!
read -r <ready
hostname near
ip link set lo up
ip link add near0 type veth peer name far0 netns "$far"
ip address add 10.77.0.1/24 dev near0 && ip link set near0 up
nsenter --target "$far" --net sh -c 'ip link set lo up && ip address add 10.77.0.2/24 dev far0 && ip link set far0 up'

mkdir near far
cat >agent <<END
#!/bin/bash
TMPDIR=$PWD/far exec nsenter --target $far --net --uts sh -c "\${*:2}"
END
chmod +x agent

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$PWD/near MCAX_BTL=smcuda,tcp
timeout --signal KILL 120 mpirun --mca plm_rsh_agent "$PWD/agent" --oversubscribe --bind-to none \
    --host 10.77.0.1:2,10.77.0.2:2 --map-by node -n 4 "$(command -v rings)" >said
[[ $(grep -c '^rank [0-3] by tcp$' said) == 16 ]]
