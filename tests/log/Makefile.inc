# The log, and how errors name peers. It uses framework/verify's harness, and the namespaces of tests/cluster.
check_PROGRAMS += tests/log/log
TESTS += tests/log/log

tests_log_log_SOURCES = \
	tests/log/callback.c \
	tests/log/catalogue.c \
	tests/log/fallbacks.c \
	tests/log/lines.c \
	tests/log/lines.h \
	tests/log/naming.c
tests_log_log_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_log_log_LDFLAGS = -no-install
tests_log_log_LDADD = $(network_libs)
