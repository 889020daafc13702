/*
 * CMA (cross-memory attach): the kernel copies between two processes, in process_vm_readv and process_vm_writev.
 *
 * Those calls name the peer by its pid, which another process can get once the peer has died. So the peer's life token
 * is checked before each write and after each read.
 */
#include "smcuda.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>

static struct iovec iovec_at(uint64_t address, size_t size)
{
    return (struct iovec){(void *)(uintptr_t)address, size}; /* NOLINT(performance-no-int-to-ptr): often the peer's */
}

static int cma_copy(struct endpoint *endpoint, bool is_write, const struct iovec *ours, const struct iovec *theirs,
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
    const struct iovec ours = {data, size}, theirs = iovec_at(address, size);
    return cma_copy(endpoint, false, &ours, &theirs, 1, size);
}

int cma_copy_chunk(struct endpoint *endpoint, const struct cma_addresses *addresses, const struct chunk *chunk,
                   enum counter counter)
{
    struct iovec local[CHUNK_SPANS], remote[CHUNK_SPANS];
    size_t count = chunk_span_count(chunk), bytes = 0;
    for (size_t i = 0; i < count; i++) {
        mcax_span_t span = chunk_span(chunk, i);
        local[i] = iovec_at(addresses->initiator_base + span.local, span.size);
        remote[i] = iovec_at(addresses->target_base + span.remote, span.size);
        bytes += span.size;
    }
    int error = addresses->is_target ? cma_copy(endpoint, !addresses->is_put, remote, local, count, bytes)
                                     : cma_copy(endpoint, addresses->is_put, local, remote, count, bytes);
    if (error == 0)
        mcax_count(&endpoint->module->counters[counter], (int64_t)bytes);
    return error;
}

/*
 * No errno value proves that the peer has died, so even then the transfer is only declined. The core falls back to
 * packets, which either arrive or fail when the core finds that the peer is lost.
 */
mcax_status_t cma_status_from_errno(struct endpoint *endpoint, int error)
{
    if (error == 0)
        return MCAX_OK;
    if (error == ENOMEM || !mcax_btl_peer_lives(endpoint->peer))
        return MCAX_UNSUPPORTED;
    if (error == EFAULT)
        return mcax_fail(MCAX_SYSTEM,
                         "the kernel cannot access part of the local buffer or of the peer's memory; check that "
                         "neither was freed, made read-only, or mapped from a file that has shrunk");
    if (atomic_exchange(&endpoint->in->can_cma, false))
        mcax_log(endpoint->module->instance, MCAX_LOG_INFO,
                 "pid %d: the path changes from cma to copy, because the kernel now refuses CMA: %s", endpoint->pid,
                 strerrordesc_np(error));
    return MCAX_UNREACHABLE;
}
