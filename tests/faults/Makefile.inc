# Fault injection, resource limits, scale and the soak test. All use framework/verify's harness, and librunner.la.
check_PROGRAMS += tests/faults/faults tests/faults/soak
TESTS += tests/faults/faults tests/faults/soak.sh
EXTRA_DIST += contrib/soak tests/faults/soak.sh tests/fuzz tests/layers tests/models

tests_faults_faults_SOURCES = \
	tests/faults/catalogue.c \
	tests/faults/heap.c \
	tests/faults/inject.c \
	tests/faults/inject.h \
	tests/faults/inject_socket.c \
	tests/faults/injection.c \
	tests/faults/limit.c \
	tests/faults/names.c \
	tests/faults/scale.c
tests_faults_faults_CFLAGS = $(cases_cflags) $(built_cppflags) -U_FORTIFY_SOURCE
tests_faults_faults_LDFLAGS = -no-install -Wl,--export-dynamic
tests_faults_faults_LDADD = $(runner_libs)

tests_faults_soak_SOURCES = \
	tests/faults/soak.c \
	tests/faults/soak.h \
	tests/faults/soak_actor.c \
	tests/faults/soak_receiver.c
tests_faults_soak_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_faults_soak_LDFLAGS = -no-install
tests_faults_soak_LDADD = $(runner_libs)

# The configurations that soak.sh runs.
soaks = smcuda
if WITH_TCP
soaks += tcp
endif
if WITH_UCX
soaks += ucx
endif
if WITH_CUDA_TESTS
soaks += gpu
endif
AM_TESTS_ENVIRONMENT += export MCAX_TEST_SOAKS='$(soaks)';
