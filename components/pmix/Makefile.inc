plugin_LTLIBRARIES += components/pmix/mcax_launch_pmix.la

components_pmix_mcax_launch_pmix_la_SOURCES = components/pmix/pmix.c
components_pmix_mcax_launch_pmix_la_CPPFLAGS = $(AM_CPPFLAGS) $(PMIX_CPPFLAGS)
components_pmix_mcax_launch_pmix_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
# nodelete: PMIx's thread may call it after the last context has closed.
components_pmix_mcax_launch_pmix_la_LDFLAGS = $(PLUGIN_LINK) $(PMIX_RUNPATH) -Wl,-z,nodelete
components_pmix_mcax_launch_pmix_la_LIBADD = libmcax.la
