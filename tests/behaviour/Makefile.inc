# The cases of framework/verify, under Check. librunner.la has main(), which other test programs use for their cases.
check_LTLIBRARIES += tests/behaviour/librunner.la
tests_behaviour_librunner_la_SOURCES = tests/behaviour/runner.c tests/behaviour/runner.h
tests_behaviour_librunner_la_CFLAGS = $(cases_cflags) $(CHECK_CFLAGS)
runner_libs = tests/behaviour/librunner.la framework/verify/libharness.la libmcax.la $(CHECK_LIBS)

check_PROGRAMS += tests/behaviour/behaviour
TESTS += tests/behaviour/behaviour
tests_behaviour_behaviour_SOURCES = tests/behaviour/catalogue.c framework/verify/cases/all.c
tests_behaviour_behaviour_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_behaviour_behaviour_LDFLAGS = -no-install
tests_behaviour_behaviour_LDADD = framework/verify/libcases.la $(runner_libs)

check_PROGRAMS += tests/behaviour/older_btl
TESTS += tests/behaviour/older_btl
tests_behaviour_older_btl_SOURCES = tests/behaviour/older_btl.c tests/behaviour/real_smcuda.h
tests_behaviour_older_btl_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_behaviour_older_btl_LDFLAGS = -no-install
tests_behaviour_older_btl_LDADD = framework/verify/libcases.la $(runner_libs)

check_PROGRAMS += tests/behaviour/reordering_btl
TESTS += tests/behaviour/reordering_btl
tests_behaviour_reordering_btl_SOURCES = tests/behaviour/reordering_btl.c tests/behaviour/real_smcuda.h
tests_behaviour_reordering_btl_CFLAGS = $(cases_cflags)
tests_behaviour_reordering_btl_LDFLAGS = -no-install
tests_behaviour_reordering_btl_LDADD = framework/verify/libcases.la $(runner_libs)

check_PROGRAMS += tests/behaviour/descriptors
TESTS += tests/behaviour/descriptors
tests_behaviour_descriptors_SOURCES = tests/behaviour/descriptors.c tests/behaviour/health_checks.c
tests_behaviour_descriptors_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_behaviour_descriptors_LDFLAGS = -no-install
tests_behaviour_descriptors_LDADD = $(runner_libs)

# Tells a catalogue which optional configurations this build can run.
built_cppflags =
if WITH_CUDA_TESTS
built_cppflags += -DWITH_GPU
endif
if WITH_TCP
built_cppflags += -DWITH_TCP
endif
if WITH_UCX
built_cppflags += -DWITH_UCX
endif
