/*
 * Decides whether GPU memory may go to UCX. It may only where every RDMA adapter of the UCX context reads and writes
 * that memory itself (GPUDirect RDMA). Otherwise UCX would copy it, or emulate puts and gets with messages that no
 * deregistration stops, while the path said ucx:rma. Each refusal has a reason, with which the core then stages.
 *
 * The kernel has two ways to give an adapter GPU memory. With the module nvidia-peermem, registering the pointer is
 * enough, so UCX needs no CUDA support, and CUDA may start after UCX. With dma-buf, UCX's CUDA module has to export the
 * memory first. See gpu_modules.h for when that module is loaded.
 */
#ifndef UCX_GPU_H
#define UCX_GPU_H

#include "settings.h"

#include <mcax/btl.h>

enum { MAX_MEMORY_DOMAINS = 64, MAX_ADAPTER_NAME = 32 };

/* What one UCX context can do with GPU memory. Constant once gpu_init_context has returned. */
struct gpu_support {
    const char *why_not; /* NULL, or a string constant that says why the context can take no GPU memory at all */
    /* The name of each RDMA adapter, at the index of its UCX memory domain. The other names are empty. */
    char adapters[MAX_MEMORY_DOMAINS][MAX_ADAPTER_NAME];
};

/*
 * Use it in place of ucp_init, after every other change to `settings`. It fills `gpu`, and needs no lock.
 * `may_emulate` says that UCX has to keep its emulation of puts and gets, as btl_ucx_rma=native needs over TCP.
 */
ucs_status_t gpu_init_context(struct gpu_support *gpu, struct settings *settings, bool may_emulate,
                              const ucp_params_t *params, ucp_context_h *context);

/* Sets `takes_gpu_memory` and `why_no_gpu_memory` for a peer. */
void gpu_adapt_connection(const struct gpu_support *gpu, bool uses_native_rma, mcax_btl_connection_t *connection);

/*
 * Use it in place of ucp_mem_map for GPU memory, whether peers will access it or it is only a local buffer. It
 * registers exactly this range, and on every adapter, or fails with MCAX_UNSUPPORTED and the reason. ucp_mem_unmap
 * undoes it. It is slow, and needs no lock and no current CUDA context.
 */
mcax_status_t gpu_register(const struct gpu_support *gpu, ucp_context_h context, void *base, size_t size,
                           ucp_mem_h *handle);

#endif
