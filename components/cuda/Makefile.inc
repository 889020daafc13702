plugin_LTLIBRARIES += \
	components/cuda/mcax_accelerator_cuda.la \
	components/cuda/mcax_rcache_gpusm.la \
	components/cuda/mcax_rcache_rgpusm.la

# SOURCE_DIR lets a C file embed a PTX file from the source tree with .incbin.
ptx_cppflags = $(AM_CPPFLAGS) -DSOURCE_DIR='"$(srcdir)"'

components_cuda_mcax_accelerator_cuda_la_SOURCES = \
	components/cuda/accelerator.c \
	components/cuda/accelerator.h \
	components/cuda/api.h \
	components/cuda/copy.c \
	components/cuda/driver.c \
	components/cuda/driver.h \
	components/cuda/event.c \
	components/cuda/gather.c \
	components/cuda/gather.h \
	components/cuda/gather.ptx \
	components/cuda/gather_abi.h \
	components/cuda/memory.c \
	components/cuda/peer_access.c \
	components/cuda/queue.c \
	components/cuda/shareable.c \
	components/cuda/vmm.c \
	components/cuda/vmm.h
components_cuda_mcax_accelerator_cuda_la_CPPFLAGS = $(ptx_cppflags)
components_cuda_mcax_accelerator_cuda_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
# nodelete: the plugin's fork handler, and its record of whether CUDA was initialised, must outlive each context.
components_cuda_mcax_accelerator_cuda_la_LDFLAGS = $(PLUGIN_LINK) -Wl,-z,nodelete
components_cuda_mcax_accelerator_cuda_la_LIBADD = libmcax.la
gather_user = components/cuda/mcax_accelerator_cuda_la-gather.lo
$(gather_user): components/cuda/gather.ptx

components_cuda_mcax_rcache_gpusm_la_SOURCES = components/cuda/cache.h components/cuda/gpusm.c
components_cuda_mcax_rcache_gpusm_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
components_cuda_mcax_rcache_gpusm_la_LDFLAGS = $(PLUGIN_LINK)
components_cuda_mcax_rcache_gpusm_la_LIBADD = libmcax.la

components_cuda_mcax_rcache_rgpusm_la_SOURCES = components/cuda/cache.h components/cuda/rgpusm.c
components_cuda_mcax_rcache_rgpusm_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
components_cuda_mcax_rcache_rgpusm_la_LDFLAGS = $(PLUGIN_LINK)
components_cuda_mcax_rcache_rgpusm_la_LIBADD = libmcax.la
