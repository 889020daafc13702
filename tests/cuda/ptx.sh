#!/bin/sh
# Checks that ptxas assembles the gather kernel for the oldest and the newest GPU architecture that it supports.
set -eu

for gpu in $("$PTXAS" --help | grep -oE "'sm_[0-9]+'" | tr -d "'" | sort -u -t _ -k 2n | sed -n '1p;$p'); do
    "$PTXAS" --gpu-name "$gpu" --warning-as-error --output-file /dev/null \
        "$MCAX_TEST_SRCDIR/components/cuda/gather.ptx"
    checked=$gpu
done
[ -n "${checked:-}" ]
