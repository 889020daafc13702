# The test cases of the API, and their harness. Both `mcax verify` and `make check` link these two libraries.
noinst_LTLIBRARIES = framework/verify/libharness.la framework/verify/libcases.la
# Rows in the tables of cases omit the trailing fields that they do not use, which -Wextra would warn about.
cases_cflags = $(AM_CFLAGS) -I$(srcdir)/framework -Wno-missing-field-initializers

framework_verify_libharness_la_SOURCES = \
	framework/verify/buffer.c \
	framework/verify/closed_stdio.c \
	framework/verify/closed_stdio.h \
	framework/verify/expect.c \
	framework/verify/harness.h \
	framework/verify/metrics.c \
	framework/verify/plan.c \
	framework/verify/range_set.c \
	framework/verify/remote.c \
	framework/verify/resource_usage.c \
	framework/verify/role.h \
	framework/verify/side.c \
	framework/verify/steps.c \
	framework/verify/suite.h \
	framework/verify/supervisor.c
framework_verify_libharness_la_CFLAGS = $(cases_cflags)

framework_verify_libcases_la_SOURCES = \
	framework/verify/cases/abort.c \
	framework/verify/cases/abort_eager.c \
	framework/verify/cases/abort_message.c \
	framework/verify/cases/argument.c \
	framework/verify/cases/atomic.c \
	framework/verify/cases/attach_later.c \
	framework/verify/cases/batch.c \
	framework/verify/cases/batch_property.c \
	framework/verify/cases/callback.c \
	framework/verify/cases/cancel.c \
	framework/verify/cases/completion.c \
	framework/verify/cases/connect.c \
	framework/verify/cases/context.c \
	framework/verify/cases/dormancy.c \
	framework/verify/cases/event_loop.c \
	framework/verify/cases/loss.c \
	framework/verify/cases/mask.c \
	framework/verify/cases/matching.c \
	framework/verify/cases/message.c \
	framework/verify/cases/notify.c \
	framework/verify/cases/probe_later.c \
	framework/verify/cases/process.c \
	framework/verify/cases/progress_some.c \
	framework/verify/cases/queue.c \
	framework/verify/cases/ranges.c \
	framework/verify/cases/region.c \
	framework/verify/cases/report.c \
	framework/verify/cases/resource.c \
	framework/verify/cases/revocation.c \
	framework/verify/cases/revoke.c \
	framework/verify/cases/signal.c \
	framework/verify/cases/thread.c \
	framework/verify/cases/transfer.c
framework_verify_libcases_la_CFLAGS = $(cases_cflags)

bin_PROGRAMS += framework/tools/mcax-verify
framework_tools_mcax_verify_SOURCES = \
	framework/verify/cases/all.c \
	framework/verify/diagnosis.c \
	framework/verify/diagnosis.h \
	framework/verify/main.c \
	framework/verify/suggest.c \
	framework/verify/suggest.h
framework_tools_mcax_verify_CFLAGS = $(cases_cflags)
framework_tools_mcax_verify_LDADD = framework/verify/libcases.la framework/verify/libharness.la libmcax.la
