/* The kernel's copy between two processes. A pid can outlive its meaning, so each call is checked against the peer's
 * life. */
#include "smcuda.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>

static struct iovec vector_at(uint64_t address, size_t size)
{
    return (struct iovec){(void *)(uintptr_t)address, size}; /* NOLINT(performance-no-int-to-ptr): often the peer's */
}

static int copy(struct endpoint *endpoint, bool is_write, const struct iovec *ours, const struct iovec *theirs,
                size_t count, size_t bytes)
{
    if (is_write && !mcax_btl_peer_lives(endpoint->peer))
        return ESRCH;
    ssize_t moved = is_write ? process_vm_writev(endpoint->pid, ours, count, theirs, count, 0)
                             : process_vm_readv(endpoint->pid, ours, count, theirs, count, 0);
    if (moved != (ssize_t)bytes)
        return moved < 0 ? errno : EFAULT;
    return is_write || mcax_btl_peer_lives(endpoint->peer) ? 0 : ESRCH;
}

int cma_read(struct endpoint *endpoint, void *data, uint64_t address, size_t size)
{
    const struct iovec ours = {data, size}, theirs = vector_at(address, size);
    return copy(endpoint, false, &ours, &theirs, 1, size);
}

int cma_move(struct endpoint *endpoint, const struct route *route, const struct chunk *chunk, enum counter counter)
{
    struct iovec local[CHUNK_SPANS], remote[CHUNK_SPANS];
    size_t count = chunk_span_count(chunk), bytes = 0;
    for (size_t i = 0; i < count; i++) {
        mcax_span_t span = chunk_span(chunk, i);
        local[i] = vector_at(route->base + span.local, span.size);
        remote[i] = vector_at(route->memory + span.remote, span.size);
        bytes += span.size;
    }
    int error = route->is_owner ? copy(endpoint, !route->is_put, remote, local, count, bytes)
                                : copy(endpoint, route->is_put, local, remote, count, bytes);
    if (error == 0)
        mcax_count(&endpoint->module->counters[counter], (int64_t)bytes);
    return error;
}

/* No error here proves a death. Packets will either get through or fail with the peer. */
mcax_status_t cma_verdict(struct endpoint *endpoint, int error)
{
    if (error == 0)
        return MCAX_OK;
    if (error == ENOMEM || !mcax_btl_peer_lives(endpoint->peer))
        return MCAX_UNSUPPORTED;
    if (error == EFAULT)
        return mcax_fail(MCAX_SYSTEM, "part of the buffer or of the region is not mapped as the transfer needs; was it "
                                      "freed, made read-only, or a file that has shrunk?");
    if (atomic_exchange(&endpoint->in->can_cma, false))
        mcax_log(endpoint->module->instance, MCAX_LOG_INFO,
                 "pid %d: the path is now copy, since the kernel refuses cma: %s", endpoint->pid,
                 strerrordesc_np(error));
    return MCAX_UNREACHABLE;
}
