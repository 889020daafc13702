# The tcp btl's own mechanisms, judged by its counters. It uses framework/verify's harness, and librunner.la.
check_PROGRAMS += tests/tcp/tcp
TESTS += tests/tcp/tcp

tests_tcp_tcp_SOURCES = \
	tests/tcp/catalogue.c \
	tests/tcp/gathering.c \
	tests/tcp/looks.c \
	tests/tcp/recall.c \
	tests/tcp/settings.c \
	tests/tcp/stripes.c \
	tests/tcp/stripes.h \
	tests/tcp/zero_copy.c
tests_tcp_tcp_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_tcp_tcp_LDFLAGS = -no-install
tests_tcp_tcp_LDADD = $(runner_libs)
