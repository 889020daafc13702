#!/usr/bin/env bash
# Runs the C++ driver of the NIXL plugin on each btl. The driver stands where libnixl would, so its build id is listed.
set -euo pipefail

driver=$MCAX_TEST_BUILDDIR/tests/nixl/driver
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
ln -s "$MCAX_TEST_BUILDDIR/contrib/nixl/.libs/libplugin_MCAX.so" "$folder"

"$driver" "$folder/libplugin_MCAX.so" 1 2>"$folder/said" && exit 1
grep -F 'has not been tried with it' "$folder/said"

readelf --notes "$driver" | sed -En 's/.*Build ID: (.*)/\1 1/p' >"$folder/mcax-builds"
for btl in smcuda tcp ucx; do
    [[ $MCAX_COMPONENT_PATH == */components/$btl/* ]] || continue
    rounds=200
    [[ $btl != ucx ]] || rounds=50
    ((!${MCAX_TEST_FULL:-0})) || rounds=2000
    rounds=$((rounds / ${MCAX_TEST_THINNING:-1}))
    MCAX_BTL=$btl timeout 1800 "$driver" "$folder/libplugin_MCAX.so" "$rounds" 2>&1 |
        sed '/cancelled a transfer/d' | tee "$folder/said"
    grep -qF "reaches 'target' by $btl" "$folder/said"
done
