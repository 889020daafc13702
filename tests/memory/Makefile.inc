# Host memory that is not ordinary, on every path. It uses framework/verify's harness, and librunner.la.
check_PROGRAMS += tests/memory/kinds
TESTS += tests/memory/kinds

tests_memory_kinds_SOURCES = \
	tests/memory/accesses.c \
	tests/memory/catalogue.c \
	tests/memory/fallback.c \
	tests/memory/files.c \
	tests/memory/kernels.c \
	tests/memory/kinds.h \
	tests/memory/rights.c
tests_memory_kinds_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_memory_kinds_LDFLAGS = -no-install
tests_memory_kinds_LDADD = $(runner_libs)
