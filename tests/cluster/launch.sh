#!/usr/bin/env bash
# Runs programs that find their peers by rank under Open MPI's mpirun.
set -euxo pipefail
PATH=$MCAX_TEST_BUILDDIR/framework/tools:$MCAX_TEST_BUILDDIR/contrib/examples:$MCAX_TEST_BUILDDIR/tests/cluster:$PATH
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo

launch() {
    timeout 120 mpirun --oversubscribe --host localhost:8 -n "$@"
}

[[ $(hash_table 2>&1) == *"no PMIx launcher started this process; start it with mpirun"* ]]
for btl in smcuda tcp ucx; do
    [[ $MCAX_COMPONENT_PATH == */components/$btl/* ]] || continue
    [[ $(MCAX_BTL=$btl launch 4 hash_table | grep -c 'found all 4000 keys') == 4 ]]
done
[[ $(launch 1 hash_table) == *'found all 1000 keys'* ]]
launch 3 ranks
[[ $(launch 2 mcax bench --quick --tsv latency | grep -c '^latency') == 4 ]]
[[ $(launch 3 mcax bench 2>&1) == *'needs two ranks'* ]]
