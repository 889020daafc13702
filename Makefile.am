ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/framework/include
# The three -f options take the indirection out of calls and thread-local variables on the send path.
AM_CFLAGS = -std=c11 -Wall -Wextra $(WERROR_CFLAGS) -pthread \
	-fno-plt -fno-semantic-interposition -ftls-model=initial-exec
AM_CXXFLAGS = -std=c++17 -Wall -Wextra $(WERROR_CFLAGS) -pthread -fno-plt
# Programs and plugins find libmcax from where they lie, so that an installed tree can be moved.
AM_LDFLAGS = -Wl,-rpath,'$$ORIGIN/$(BIN_TO_LIB)'
# The path is padded because glibc's loader compares whole words after the $. Were those to reach past the end of the
# text, Valgrind would report an invalid read whenever a plugin is loaded.
PLUGIN_LINK = -module -avoid-version -shared -Wl,-z,now -Wl,-z,defs -Wl,-rpath,'$$ORIGIN/./././././..'

plugindir = $(libdir)/mcax
# Apart from $(plugindir), where every file is a component.
nixldir = $(libdir)/mcax-nixl
pkgconfigdir = $(libdir)/pkgconfig
bashcompletiondir = $(datadir)/bash-completion/completions
zshcompletiondir = $(datadir)/zsh/site-functions

include_HEADERS = framework/include/mcax.h
pkginclude_HEADERS = framework/include/mcax/accelerator.h framework/include/mcax/btl.h \
	framework/include/mcax/component.h framework/include/mcax/launch.h framework/include/mcax/rcache.h
pkgconfig_DATA = mcax.pc
dist_bashcompletion_DATA = contrib/completion/mcax
dist_zshcompletion_DATA = contrib/completion/_mcax

lib_LTLIBRARIES = libmcax.la
libmcax_la_SOURCES =
libmcax_la_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/framework -DMCAX_LIB_TO_ETC='"$(LIB_TO_ETC)"'
libmcax_la_CFLAGS = $(AM_CFLAGS) $(LTO_CFLAGS)
libmcax_la_LIBADD = -lltdl -lsodium -lxxhash
# nodelete: thread destructors and fork handlers outlive dlclose.
libmcax_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/framework/libmcax.map \
	-Wl,-z,nodelete -Wl,-z,now -Wl,-z,defs -Wl,-Bsymbolic-functions
EXTRA_libmcax_la_DEPENDENCIES = framework/libmcax.map

bin_PROGRAMS =
plugin_LTLIBRARIES =
nixl_LTLIBRARIES =
check_PROGRAMS =
check_LTLIBRARIES =
TESTS =
python_dist = contrib/python/benchmark contrib/python/examples contrib/python/extension contrib/python/pyproject.toml \
	contrib/python/MANIFEST.in contrib/python/release contrib/python/setup.py contrib/python/src/mcax contrib/python/tests
EXTRA_DIST = .ci .clang-format .clang-tidy .gitignore CHANGELOG.md README.md contrib/btl-sockets contrib/check \
	contrib/cluster-check contrib/debian contrib/gpu-check contrib/lib contrib/plot-bandwidth contrib/quickstart \
	contrib/manual docs ruff.toml \
	$(python_dist) \
	framework/libmcax.map tests/abi tests/install
# Here, so that the tarball has them even where it is made without the NIXL plugin.
EXTRA_DIST += contrib/nixl/examples contrib/nixl/launcher.py contrib/nixl/plugin.map
CLEANFILES =

