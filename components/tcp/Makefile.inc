plugin_LTLIBRARIES += components/tcp/mcax_btl_tcp.la
components_tcp_mcax_btl_tcp_la_SOURCES = \
	components/tcp/buffer.c \
	components/tcp/component.c \
	components/tcp/endpoint.c \
	components/tcp/poll.c \
	components/tcp/receive.c \
	components/tcp/round.c \
	components/tcp/send.c \
	components/tcp/striped_packet.c \
	components/tcp/tcp.h \
	components/tcp/thread_pool.c \
	components/tcp/ucx_devices.c \
	components/tcp/wire.h
components_tcp_mcax_btl_tcp_la_CFLAGS = $(AM_CFLAGS) $(LTO_CFLAGS) -fvisibility=hidden
components_tcp_mcax_btl_tcp_la_LDFLAGS = $(PLUGIN_LINK)
components_tcp_mcax_btl_tcp_la_LIBADD = libmcax.la
