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

# What mpirun passes on. Its --mca is never obeyed, and warns once if it seems to be meant for mcax.
info=(mcax info --parsable --level 5)
said=$(launch 2 --mca spin_time 5us --mca btl self,vader "${info[@]}" 2>&1)
[[ $(grep -c ' warning: ' <<<"$said") == 1 && $said == *"OMPI_MCA_spin_time, "*"mpirun -x MCAX_SPIN_TIME=5us"* ]]
[[ $said == *spin_time:value:200us* && $said == *btl:source:default* ]]
[[ $(launch 1 --mca btl self "${info[@]}" 2>&1) == *"warning: OMPI_MCA_btl, "*"mpirun -x MCAX_BTL=self"* ]]

# A program that has Open MPI's libraries has a use for that setting itself.
open_mpi=$(ldd "$(command -v mpirun)" | grep -o '/[^ ]*/libopen-pal[^ ]*')
preload=(-x LD_PRELOAD="$open_mpi" -x ASAN_OPTIONS="${ASAN_OPTIONS:-}:verify_asan_link_order=0")
said=$(launch 1 --mca btl self "${preload[@]}" "${info[@]}" 2>&1)
[[ $said == *btl:source:default* && $said != *' warning: '* ]]

# One tune file serves both mpirun and mcax.
tune=$(mktemp)
trap 'rm -f "$tune"' EXIT
echo '-x MCAX_SPIN_TIME=5us -x SOME_VARIABLE=1 -mca btl self' >"$tune"
said=$(launch 1 --tune "$tune" -x MCAX_PARAM_FILES="$tune" "${info[@]}" 2>&1)
[[ $said == *spin_time:value:5us* && $said == *btl:value:self* && $said != *' warning: '* ]]
