#!/usr/bin/env bash
# Tests the --gpu option of mcax serve, fetch and bench, and of the kv_handover example. MCAX_TEST_DRIVER names the
# folder of the mock driver; without it, the machine's own driver is used.
set -euxo pipefail
PATH=${MCAX_TEST_BUILDDIR:+$MCAX_TEST_BUILDDIR/framework/tools:$MCAX_TEST_BUILDDIR/contrib/examples:}$PATH
[[ -z ${MCAX_TEST_DRIVER:-} ]] || export LD_LIBRARY_PATH=$MCAX_TEST_DRIVER
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# expect_transfer PATH SERVE-OPTION FETCH-OPTION: the file must arrive intact, by a path that starts with PATH.
expect_transfer() {
    mcax serve "$2" file | mcax fetch "$3" copy 2>errors
    cmp file copy
    grep -F "by $1" errors
}

for size in 0 37000001; do
    head -c "$size" /dev/urandom >file
    expect_transfer smcuda:cuda_ipc --gpu --gpu
    expect_transfer smcuda:staged --gpu --
    expect_transfer smcuda:c -- --gpu
    [[ ${MCAX_COMPONENT_PATH:-/tcp/} != */tcp/* ]] || MCAX_BTL=tcp expect_transfer tcp:staged --gpu --gpu
done
mkdir folder
cp file folder/large
seq 9 >folder/small
mcax serve --gpu folder | mcax fetch --gpu folder-copy 2>errors
diff -r folder folder-copy
grep -F 'by smcuda:cuda_ipc' errors

# A file that shrinks while it is being loaded raises SIGBUS, which the server must survive. Only a build has mcax_lossy.
if [[ -n ${MCAX_TEST_BUILDDIR:-} ]]; then
    { SHRINK=folder/large "$MCAX_TEST_BUILDDIR/tests/tools/mcax_lossy" serve --gpu folder | mcax fetch shrunk; } \
        2>errors && exit 1
    grep -F "'folder/large' changed" errors
    [[ ! -e shrunk ]]
fi

[[ $(kv_handover --gpu | grep -cE 'by smcuda:cuda_ipc; every byte is right|no byte of the reused') == 3 ]]

mcax bench --gpu --quick --tsv >table
for row in 'bandwidth.get.gpu.268435456.1.smcuda:cuda_ipc' 'bandwidth.cuMemcpy.gpu.268435456.1.driver' \
    'pages.getv.gpu.4096.1.smcuda:cuda_ipc' 'pages.cuMemcpy.gpu.4096.1.driver' \
    'layers.read.gpu.1310720.1.smcuda:cuda_ipc.*ranges_per_request'; do
    grep "^$row" table
done

# The remaining checks make the driver unusable, which needs the mock. mock/control.h explains its variables.
[[ -n ${MCAX_TEST_DRIVER:-} ]] || exit 0

# is_unusable REASON: with an unusable driver, host memory must move without a warning, and --gpu must fail with REASON.
is_unusable() {
    [[ $(mcax serve file 2>&1 | mcax fetch copy 2>&1 | grep -vc ' by smcuda:c') == 0 ]] || return
    mcax fetch --gpu copy 2>errors </dev/null && return 1
    grep -F "$1" errors
}

CUDA_VISIBLE_DEVICES='' is_unusable NO_DEVICE
CUDA_DOUBLE_STUB=1 is_unusable stub
CUDA_DOUBLE_VERSION=11080 is_unusable "12.0 or later"
CUDA_DOUBLE_STUB=1 mcax info | grep 'accelerator cuda.*not used.*stub'
: >libcuda.so.1
LD_LIBRARY_PATH=$PWD is_unusable "there is no CUDA driver"
LD_LIBRARY_PATH=$PWD mcax info | grep 'accelerator cuda.*not used.*there is no CUDA driver'
