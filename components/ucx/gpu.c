/* The conditions under which GPU memory goes to UCX: those of the machine, of a UCX context, a peer and a range. */
#include "gpu.h"

#include "gpu_modules.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first release in which UCX's emulation of puts and gets can be turned off. */
enum { MIN_UCX_MINOR = 22 };

/* ---- The machine ---- */

/* These are the files that UCX looks for. */
static bool has_peer_memory_module(void)
{
    return access("/sys/module/nvidia_peermem/version", F_OK) == 0 ||
           access("/sys/module/nv_peer_mem/version", F_OK) == 0 ||
           access("/sys/kernel/mm/memory_peers/nv_mem/version", F_OK) == 0;
}

/* The calls of libibverbs that has_dma_buf_adapter needs. Their objects are opaque here. */
struct verbs {
    void **(*get_device_list)(int *count);
    void (*free_device_list)(void **devices);
    void *(*open_device)(void *device);
    int (*close_device)(void *context);
    void *(*alloc_pd)(void *context);
    int (*dealloc_pd)(void *domain);
    void *(*reg_dmabuf_mr)(void *domain, uint64_t offset, size_t size, uint64_t address, int fd, int access);
};

/* No attribute tells. But only a driver that takes dma-bufs gets as far as finding that a descriptor is invalid. */
static bool takes_dma_buf(const struct verbs *ibv, void *device)
{
    void *context = ibv->open_device(device), *domain = context ? ibv->alloc_pd(context) : NULL;
    const bool is_taken = domain && !ibv->reg_dmabuf_mr(domain, 0, (size_t)getpagesize(), 0, -1, 0) && errno == EBADF;
    if (domain)
        ibv->dealloc_pd(domain);
    if (context)
        ibv->close_device(context);
    return is_taken;
}

/* As for UCX's own calls, a definition that the process has already comes first. */
static void *find_verb(void *library, const char *name)
{
    void *function = dlsym(RTLD_DEFAULT, name);
    return function ? function : dlsym(library, name);
}

static bool has_dma_buf_adapter(void)
{
    void *library =
        access("/sys/class/infiniband", F_OK) == 0 ? dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NODELETE) : NULL;
    if (!library)
        return false;
    struct verbs ibv;
#define FIND(name) (ibv.name = (__typeof__(ibv.name))find_verb(library, "ibv_" #name))
    const bool has_calls = FIND(get_device_list) && FIND(free_device_list) && FIND(open_device) && FIND(close_device) &&
                           FIND(alloc_pd) && FIND(dealloc_pd) && FIND(reg_dmabuf_mr);
#undef FIND
    void **devices = has_calls ? ibv.get_device_list(NULL) : NULL;
    bool is_found = false;
    for (void **device = devices; device && *device && !is_found; device++)
        is_found = takes_dma_buf(&ibv, *device);
    if (devices)
        ibv.free_device_list(devices);
    dlclose(library);
    return is_found;
}

/* Whether the application has already initialised the GPU's driver. */
static bool is_gpu_running(mcax_module_t accelerator)
{
    const mcax_accelerator_ops_t *ops = accelerator.ops;
    return ops && ops->queue_for(accelerator.module, &(mcax_gpu_uuid_t){0}, &(mcax_gpu_queue_t *){0},
                                 &(mcax_gpu_uuid_t){0}) == MCAX_OK;
}

/* ---- A UCX context ---- */

static const char *why_machine_cannot(bool has_accelerator, bool may_emulate)
{
    if (!has_accelerator)
        return "this context has no accelerator";
    if (!has_peer_memory_module() && !has_dma_buf_adapter())
        return "no RDMA adapter of this machine can reach GPU memory: the kernel module nvidia-peermem is not loaded, "
               "and no adapter's driver takes a dma-buf";
    if (ucp.major == 1 && ucp.minor < MIN_UCX_MINOR)
        return "mcax gives GPU memory only to UCX 1.22 or later, since older releases may emulate puts and gets";
    if (may_emulate)
        return "with btl_ucx_rma=native, UCX may emulate puts and gets; set btl_ucx_rma=auto";
    return NULL;
}

/*
 * Leaves UCX only zero-copy protocols for GPU memory, whatever the user's variables say. A short get is then no
 * exception: normally the adapter puts its bytes in the completion entry, from where the CPU would have to copy them.
 */
static bool allow_only_zero_copy(struct settings *settings)
{
    static const char *const forced[][2] = {
        {"PROTO_EMULATION_ENABLE", "n"},
        {"RC_VERBS_TX_INLINE_RESP", "0"},
        {"RC_MLX5_TX_INLINE_RESP", "0"},
        {"DC_MLX5_TX_INLINE_RESP", "0"},
    };
    for (size_t i = 0; i < sizeof forced / sizeof *forced; i++)
        if (settings_force(settings, forced[i][0], forced[i][1], "the CPU could be made to copy GPU memory") != MCAX_OK)
            return false;
    return true;
}

/* No call lists a context's devices, so this parses lines such as "resource 1 : md 1 dev 1 flags -- rc_mlx5/mlx5_0:1".
 */
