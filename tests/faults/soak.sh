#!/usr/bin/env bash
# Runs the soak test (soak.c) in every configuration in parallel, for MCAX_TEST_SECONDS.
export MCAX_TEST_SECONDS=${MCAX_TEST_SECONDS:-$((${MCAX_TEST_FULL:-0} ? 60 : 10))}
export MCAX_TEST_THINNING=1 # it would leave some configurations without their only case
status=0
runs=()
for configuration in ${MCAX_TEST_SOAKS:?}; do
    CK_RUN_SUITE=$configuration "$MCAX_TEST_BUILDDIR/tests/faults/soak" &
    runs+=($!)
done
for run in "${runs[@]}"; do
    wait "$run" || status=1
done
exit "$status"
