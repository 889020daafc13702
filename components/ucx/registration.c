/* Registers memory with a pool's UCX context, on the core's helper threads, and writes tickets for it. */
#include "registration.h"

#include "pinning.h"
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/*
 * By UCX's own model, registering costs about 80 µs for each MiB, and a copy a little more. A registration also costs
 * two hand-overs between threads. So a buffer that is used once is copied unless it is large. A registration that is
 * kept pays unless its transfers are as small as those that UCX copies anyway.
 */
enum { MIN_SIZE_TO_CACHE = 16 << 10, MIN_SIZE_TO_REGISTER = 1 << 20 };

static const struct pool *pool_of(const mcax_btl_domain_t *domain)
{
    return (const struct pool *)((const char *)domain - offsetof(struct pool, domain));
}

void registration_adapt_connection(struct endpoint *endpoint)
{
    mcax_btl_domain_t *domain = &endpoint->pool->domain;
    domain->min_size_to_cache = MIN_SIZE_TO_CACHE;
    domain->min_size_to_register = MIN_SIZE_TO_REGISTER;
    endpoint->connection->domain = endpoint->uses_native_rma ? domain : NULL;
    endpoint->connection->is_packets_only = !endpoint->uses_native_rma;
}

/* UCX ignores `prot`, and always asks the kernel for write access. */
static mcax_status_t register_host_memory(ucp_context_h context, const mcax_btl_memory_t *memory, ucp_mem_h *memh)
{
    if (memory->is_only_read && pinning_would_copy_file(memory->base, memory->size))
        return mcax_fail(MCAX_UNSUPPORTED, "the memory is a private mapping of a file, and UCX registers memory only "
                                           "for writing, which would copy every page; for RDMA, read the file into "
                                           "ordinary memory");
    const ucs_status_t result = ucx_map_memory(context, memory->base, memory->size, UCS_MEMORY_TYPE_HOST, memh);
    return result == UCS_OK ? MCAX_OK : pinning_explain_failure(memory->base, memory->size, ucp.status_string(result));
}

static mcax_status_t pack_rkey(ucp_context_h context, ucp_mem_h memh, void **handle)
{
    void *rkey;
    size_t size;
    mcax_status_t status = ucx_check(ucp.rkey_pack(context, memh, &rkey, &size), "UCX cannot pack the memory's rkey");
    if (status != MCAX_OK)
        return status;
    struct registration *registration = malloc(sizeof *registration + size);
    if (registration) {
        *registration = (struct registration){.memh = memh, .rkey_size = size};
        memcpy(registration->rkey, rkey, size);
        *handle = registration;
    }
    ucp.rkey_buffer_release(rkey);
    return registration ? MCAX_OK : mcax_fail(MCAX_NO_RESOURCE, "out of memory for a packed rkey");
}

mcax_status_t ucx_register(mcax_btl_domain_t *domain, const mcax_btl_memory_t *memory, void **handle)
{
    const struct pool *pool = pool_of(domain);
    ucp_mem_h memh = NULL;
    mcax_status_t status = memory->gpu ? gpu_register(&pool->gpu, pool->context, memory->base, memory->size, &memh)
                                       : register_host_memory(pool->context, memory, &memh);
    if (status != MCAX_OK)
        return status;
    status = pack_rkey(pool->context, memh, handle);
    if (status != MCAX_OK)
        ucp.mem_unmap(pool->context, memh);
    return status;
}

/* UCX's registration cache is off, so this destroys the adapter's memory region. */
void ucx_deregister(mcax_btl_domain_t *domain, void *handle)
{
    struct registration *registration = handle;
    ucp.mem_unmap(pool_of(domain)->context, registration->memh);
    free(registration);
}

mcax_status_t ucx_pack_ticket(void *opaque, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                              void **exposure)
{
    (void)exposure;
    const struct endpoint *endpoint = opaque;
    if (!memory->registration)
        return mcax_fail(MCAX_UNSUPPORTED, "%s",
                         endpoint->pool->config->rma == RMA_MESSAGES
                             ? "the memory's owner has set btl_ucx_rma=messages"
                             : "UCX has no RDMA transport between the two processes; see UCX_NET_DEVICES and UCX_TLS");
    const struct registration *registration = memory->registration->handle;
    const struct ticket_head head = {(uintptr_t)memory->base, memory->gpu != NULL};
    if (registration->rkey_size > MCAX_BTL_MAX_TICKET - sizeof head)
        return mcax_fail(MCAX_UNSUPPORTED,
                         "UCX's rkey has %zu bytes, which is too long; name fewer adapters in the "
                         "owner's UCX_NET_DEVICES",
                         registration->rkey_size);
    memcpy(mempcpy(ticket, &head, sizeof head), registration->rkey, registration->rkey_size);
    *ticket_size = sizeof head + registration->rkey_size;
    return MCAX_OK;
}
