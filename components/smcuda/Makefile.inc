plugin_LTLIBRARIES += components/smcuda/mcax_btl_smcuda.la
components_smcuda_mcax_btl_smcuda_la_SOURCES = \
	components/smcuda/bulk.c \
	components/smcuda/bulk_copy.c \
	components/smcuda/cma.c \
	components/smcuda/component.c \
	components/smcuda/connect.c \
	components/smcuda/doorbell.c \
	components/smcuda/gpu.c \
	components/smcuda/gpu_ipc.c \
	components/smcuda/gpu_vmm.h \
	components/smcuda/gpu_vmm_export.c \
	components/smcuda/gpu_vmm_import.c \
	components/smcuda/helper.c \
	components/smcuda/job.c \
	components/smcuda/layout.h \
	components/smcuda/mapped_copy.c \
	components/smcuda/ring.c \
	components/smcuda/rkey.c \
	components/smcuda/smcuda.h \
	components/smcuda/transfer.c
components_smcuda_mcax_btl_smcuda_la_CFLAGS = $(AM_CFLAGS) $(LTO_CFLAGS) -fvisibility=hidden
components_smcuda_mcax_btl_smcuda_la_LDFLAGS = $(PLUGIN_LINK)
components_smcuda_mcax_btl_smcuda_la_LIBADD = libmcax.la
