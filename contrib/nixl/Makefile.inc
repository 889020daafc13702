nixl_LTLIBRARIES += contrib/nixl/libplugin_MCAX.la
dist_nixl_DATA = contrib/nixl/mcax-builds

contrib_nixl_libplugin_MCAX_la_SOURCES = \
	contrib/nixl/abi.h \
	contrib/nixl/builds.cpp \
	contrib/nixl/builds.h \
	contrib/nixl/context.cpp \
	contrib/nixl/context.h \
	contrib/nixl/counters.cpp \
	contrib/nixl/counters.h \
	contrib/nixl/engine.cpp \
	contrib/nixl/engine.h \
	contrib/nixl/error.cpp \
	contrib/nixl/error.h \
	contrib/nixl/metadata.cpp \
	contrib/nixl/metadata.h \
	contrib/nixl/notifications.cpp \
	contrib/nixl/notifications.h \
	contrib/nixl/peers.cpp \
	contrib/nixl/peers.h \
	contrib/nixl/plugin.cpp \
	contrib/nixl/progress_thread.cpp \
	contrib/nixl/progress_thread.h \
	contrib/nixl/regions.cpp \
	contrib/nixl/regions.h \
	contrib/nixl/requests.cpp \
	contrib/nixl/requests.h \
	contrib/nixl/wakeup.cpp \
	contrib/nixl/wakeup.h
contrib_nixl_libplugin_MCAX_la_CXXFLAGS = $(AM_CXXFLAGS) -fvisibility=hidden
# NIXL loads it through a link, and $ORIGIN is then the link's folder, where `mcax nixl` links mcax-lib to $(libdir).
# nodelete: NIXL unloads plugins while their engines are alive. The map hides libstdc++'s templates.
contrib_nixl_libplugin_MCAX_la_LDFLAGS = -Wl,-rpath,'$$ORIGIN/mcax-lib' $(PLUGIN_LINK) -Wl,-z,nodelete \
	-Wl,--version-script=$(srcdir)/contrib/nixl/plugin.map
# It is linked as C: for C++ libtool passes -nostdlib, which leaves out the runtimes that flags like -fsanitize ask for.
contrib_nixl_libplugin_MCAX_la_LINK = $(LIBTOOL) $(AM_V_lt) --tag=CC $(LIBTOOLFLAGS) --mode=link $(CCLD) -pthread \
	$(CFLAGS) $(contrib_nixl_libplugin_MCAX_la_LDFLAGS) $(LDFLAGS) -o $@
contrib_nixl_libplugin_MCAX_la_LIBADD = libmcax.la -lxxhash -lstdc++
EXTRA_contrib_nixl_libplugin_MCAX_la_DEPENDENCIES = contrib/nixl/plugin.map

# The launcher finds the plugin from where it lies, so that an installed tree can be moved.
bin_SCRIPTS = contrib/nixl/mcax-nixl
CLEANFILES += contrib/nixl/mcax-nixl
contrib/nixl/mcax-nixl: contrib/nixl/launcher.py Makefile
	$(AM_V_GEN)$(MKDIR_P) contrib/nixl && \
		sed 's|^BIN_TO_LIB = .*|BIN_TO_LIB = "$(BIN_TO_LIB)"|' $(srcdir)/contrib/nixl/launcher.py >$@ && chmod +x $@
