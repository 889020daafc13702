# The GPU tests: the check of the Driver API declarations, the mock driver, the probe, and the test cases.
cuda_cppflags = $(ptx_cppflags) $(CUDA_CPPFLAGS)

check_PROGRAMS += tests/cuda/api
TESTS += tests/cuda/api
tests_cuda_api_SOURCES = tests/cuda/api.c
tests_cuda_api_CPPFLAGS = $(cuda_cppflags) -I$(srcdir)/components

# The mock driver, built as tests/cuda/mock/.libs/libcuda.so.1. It is never installed, but libtool builds a shared
# object only when it is given an -rpath.
check_LTLIBRARIES += tests/cuda/mock/libcuda.la
tests_cuda_mock_libcuda_la_SOURCES = \
	tests/cuda/mock/backing.c \
	tests/cuda/mock/capture.c \
	tests/cuda/mock/context.c \
	tests/cuda/mock/control.h \
	tests/cuda/mock/copy.c \
	tests/cuda/mock/driver.c \
	tests/cuda/mock/event.c \
	tests/cuda/mock/for_ucx.c \
	tests/cuda/mock/hold.c \
	tests/cuda/mock/ipc.c \
	tests/cuda/mock/leaks.c \
	tests/cuda/mock/kernel.c \
	tests/cuda/mock/memory.c \
	tests/cuda/mock/mock.h \
	tests/cuda/mock/obsolete.c \
	tests/cuda/mock/peer.c \
	tests/cuda/mock/ptx.h \
	tests/cuda/mock/ptx_parse.c \
	tests/cuda/mock/ptx_run.c \
	tests/cuda/mock/stream.c \
	tests/cuda/mock/traffic.c \
	tests/cuda/mock/vmm.c
tests_cuda_mock_libcuda_la_CPPFLAGS = $(cuda_cppflags)
tests_cuda_mock_libcuda_la_CFLAGS = -std=c11 -Wall -Wextra $(WERROR_CFLAGS) -pthread -fvisibility=hidden
tests_cuda_mock_libcuda_la_LDFLAGS = -shared -version-info 1:0:0 -rpath /uninstalled -Wl,-z,nodelete -Wl,-Bsymbolic
AM_TESTS_ENVIRONMENT += export MCAX_TEST_DRIVER='$(abs_builddir)/tests/cuda/mock/.libs' PTXAS='$(PTXAS)';

check_LTLIBRARIES += tests/cuda/mock/libnvidia-ml.la
tests_cuda_mock_libnvidia_ml_la_SOURCES = tests/cuda/mock/nvml.c
tests_cuda_mock_libnvidia_ml_la_LDFLAGS = -shared -version-info 1:0:0 -rpath /uninstalled

# GPU memory between machines. It runs only in the guest of tests/rdma.
if WITH_UCX
check_PROGRAMS += tests/rdma/gpu
tests_rdma_gpu_SOURCES = tests/cuda/cases/gpu.c tests/rdma/gpu.c tests/rdma/gpudirect.c tests/rdma/gpudirect.h \
	tests/rdma/verbs.c
tests_rdma_gpu_CPPFLAGS = $(cuda_cppflags) $(UCX_CPPFLAGS)
tests_rdma_gpu_CFLAGS = $(cases_cflags) $(built_cppflags) -std=gnu11
tests_rdma_gpu_LDFLAGS = -no-install -export-dynamic
tests_rdma_gpu_LDADD = $(runner_libs)
EXTRA_tests_rdma_gpu_DEPENDENCIES = tests/cuda/mock/libcuda.la tests/cuda/mock/libnvidia-ml.la
endif
EXTRA_DIST += tests/rdma/gpu.sh

check_PROGRAMS += tests/cuda/probe/probe
tests_cuda_probe_probe_SOURCES = \
	tests/cuda/probe/ask_batches.c \
	tests/cuda/probe/ask_capture.c \
	tests/cuda/probe/ask_containers.c \
	tests/cuda/probe/ask_contexts.c \
	tests/cuda/probe/ask_host.c \
	tests/cuda/probe/ask_ipc.c \
	tests/cuda/probe/ask_lifetimes.c \
	tests/cuda/probe/ask_machine.c \
	tests/cuda/probe/ask_ordering.c \
	tests/cuda/probe/ask_peers.c \
	tests/cuda/probe/ask_pointers.c \
	tests/cuda/probe/ask_timings.c \
	tests/cuda/probe/ask_vmm.c \
	tests/cuda/probe/driver.c \
	tests/cuda/probe/driver.h \
	tests/cuda/probe/gpu.c \
	tests/cuda/probe/main.c \
	tests/cuda/probe/peer.c \
	tests/cuda/probe/probe.h \
	tests/cuda/probe/spans.c \
	tests/cuda/probe/spin.ptx
tests_cuda_probe_probe_CPPFLAGS = $(cuda_cppflags)

# What only the bundle of contrib/gpu-check runs.
check_PROGRAMS += tests/cuda/bundle/copy_rate
tests_cuda_bundle_copy_rate_SOURCES = tests/cuda/bundle/copy_rate.c
tests_cuda_bundle_copy_rate_CPPFLAGS = $(cuda_cppflags)
tests_cuda_bundle_copy_rate_LDFLAGS = -no-install
tests_cuda_bundle_copy_rate_LDADD = libmcax.la
EXTRA_DIST += tests/cuda/bundle/gpu_memory.py tests/cuda/bundle/nixl_beside_ucx.py tests/cuda/bundle/nixl_trial.py

check_PROGRAMS += tests/cuda/gpu
TESTS += tests/cuda/gpu tests/cuda/tools.sh
if HAVE_PTXAS
TESTS += tests/cuda/ptx.sh
endif
EXTRA_DIST += tests/cuda/bundle-run tests/cuda/ptx.sh tests/cuda/tools.sh
tests_cuda_gpu_SOURCES = \
	tests/cuda/cases/batch.c \
	tests/cuda/cases/cache.c \
	tests/cuda/cases/catalogue.c \
	tests/cuda/cases/channels.c \
	tests/cuda/cases/context.c \
	tests/cuda/cases/devices.c \
	tests/cuda/cases/fault.c \
	tests/cuda/cases/gpu.c \
	tests/cuda/cases/gpu.h \
	tests/cuda/cases/kernel.c \
	tests/cuda/cases/imports.c \
	tests/cuda/cases/layers.c \
	tests/cuda/cases/mock.c \
	tests/cuda/cases/mock_capture.c \
	tests/cuda/cases/mock_holds.c \
	tests/cuda/cases/mock_peers.c \
	tests/cuda/cases/mock_rules.h \
	tests/cuda/cases/path.c \
	tests/cuda/cases/pinning.c \
	tests/cuda/cases/queries.c \
	tests/cuda/cases/staging.c \
	tests/cuda/cases/queued.c \
	tests/cuda/cases/relay.c \
	tests/cuda/cases/stream.c \
	tests/cuda/cases/vmm.c
tests_cuda_gpu_CPPFLAGS = $(cuda_cppflags)
tests_cuda_gpu_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_cuda_gpu_LDFLAGS = -no-install
tests_cuda_gpu_LDADD = $(runner_libs)
