check_PROGRAMS += tests/valgrind/memcheck
TESTS += tests/valgrind/memcheck
tests_valgrind_memcheck_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_valgrind_memcheck_LDFLAGS = -no-install
tests_valgrind_memcheck_LDADD = $(runner_libs)
