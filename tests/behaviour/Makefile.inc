check_PROGRAMS += tests/behaviour/behaviour
TESTS += tests/behaviour/behaviour

harness_sources = \
	tests/behaviour/buffer.c \
	tests/behaviour/expect.c \
	tests/behaviour/harness.h \
	tests/behaviour/plan.c \
	tests/behaviour/role.h \
	tests/behaviour/runner.c \
	tests/behaviour/side.c \
	tests/behaviour/steps.c \
	tests/behaviour/suite.h \
	tests/behaviour/supervisor.c

tests_behaviour_behaviour_SOURCES = $(harness_sources) \
	tests/behaviour/catalogue.c \
	tests/behaviour/cases/argument.c \
	tests/behaviour/cases/atomic.c \
	tests/behaviour/cases/callback.c \
	tests/behaviour/cases/cancel.c \
	tests/behaviour/cases/completion.c \
	tests/behaviour/cases/connect.c \
	tests/behaviour/cases/context.c \
	tests/behaviour/cases/event_loop.c \
	tests/behaviour/cases/loss.c \
	tests/behaviour/cases/matching.c \
	tests/behaviour/cases/message.c \
	tests/behaviour/cases/notify.c \
	tests/behaviour/cases/process.c \
	tests/behaviour/cases/region.c \
	tests/behaviour/cases/resource.c \
	tests/behaviour/cases/revocation.c \
	tests/behaviour/cases/thread.c \
	tests/behaviour/cases/transfer.c
# A row in a table of cases leaves out the last fields where it has no use for them.
tests_behaviour_behaviour_CFLAGS = $(AM_CFLAGS) $(CHECK_CFLAGS) -Wno-missing-field-initializers
tests_behaviour_behaviour_LDFLAGS = -no-install
tests_behaviour_behaviour_LDADD = libmcax.la $(CHECK_LIBS)
if WITH_CUDA_TESTS
tests_behaviour_behaviour_CFLAGS += -DWITH_GPU
endif
if WITH_UCX
tests_behaviour_behaviour_CFLAGS += -DWITH_UCX
endif
