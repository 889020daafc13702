check_PROGRAMS += tests/mca/suite tests/mca/plans tests/mca/host
TESTS += tests/mca/suite tests/mca/plans tests/mca/reference.sh
EXTRA_DIST += tests/mca/reference.sh contrib/mcax-params.conf contrib/parameter-reference docs/parameters.md

mca_sandbox = tests/mca/sandbox.c tests/mca/sandbox.h
mca_test_btls = tests/mca/plugins/test_btls.c tests/mca/plugins/test_btls.h

tests_mca_suite_SOURCES = $(mca_sandbox) $(mca_test_btls) \
	tests/mca/files.c \
	tests/mca/info.c \
	tests/mca/loading.c \
	tests/mca/selection.c \
	tests/mca/services.c \
	tests/mca/sources.c \
	tests/mca/suite.c \
	tests/mca/suite.h \
	tests/mca/values.c
tests_mca_suite_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS) -DMCAX_LIB_TO_ETC='"$(LIB_TO_ETC)"'
if WITH_SMCUDA
tests_mca_suite_CPPFLAGS += -DWITH_SMCUDA
endif
tests_mca_suite_LDADD = libmcax.la $(CHECK_LIBS)

tests_mca_plans_SOURCES = tests/mca/plans.c $(mca_sandbox) $(mca_sources)
tests_mca_plans_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS) -I$(srcdir)/framework
tests_mca_plans_LDFLAGS = -Wl,--wrap=calloc
tests_mca_plans_LDADD = -lltdl $(CHECK_LIBS)

tests_mca_host_SOURCES = tests/mca/host.c

# libtool makes a shared object only if it is told where that would be installed.
mca_test_link = -module -avoid-version -shared -rpath /uninstalled
check_LTLIBRARIES += \
	tests/mca/plugins/test_btls.la \
	tests/mca/plugins/libdriver.la \
	tests/mca/plugins/needy.la \
	tests/mca/plugins/unlinked.la

tests_mca_plugins_test_btls_la_SOURCES = $(mca_test_btls) tests/mca/plugins/constructors.c
tests_mca_plugins_test_btls_la_LDFLAGS = $(mca_test_link)
tests_mca_plugins_test_btls_la_LIBADD = libmcax.la

tests_mca_plugins_libdriver_la_SOURCES = tests/mca/plugins/driver.c
tests_mca_plugins_libdriver_la_LDFLAGS = $(mca_test_link)
tests_mca_plugins_libdriver_la_LIBADD = libmcax.la

# libdriver.so is passed straight to the linker, so that libtool adds no run path into the build folder. A copy of the
# plugin then looks for the driver only beside itself.
tests_mca_plugins_needy_la_SOURCES = $(mca_test_btls) tests/mca/plugins/needy.c
tests_mca_plugins_needy_la_LDFLAGS = $(mca_test_link) \
	-Wl,--no-as-needed,tests/mca/plugins/.libs/libdriver.so -Wl,-rpath,'$$ORIGIN'
tests_mca_plugins_needy_la_LIBADD = libmcax.la
EXTRA_tests_mca_plugins_needy_la_DEPENDENCIES = tests/mca/plugins/libdriver.la

tests_mca_plugins_unlinked_la_SOURCES = $(tests_mca_plugins_needy_la_SOURCES)
tests_mca_plugins_unlinked_la_LDFLAGS = $(mca_test_link) -Wl,-z,lazy
tests_mca_plugins_unlinked_la_LIBADD = libmcax.la

# Rewrites the reference in docs/parameters.md from the tables.
.PHONY: parameter-reference
parameter-reference: all
	MCAX_COMPONENT_PATH="$(BUILT_COMPONENT_PATH)" $(srcdir)/contrib/parameter-reference framework/tools/mcax \
		$(srcdir)/docs/parameters.md >parameters.md.new
	mv parameters.md.new $(srcdir)/docs/parameters.md
