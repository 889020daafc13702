#!/usr/bin/env bash
# The command and the KV example with --gpu, on the driver in MCAX_TEST_DRIVER or else on the machine's.
set -euxo pipefail
PATH=${MCAX_TEST_BUILDDIR:+$MCAX_TEST_BUILDDIR/framework/tools:$MCAX_TEST_BUILDDIR/contrib/examples:}$PATH
[[ -z ${MCAX_TEST_DRIVER:-} ]] || export LD_LIBRARY_PATH=$MCAX_TEST_DRIVER
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# moves PATH SERVE-OPTION FETCH-OPTION
moves() {
    mcax serve "$2" file | mcax fetch "$3" copy 2>said
    cmp file copy
    grep -F "by smcuda:$1" said
}

for size in 0 37000001; do
    head -c "$size" /dev/urandom >file
    moves cuda_ipc --gpu --gpu
    moves staged --gpu --
    moves c -- --gpu
done
[[ $(kv_handover --gpu | grep -cE 'by smcuda:cuda_ipc; every byte is right|no byte of the reused') == 3 ]]

mcax bench --gpu --quick --tsv >table
for row in 'bandwidth.get.gpu.268435456.1.smcuda:cuda_ipc' 'bandwidth.cuMemcpy.gpu.268435456.1.driver' \
    'pages.getv.gpu.4096.1.smcuda:cuda_ipc' 'pages.cuMemcpy.gpu.4096.1.driver'; do
    grep "^$row" table
done

[[ -n ${MCAX_TEST_DRIVER:-} ]] || exit 0

# is_unusable REASON: host memory moves in silence, and --gpu is refused with the reason.
is_unusable() {
    [[ $(mcax serve file 2>&1 | mcax fetch copy 2>&1 | grep -vc ' by smcuda:c') == 0 ]] || return
    mcax fetch --gpu copy 2>said </dev/null && return 1
    grep -F "$1" said
}

CUDA_VISIBLE_DEVICES='' is_unusable NO_DEVICE
CUDA_DOUBLE_STUB=1 is_unusable stub
CUDA_DOUBLE_VERSION=11080 is_unusable "12.0 or later"
CUDA_DOUBLE_STUB=1 mcax info | grep 'accelerator cuda.*not used.*stub'
: >libcuda.so.1
LD_LIBRARY_PATH=$PWD is_unusable "there is no CUDA driver"
LD_LIBRARY_PATH=$PWD mcax info | grep 'accelerator cuda.*not used.*there is no CUDA driver'