include framework/mca/Makefile.inc
include framework/link/Makefile.inc
include framework/core/Makefile.inc
include framework/tools/Makefile.inc
include framework/verify/Makefile.inc
include docs/Makefile.inc
if WITH_SMCUDA
include components/smcuda/Makefile.inc
endif
if WITH_CUDA
include components/cuda/Makefile.inc
endif
if WITH_TCP
include components/tcp/Makefile.inc
endif
if WITH_UCX
include components/ucx/Makefile.inc
endif
if WITH_PMIX
include components/pmix/Makefile.inc
endif
if WITH_NIXL
include contrib/nixl/Makefile.inc
endif
include contrib/examples/Makefile.inc
include tests/mca/Makefile.inc
include tests/behaviour/Makefile.inc
if WITH_SMCUDA
include tests/smcuda/Makefile.inc
endif
if WITH_TCP
include tests/tcp/Makefile.inc
endif
include tests/tools/Makefile.inc
include tests/cluster/Makefile.inc
if WITH_SMCUDA
if WITH_TCP
include tests/log/Makefile.inc
include tests/names/Makefile.inc
endif
endif
if WITH_UCX
include tests/rdma/Makefile.inc
endif
include tests/nixl/Makefile.inc

# ---- Tests ----

# Tests use the uninstalled plugins, and read no parameter file of the user's.
AM_TESTS_ENVIRONMENT = \
	export MCAX_TEST_BUILDDIR='$(abs_builddir)' MCAX_TEST_SRCDIR='$(abs_srcdir)'; \
	export MCAX_COMPONENT_PATH="$(BUILT_COMPONENT_PATH)"; \
	export MCAX_LINK_INTERFACES=lo UCX_NET_DEVICES=lo; \
	export HOME='$(abs_builddir)/tests/home'; $(MKDIR_P) "$$HOME";

if WITH_CUDA_TESTS
include tests/cuda/Makefile.inc
endif
include tests/faults/Makefile.inc
include tests/flow/Makefile.inc
include tests/report/Makefile.inc
include tests/memory/Makefile.inc
if WITH_SMCUDA
include tests/progress/Makefile.inc
include tests/valgrind/Makefile.inc
endif

.PHONY: check-programs
check-programs: $(check_PROGRAMS) $(check_LTLIBRARIES)

clean-local:
	rm -rf manual tests/home

# ---- Installation ----

# libtool links each plugin again as it installs it, against the installed libmcax. Naming the target through a
# variable adds to Automake's rule instead of replacing it.
install_plugins = install-pluginLTLIBRARIES install-nixlLTLIBRARIES
$(install_plugins): install-libLTLIBRARIES

install-data-local: install-manual install-function-pages install-examples install-site-parameters

# The site's parameter file starts as the sample, which sets nothing. Once it exists it is the administrator's: it is
# never replaced, and is removed only if it is still the sample.
site_parameters = '$(DESTDIR)$(sysconfdir)/mcax-params.conf'
.PHONY: install-site-parameters uninstall-site-parameters
install-site-parameters:
	$(MKDIR_P) '$(DESTDIR)$(sysconfdir)'
	test -e $(site_parameters) || test -L $(site_parameters) || \
		$(INSTALL_DATA) $(srcdir)/contrib/mcax-params.conf $(site_parameters)

uninstall-site-parameters:
	test -L $(site_parameters) || ! cmp -s $(srcdir)/contrib/mcax-params.conf $(site_parameters) || \
		rm -f $(site_parameters)

# The .la files hold absolute paths, and nothing reads them. Without them libtool cannot uninstall.
install-data-hook:
	rm -f '$(DESTDIR)$(libdir)/libmcax.la' '$(DESTDIR)$(nixldir)/libplugin_MCAX.la'
	for la in $(plugin_LTLIBRARIES); do rm -f "$(DESTDIR)$(plugindir)/$${la##*/}"; done

uninstall-local: uninstall-manual uninstall-function-pages uninstall-examples uninstall-site-parameters
	rm -f '$(DESTDIR)$(libdir)'/libmcax.so* '$(DESTDIR)$(nixldir)/libplugin_MCAX.so'
	for la in $(plugin_LTLIBRARIES); do rm -f "$(DESTDIR)$(plugindir)/$$(basename $$la .la).so"; done
