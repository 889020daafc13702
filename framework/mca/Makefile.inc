mca_sources = \
	framework/mca/arena.c \
	framework/mca/arena.h \
	framework/mca/counters.c \
	framework/mca/error.c \
	framework/mca/error.h \
	framework/mca/exclusions.c \
	framework/mca/framework.c \
	framework/mca/identity.c \
	framework/mca/identity.h \
	framework/mca/install.c \
	framework/mca/install.h \
	framework/mca/internal.h \
	framework/mca/log.c \
	framework/mca/log.h \
	framework/mca/mca.c \
	framework/mca/mca.h \
	framework/mca/mpirun.c \
	framework/mca/number.c \
	framework/mca/number.h \
	framework/mca/open_mpi.c \
	framework/mca/open_mpi.h \
	framework/mca/param_file.c \
	framework/mca/param_file.h \
	framework/mca/plugin.c \
	framework/mca/plugin.h \
	framework/mca/registry.c \
	framework/mca/rejections.c \
	framework/mca/rejections.h \
	framework/mca/repository.c \
	framework/mca/selection.c \
	framework/mca/selection.h \
	framework/mca/sources.c \
	framework/mca/sources.h \
	framework/mca/spelling.c \
	framework/mca/stdio_guard.c \
	framework/mca/text.c \
	framework/mca/text.h \
	framework/mca/value.c \
	framework/mca/value.h

libmcax_la_SOURCES += $(mca_sources)