static bool find_adapters(struct gpu_support *gpu, ucp_context_h context)
{
    char *text = NULL;
    size_t size;
    FILE *memory_file = open_memstream(&text, &size);
    if (!memory_file)
        return false;
    ucp.context_print_info(context, memory_file);
    bool is_found = false;
    const char *line = fclose(memory_file) == 0 ? text : NULL;
    for (; line && (line = strstr(line, "resource ")) != NULL; line++) {
        char number[4], transport[16], adapter[MAX_ADAPTER_NAME];
        if (sscanf(line, "resource %*s : md %3[0-9] dev %*s flags %*s %15[^/]/%31[^:\n]", number, transport, adapter) !=
            3)
            continue;
        const unsigned long domain = strtoul(number, NULL, 10);
        const bool does_rma =
            strncmp(transport, "rc_", 3) == 0 || strncmp(transport, "dc_", 3) == 0 || strcmp(transport, "srd") == 0;
        if (does_rma && domain < MAX_MEMORY_DOMAINS && strcmp(transport, "rc_gda") != 0) {
            memcpy(gpu->adapters[domain], adapter, sizeof adapter);
            is_found = true;
        }
    }
    free(text);
    return is_found;
}

static const char *why_context_cannot(struct gpu_support *gpu, ucp_context_h context, bool was_gpu_running)
{
    if (!find_adapters(gpu, context))
        return "UCX uses no RDMA adapter; see UCX_NET_DEVICES and UCX_TLS";
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (has_peer_memory_module() ||
        (ucp.context_query(context, &attributes) == UCS_OK && attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)))
        return NULL;
    if (!was_gpu_running && !getenv("UCX_MODULES"))
        return "CUDA was initialised after UCX had started, so UCX cannot export GPU memory as a dma-buf; initialise "
               "CUDA before the first connection to another machine, set UCX_MODULES=all, or load nvidia-peermem";
    return "UCX has no transport cuda_copy, so it cannot export GPU memory as a dma-buf; use a UCX that was built with "
           "CUDA and check UCX_TLS and UCX_MODULES, or load nvidia-peermem";
}

/* The CUDA modules pay even with nvidia-peermem, since they tell UCX which adapter is nearest to a GPU. */
ucs_status_t gpu_init_context(struct gpu_support *gpu, struct settings *settings, bool may_emulate,
                              const ucp_params_t *params, ucp_context_h *context)
{
    const mcax_module_t accelerator = mcax_find_module(settings->instance, "accelerator", NULL);
    *gpu = (struct gpu_support){.why_not = why_machine_cannot(accelerator.ops != NULL, may_emulate)};
    if (!gpu->why_not && !allow_only_zero_copy(settings))
        gpu->why_not = "this UCX does not let mcax turn off its emulation of puts and gets";
    const bool wants_cuda = !gpu->why_not && is_gpu_running(accelerator);
    ucs_status_t result = init_context_with_modules(wants_cuda, params, settings->config, context);
    if (result == UCS_OK && !gpu->why_not)
        gpu->why_not = why_context_cannot(gpu, *context, wants_cuda);
    return result;
}

/* ---- A peer ---- */

void gpu_adapt_connection(const struct gpu_support *gpu, bool uses_native_rma, mcax_btl_connection_t *connection)
{
    const char *why_not = gpu->why_not;
    if (!uses_native_rma)
        why_not = "puts and gets do not go by RDMA to this peer; see btl_ucx_rma and UCX_NET_DEVICES";
    connection->takes_gpu_memory = !why_not;
    connection->why_no_gpu_memory = why_not;
}

/* ---- A range ---- */

/*
 * ucp_mem_map passes over an adapter that does not take GPU memory, and still succeeds. The packed rkey begins with the
 * set of memory domains that have taken it.
 */
static mcax_status_t check_adapters(const struct gpu_support *gpu, ucp_context_h context, ucp_mem_h handle)
{
    void *packed;
    size_t size;
    uint64_t domains = 0;
    if (ucx_check(ucp.rkey_pack(context, handle, &packed, &size), "cannot pack the rkey of GPU memory") != MCAX_OK)
        return MCAX_UNSUPPORTED;
    if (size >= sizeof domains)
        memcpy(&domains, packed, sizeof domains);
    ucp.rkey_buffer_release(packed);
    for (unsigned i = 0; i < MAX_MEMORY_DOMAINS; i++)
        if (gpu->adapters[i][0] && !(domains & UCS_BIT(i)))
            return mcax_fail(
                MCAX_UNSUPPORTED,
                "UCX has not registered this GPU memory with the adapter %s; list only adapters that reach "
                "the GPU in UCX_NET_DEVICES, and unset UCX_IB_GPU_DIRECT_RDMA and UCX_MAX_HCA_PER_GPU",
                gpu->adapters[i]);
    return MCAX_OK;
}

/* UCX widens a range to its whole allocation only in its registration cache, which is off. */
mcax_status_t gpu_register(const struct gpu_support *gpu, ucp_context_h context, void *base, size_t size,
                           ucp_mem_h *handle)
{
    if (gpu->why_not)
        return mcax_fail(MCAX_UNSUPPORTED, "%s", gpu->why_not);
    ucp_mem_h mapped;
    if (ucx_check(ucx_map_memory(context, base, size, UCS_MEMORY_TYPE_CUDA, &mapped),
                  "an RDMA adapter has refused this GPU memory, as it does for managed memory, for a GPU without "
                  "GPUDirect RDMA, and when the GPU's BAR1 is full") != MCAX_OK)
        return MCAX_UNSUPPORTED;
    mcax_status_t status = check_adapters(gpu, context, mapped);
    if (status == MCAX_OK)
        *handle = mapped;
    else
        ucp.mem_unmap(context, mapped);
    return status;
}
