EXTRA_DIST += tests/cluster/launch.sh tests/cluster/lsan.supp tests/cluster/tools.sh tests/cluster/tsan.supp
EXTRA_DIST += tests/cluster/cluster_check.sh tests/cluster/launch_far.sh tests/cluster/ucx_or_tcp.sh

# Network namespaces as machines, for any test program.
check_LTLIBRARIES += tests/cluster/libnetwork.la
tests_cluster_libnetwork_la_SOURCES = \
	tests/cluster/cluster.h \
	tests/cluster/connections.c \
	tests/cluster/connections.h \
	tests/cluster/network.c \
	tests/cluster/shaping.c \
	tests/cluster/shaping.h
tests_cluster_libnetwork_la_CFLAGS = $(cases_cflags)
network_libs = tests/cluster/libnetwork.la $(runner_libs)

if WITH_TCP
check_PROGRAMS += tests/cluster/cluster
TESTS += tests/cluster/cluster tests/cluster/cluster_check.sh tests/cluster/tools.sh
tests_cluster_cluster_SOURCES = \
	tests/cluster/chaos.c \
	tests/cluster/cluster.c \
	tests/cluster/fault.c \
	tests/cluster/link.c \
	tests/cluster/multipath.c \
	tests/cluster/pool.c \
	tests/cluster/traffic.c \
	tests/cluster/traffic.h
tests_cluster_cluster_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_cluster_cluster_LDFLAGS = -no-install
tests_cluster_cluster_LDADD = $(network_libs)

check_PROGRAMS += tests/cluster/benchmark
TESTS += tests/cluster/benchmark
tests_cluster_benchmark_CFLAGS = $(cases_cflags)
tests_cluster_benchmark_LDFLAGS = -no-install
tests_cluster_benchmark_LDADD = $(network_libs)
endif

if WITH_UCX
check_PROGRAMS += tests/cluster/ucx
TESTS += tests/cluster/ucx
tests_cluster_ucx_SOURCES = \
	tests/cluster/messages.c \
	tests/cluster/messages.h \
	tests/cluster/ucx_catalogue.c \
	tests/cluster/ucx_devices.c \
	tests/cluster/ucx_packets.c \
	tests/cluster/ucx_registration.c \
	tests/cluster/ucx_resources.c \
	tests/cluster/ucx_settings.c \
	tests/cluster/ucx_settings.h \
	tests/cluster/ucx_shim.c \
	tests/cluster/ucx_shim.h \
	tests/cluster/ucx_slow_registration.c \
	tests/cluster/ucx_startup.c \
	tests/cluster/ucx_threads.c \
	tests/cluster/ucx_window.c
tests_cluster_ucx_CFLAGS = $(cases_cflags) $(UCX_CPPFLAGS) -std=gnu11
tests_cluster_ucx_LDFLAGS = -no-install
tests_cluster_ucx_LDADD = $(network_libs)
if WITH_TCP
TESTS += tests/cluster/ucx_or_tcp.sh
endif
endif

if WITH_PMIX
check_PROGRAMS += tests/cluster/ranks
TESTS += tests/cluster/launch.sh
tests_cluster_ranks_LDADD = libmcax.la
if WITH_TCP
check_PROGRAMS += tests/cluster/rings
TESTS += tests/cluster/launch_far.sh
tests_cluster_rings_LDADD = libmcax.la
endif
endif

if WITH_TCP
check_PROGRAMS += tests/cluster/deadlines tests/cluster/reach
TESTS += tests/cluster/deadlines tests/cluster/reach
tests_cluster_deadlines_SOURCES = tests/cluster/deadlines.c tests/cluster/messages.c tests/cluster/messages.h
tests_cluster_deadlines_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_cluster_deadlines_LDFLAGS = -no-install
tests_cluster_deadlines_LDADD = $(network_libs)

tests_cluster_reach_SOURCES = \
	tests/cluster/listening.c \
	tests/cluster/messages.c tests/cluster/messages.h \
	tests/cluster/reach.c \
	tests/cluster/recipes.c \
	tests/cluster/scene.c tests/cluster/scene.h \
	tests/cluster/topologies.c
tests_cluster_reach_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_cluster_reach_LDFLAGS = -no-install
tests_cluster_reach_LDADD = $(network_libs)
endif
