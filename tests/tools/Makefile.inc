check_PROGRAMS += tests/tools/test_tools tests/tools/mcax_lossy
TESTS += tests/tools/test_tools

tests_tools_test_tools_SOURCES = \
	tests/tools/bench.c \
	tests/tools/command.c \
	tests/tools/examples.c \
	tests/tools/fetch_failures.c \
	tests/tools/folders.c \
	tests/tools/lying_server.c \
	tests/tools/main.c \
	tests/tools/names.c \
	tests/tools/open_mpi_files.c \
	tests/tools/serve.c \
	tests/tools/shell.c \
	tests/tools/shell.h \
	tests/tools/transfer.c
tests_tools_test_tools_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/framework $(CHECK_CFLAGS) $(built_cppflags)
tests_tools_test_tools_LDADD = libmcax.la $(CHECK_LIBS)

# A second build of the command whose transfers lose bytes (see lossy.c), to show that the benchmark detects that.
# It also has two hooks for the tests of folders.
tests_tools_mcax_lossy_SOURCES = $(framework_tools_mcax_SOURCES) tests/tools/lossy.c
tests_tools_mcax_lossy_LDFLAGS = $(AM_LDFLAGS) \
	-Wl,--wrap=mcax_send,--wrap=mcax_put,--wrap=mcax_getv,--wrap=mcax_read,--wrap=mcax_put_signal \
	-Wl,--wrap=mcax_get,--wrap=mcax_gpu_copy,--wrap=mcax_close
tests_tools_mcax_lossy_LDADD = libmcax.la
