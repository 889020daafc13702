/*
 * What the initiator's public functions share: checking an access against the remote, and doing it inline. Then the
 * calling thread uses the region's mapping with no operation, no lock and no fence. A hazard pointer keeps a revocation
 * from unmapping it meanwhile.
 */
#ifndef CORE_RMA_ACCESS_H
#define CORE_RMA_ACCESS_H

#include "core/rma/path.h"

/* The most that one list takes. */
enum { MAX_SPANS = 1 << 28 };

/* ---- Checks. Each that fails sets the error message ---- */

static inline bool remote_allows(const mcax_remote_t *remote, unsigned access, uint64_t offset, uint64_t size)
{
    return (remote->shape.access & access) == access && fits(offset, size, remote->shape.size);
}

/* For an access that remote_allows has refused. */
mcax_status_t fail_denied(const mcax_remote_t *remote, unsigned access, uint64_t offset, uint64_t size)
    __attribute__((cold));
mcax_status_t fail_too_many_spans(size_t count) __attribute__((cold));
mcax_status_t fail_atomic_op(mcax_atomic_op_t op) __attribute__((cold));

/*
 * Checks, under the lock, that a word inside the region can take an atomic. It passes every word of a remote that has
 * failed, so that this failure is reported instead, and of one that has several extents and is not attached yet.
 */
mcax_status_t remote_check_word(const mcax_remote_t *remote, uint64_t offset, size_t width);

static inline bool is_word_aligned(unsigned misalignment, uint64_t offset, size_t width)
{
    return ((misalignment + offset) & (width - 1)) == 0;
}

/* ---- The hazard pointer ---- */

/* Returns whether the remote is visible. If so, its mappings stay valid until release_mapping. */
static inline bool acquire_mapping(mcax_remote_t *remote, struct thread *thread)
{
    atomic_store_explicit(&thread->mapping_in_use, remote, memory_order_relaxed);
    if (likely(remote->has_membarrier))
        atomic_signal_fence(memory_order_seq_cst); /* pairs with remotes_fence_inline_copies */
    else
        atomic_exchange(&thread->mapping_in_use, remote);
    const bool is_visible = atomic_load(&remote->is_visible);
    if (!is_visible)
        atomic_store_explicit(&thread->mapping_in_use, NULL, memory_order_release);
    return is_visible;
}

/* An operation has finished within its call. If it had a completion, an event loop learns of that. */
static inline mcax_status_t finish_inline(const mcax_completion_t *done)
{
    if (done)
        progress_signal_eventfd(done->mcax);
    return MCAX_OK;
}

/* Ends an inline access, and with it the operation on `done`, if that is not NULL. */
static inline mcax_status_t release_mapping(const mcax_completion_t *done, struct thread *thread)
{
    atomic_store_explicit(&thread->mapping_in_use, NULL, memory_order_release);
    return finish_inline(done);
}

/* The address of a flat remote, whose mapping has been acquired. */
static inline char *flat_mapping(const mcax_remote_t *remote)
{
    return remote->layout.only.base;
}

static inline void copy_span(bool is_put, char *local, char *remote, size_t size)
{
    if (is_put)
        region_store(remote, local, size);
    else
        region_load(local, remote, size);
}

#endif
