#!/usr/bin/env bash
# Runs the cases of gpu.c on the mock driver.
set -euo pipefail
LD_LIBRARY_PATH=$MCAX_TEST_BUILDDIR/tests/cuda/mock/.libs:$LD_LIBRARY_PATH exec "$MCAX_TEST_BUILDDIR/tests/rdma/gpu"
