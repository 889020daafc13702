# HOST:PORT, HOST:PORT/NAME and secret_file. It uses framework/verify's harness, and the namespaces of tests/cluster.
check_PROGRAMS += tests/names/names
TESTS += tests/names/names

tests_names_names_SOURCES = \
	tests/names/catalogue.c \
	tests/names/names.h \
	tests/names/naming.c \
	tests/names/protocol.c \
	tests/names/resolving.c \
	tests/names/routes.c \
	tests/names/secret_file.c \
	tests/names/steps.c
tests_names_names_CFLAGS = $(cases_cflags)
tests_names_names_LDFLAGS = -no-install
tests_names_names_LDADD = $(network_libs) -lsodium
