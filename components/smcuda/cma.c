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

/*
 * A sanitizer judges a CMA call's buffers after the call has returned. For a helper that is too late: the initiator may
 * have seen COPY_ENDED by then and finished the transfer, and another thread here may rightly have reused the memory.
 * So ThreadSanitizer is told to ignore that one call, as tests/smcuda/asan.supp tells AddressSanitizer.
 */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreWritesBegin(const char *file, int line);
void AnnotateIgnoreWritesEnd(const char *file, int line);
#define IGNORE_ACCESSES(edge) AnnotateIgnoreWrites##edge(__FILE__, __LINE__) /* reads too, despite the name */
#else
#define IGNORE_ACCESSES(edge) ((void)0)
#endif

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

/* The arguments of one CMA call: a chunk's spans, and the three bytes that job.c explains. */
struct blocks {
    struct iovec in_initiator[CHUNK_SPANS + 3], in_target[CHUNK_SPANS + 3];
    size_t count, bytes;
};

static void add_block(struct blocks *blocks, uint64_t in_initiator, uint64_t in_target, size_t size)
{
    blocks->in_initiator[blocks->count] = iovec_at(in_initiator, size);
    blocks->in_target[blocks->count++] = iovec_at(in_target, size);
    blocks->bytes += size;
}

int cma_copy_chunk(struct endpoint *endpoint, const struct chunk *chunk, const mcax_transfer_t *transfer,
                   const struct target_memory *target)
{
    struct blocks blocks;
    blocks.count = blocks.bytes = 0;
    for (size_t i = 0, count = chunk_span_count(chunk); i < count; i++) {
        mcax_span_t span = chunk_span(chunk, i);
        add_block(&blocks, (uintptr_t)transfer->base + span.local,
                  rkey_of_span(target, chunk->begin.index + i)->address + span.remote, span.size);
    }
    int error = cma_copy(endpoint, transfer->is_put, blocks.in_initiator, blocks.in_target, blocks.count, blocks.bytes);
    if (error == 0)
        mcax_count(&endpoint->module->counters[COUNT_CMA_BYTES], (int64_t)blocks.bytes);
    return error;
}

/* Adds a copy of one byte within the mailbox, from one process's mapping of it to the other's, as the data goes. */
static void add_mailbox_byte(struct blocks *blocks, const struct mailbox *mailbox, size_t from, size_t to)
{
    bool is_put = mailbox->job.work.is_put;
    add_block(blocks, mailbox->job.mailbox + (is_put ? from : to), (uintptr_t)mailbox + (is_put ? to : from), 1);
}

int cma_copy_job_chunk(struct endpoint *endpoint, const struct chunk *chunk)
{
    const struct mailbox *mailbox = endpoint->in;
    const struct job_work *work = &mailbox->job.work;
    struct blocks blocks;
    blocks.count = blocks.bytes = 0;
    uint64_t bytes = 0;
    add_mailbox_byte(&blocks, mailbox, offsetof(struct mailbox, job.begun), offsetof(struct mailbox, job.copy_state));
    add_mailbox_byte(&blocks, mailbox, offsetof(struct mailbox, gate), offsetof(struct mailbox, gate));
    for (size_t i = 0, count = chunk_span_count(chunk); i < count; i++) {
        mcax_span_t span = chunk_span(chunk, i);
        add_block(&blocks, work->initiator_base + span.local, work->target_base + span.remote, span.size);
        bytes += span.size;
    }
    add_mailbox_byte(&blocks, mailbox, offsetof(struct mailbox, job.ended), offsetof(struct mailbox, job.copy_state));
    IGNORE_ACCESSES(Begin);
    int error = cma_copy(endpoint, !work->is_put, blocks.in_target, blocks.in_initiator, blocks.count, blocks.bytes);
    IGNORE_ACCESSES(End);
    if (error == 0)
        mcax_count(&endpoint->module->counters[COUNT_HELPED_BYTES], (int64_t)bytes);
    return error;
}

/*
 * No errno value proves that the peer has died, so even then the transfer is only declined. The core falls back to
 * packets, which either arrive or fail when the core finds that the peer is lost. ESRCH gets no warning, since an
 * exiting peer gives it a moment before its life token ends.
 */
mcax_status_t cma_status_from_errno(struct endpoint *endpoint, int error)
{
    if (error == 0)
        return MCAX_OK;
    if (error == ENOMEM || error == EFAULT || !mcax_btl_peer_lives(endpoint->peer))
        return MCAX_UNSUPPORTED;
    if (atomic_exchange(&endpoint->in->can_cma, false))
        mcax_log(endpoint->module->instance,
                 error == ESRCH || atomic_exchange(&endpoint->module->has_warned_of_cma, true) ? MCAX_LOG_INFO
                                                                                               : MCAX_LOG_WARNING,
                 "%s: the path changes from cma to copy, which is slower, because the kernel now refuses CMA: %s. A "
                 "process may have changed its user or added a seccomp filter; memory from mcax_alloc is not affected",
                 endpoint->name, strerrordesc_np(error));
    return MCAX_UNREACHABLE;
}
