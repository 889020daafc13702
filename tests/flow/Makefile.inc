# Flow control: credit, pauses, the window for gets, and fairness. It uses framework/verify's harness, and librunner.la.
check_PROGRAMS += tests/flow/flow
TESTS += tests/flow/flow

tests_flow_flow_SOURCES = \
	tests/flow/catalogue.c \
	tests/flow/credit.c \
	tests/flow/fairness.c \
	tests/flow/fan_in.c \
	tests/flow/get_window.c \
	tests/flow/numbered.c \
	tests/flow/numbered.h \
	tests/flow/pause.c \
	tests/flow/prefetch.c \
	tests/flow/slow_consumer.c
tests_flow_flow_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_flow_flow_LDFLAGS = -no-install
tests_flow_flow_LDADD = $(runner_libs)
