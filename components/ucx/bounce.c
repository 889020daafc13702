/* Allocating and registering a worker's bounce buffers. */
#include "bounce.h"

#include <sys/mman.h>

enum { MAPPING_SIZE = BOUNCE_POOL_SIZE + 1 };

/* They get a mapping of their own, since a forked child loses the pages that verbs have registered. */
mcax_status_t bounce_pool_create(struct bounce_pool *bounce, ucp_context_h context)
{
    bounce->memory = mmap(NULL, MAPPING_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bounce->memory == MAP_FAILED)
        return mcax_fail_errno("cannot allocate a UCX worker's bounce buffers");
    mcax_status_t status =
        ucx_check(ucx_map_memory(context, bounce->memory, MAPPING_SIZE, UCS_MEMORY_TYPE_HOST, &bounce->memh),
                  "cannot register a UCX worker's bounce buffers; see `ulimit -l`");
    if (status != MCAX_OK) {
        munmap(bounce->memory, MAPPING_SIZE);
        return status;
    }
    bounce->free_count = 0;
    for (size_t i = BOUNCE_BUFFERS; i-- > 0;)
        bounce_give_back(bounce, bounce->memory + i * BOUNCE_BUFFER_SIZE);
    return MCAX_OK;
}

void bounce_pool_destroy(struct bounce_pool *bounce, ucp_context_h context)
{
    ucp.mem_unmap(context, bounce->memh);
    munmap(bounce->memory, MAPPING_SIZE);
}
