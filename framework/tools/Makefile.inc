bin_PROGRAMS += framework/tools/mcax

framework_tools_mcax_SOURCES = \
	framework/tools/main.c \
	framework/tools/tool.c \
	framework/tools/tool.h \
	framework/tools/info.c
framework_tools_mcax_LDADD = libmcax.la
