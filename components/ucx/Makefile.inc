plugin_LTLIBRARIES += components/ucx/mcax_btl_ucx.la

components_ucx_mcax_btl_ucx_la_SOURCES = \
	components/ucx/bounce.c \
	components/ucx/bounce.h \
	components/ucx/component.c \
	components/ucx/connect.c \
	components/ucx/descriptors.c \
	components/ucx/devices.c \
	components/ucx/devices.h \
	components/ucx/drive.c \
	components/ucx/gpu.c \
	components/ucx/gpu.h \
	components/ucx/gpu_modules.c \
	components/ucx/gpu_modules.h \
	components/ucx/handle_reuse.c \
	components/ucx/handle_reuse.h \
	components/ucx/imports.c \
	components/ucx/imports.h \
	components/ucx/library.c \
	components/ucx/library.h \
	components/ucx/log.c \
	components/ucx/log.h \
	components/ucx/packet.c \
	components/ucx/packet.h \
	components/ucx/packet_ep.c \
	components/ucx/packet_worker.c \
	components/ucx/pinning.c \
	components/ucx/pinning.h \
	components/ucx/pool.c \
	components/ucx/pool.h \
	components/ucx/progress.c \
	components/ucx/ptr_array.c \
	components/ucx/ptr_array.h \
	components/ucx/rdma_ports.c \
	components/ucx/rdma_ports.h \
	components/ucx/registration.c \
	components/ucx/registration.h \
	components/ucx/remote.c \
	components/ucx/resources.c \
	components/ucx/resources.h \
	components/ucx/reverse_ep.c \
	components/ucx/rma.c \
	components/ucx/rma.h \
	components/ucx/rma_op.c \
	components/ucx/send_desc.c \
	components/ucx/send_desc.h \
	components/ucx/settings.c \
	components/ucx/settings.h \
	components/ucx/startup.c \
	components/ucx/tcp_sender.c \
	components/ucx/transfer.c \
	components/ucx/transports.c \
	components/ucx/transports.h \
	components/ucx/ucx.h \
	components/ucx/user_lists.c \
	components/ucx/user_lists.h \
	components/ucx/wakeup.c \
	components/ucx/wakeup.h \
	components/ucx/worker_ep.c
components_ucx_mcax_btl_ucx_la_CPPFLAGS = $(AM_CPPFLAGS) $(UCX_CPPFLAGS)
# UCX's own headers use GNU C keywords.
components_ucx_mcax_btl_ucx_la_CFLAGS = $(AM_CFLAGS) -std=gnu11 $(LTO_CFLAGS) -fvisibility=hidden
# nodelete: UCX keeps pointers to our log handler and to the functions of descriptors.c until the process exits.
components_ucx_mcax_btl_ucx_la_LDFLAGS = $(PLUGIN_LINK) $(UCX_RUNPATH) -Wl,-z,nodelete
components_ucx_mcax_btl_ucx_la_LIBADD = libmcax.la
