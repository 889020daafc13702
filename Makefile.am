ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/framework/include
AM_CFLAGS = -std=c11 -Wall -Wextra -pthread

plugindir = $(libdir)/mcax
PLUGIN_LINK = -module -avoid-version -shared -Wl,-z,now -Wl,-z,defs

lib_LTLIBRARIES = libmcax.la
libmcax_la_SOURCES =
libmcax_la_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/framework
libmcax_la_LIBADD = -lltdl -lxxhash

bin_PROGRAMS =
plugin_LTLIBRARIES =
check_PROGRAMS =
check_LTLIBRARIES =
TESTS =
EXTRA_DIST =
CLEANFILES =

include framework/mca/Makefile.inc
include framework/link/Makefile.inc
include framework/core/Makefile.inc
include framework/tools/Makefile.inc
include components/smcuda/Makefile.inc
include contrib/examples/Makefile.inc
include tests/mca/Makefile.inc
include tests/behaviour/Makefile.inc
include tests/tools/Makefile.inc
