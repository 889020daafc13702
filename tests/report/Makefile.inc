# `mcax status`, warn_after, and what reports cost. It uses framework/verify's harness, and librunner.la.
check_PROGRAMS += tests/report/report
TESTS += tests/report/report

tests_report_report_SOURCES = \
	tests/report/catalogue.c \
	tests/report/cost.c \
	tests/report/instructions.c \
	tests/report/overdue.c \
	tests/report/status.c \
	tests/report/texts.c
tests_report_report_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_report_report_LDFLAGS = -no-install
tests_report_report_LDADD = $(runner_libs)
