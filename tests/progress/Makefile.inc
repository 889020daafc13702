# Waiting, the lease and the choice of path. It uses framework/verify's harness, and librunner.la. libmcax hides the
# files of the core that have unit tests, so they are compiled in.
check_PROGRAMS += tests/progress/progress
TESTS += tests/progress/progress

tests_progress_progress_SOURCES = \
	framework/core/progress/linger.c \
	framework/core/util/backoff.c \
	framework/core/util/range_tree.c \
	tests/progress/backoff_rules.c \
	tests/progress/catalogue.c \
	tests/progress/contention.c \
	tests/progress/idle.c \
	tests/progress/lanes.c \
	tests/progress/lease.c \
	tests/progress/linger_rules.c \
	tests/progress/observe.c \
	tests/progress/observe.h \
	tests/progress/path.c \
	tests/progress/range_search.c \
	tests/progress/send_buffer.c \
	tests/progress/shared_steps.c \
	tests/progress/shared_steps.h \
	tests/progress/tiny_spans.c
tests_progress_progress_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_progress_progress_LDFLAGS = -no-install
tests_progress_progress_LDADD = $(runner_libs) -lxxhash
