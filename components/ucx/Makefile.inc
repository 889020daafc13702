plugin_LTLIBRARIES += components/ucx/mcax_btl_ucx.la

components_ucx_mcax_btl_ucx_la_SOURCES = \
	components/ucx/component.c \
	components/ucx/connect.c \
	components/ucx/library.c \
	components/ucx/library.h \
	components/ucx/memory.c \
	components/ucx/packet.c \
	components/ucx/pool.c \
	components/ucx/slots.c \
	components/ucx/transfer.c \
	components/ucx/ucx.h
components_ucx_mcax_btl_ucx_la_CPPFLAGS = $(AM_CPPFLAGS) $(UCX_CPPFLAGS)
# UCX's own headers use GNU's keywords.
components_ucx_mcax_btl_ucx_la_CFLAGS = $(AM_CFLAGS) -std=gnu11 $(LTO_CFLAGS) -fvisibility=hidden
# nodelete: UCX keeps our log handler for good.
components_ucx_mcax_btl_ucx_la_LDFLAGS = $(PLUGIN_LINK) $(UCX_RUNPATH) -Wl,-z,nodelete
components_ucx_mcax_btl_ucx_la_LIBADD = libmcax.la
