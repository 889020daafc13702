/* The errors of an access that a remote does not allow. */
#include "core/rma/access.h"

#include <inttypes.h>

mcax_status_t fail_denied(const mcax_remote_t *remote, unsigned access, uint64_t offset, uint64_t size)
{
    const unsigned missing = access & ~remote->shape.access;
    if (remote->shape.access == 0)
        return mcax_fail(MCAX_DENIED, NO_RIGHTS_ERROR);
    if (missing != 0)
        return mcax_fail(MCAX_DENIED, "the region is %s-only; its owner must register it with %s too",
                         missing == MCAX_WRITE ? "read" : "write", missing == MCAX_WRITE ? "MCAX_WRITE" : "MCAX_READ");
    return mcax_fail(MCAX_DENIED,
                     "%" PRIu64 " bytes at offset %" PRIu64 " reach outside the region, which has %" PRIu64 " bytes",
                     size, offset, remote->shape.size);
}

mcax_status_t fail_too_many_spans(size_t count)
{
    return mcax_fail(MCAX_NO_RESOURCE, "%zu spans are more than the %d that one list takes; make several", count,
                     MAX_SPANS);
}

mcax_status_t fail_atomic_op(mcax_atomic_op_t op)
{
    return mcax_fail(MCAX_INVALID, "%d is not a value of mcax_atomic_op_t", (int)op);
}

static __attribute__((cold)) mcax_status_t fail_word(uint64_t offset, size_t width, const char *fault)
{
    return mcax_fail(MCAX_INVALID,
                     "the word at offset %" PRIu64
                     " %s; an atomic needs %zu bytes of host memory, aligned to their size",
                     offset, fault, width);
}

mcax_status_t remote_check_word(const mcax_remote_t *remote, uint64_t offset, size_t width)
{
    uint8_t gpu = remote->shape.gpu, misalignment = remote->shape.misalignment;
    uint64_t start = 0, end = remote->shape.size;
    if (remote->status != MCAX_OK || (!remote_is_flat(remote) && remote->stage != ATTACH_DONE))
        return MCAX_OK;
    if (!remote_is_flat(remote)) {
        const struct extent *extent = layout_find(&remote->layout, offset);
        gpu = remote_range_of(remote, extent)->gpu;
        misalignment = remote_range_of(remote, extent)->misalignment;
        start = extent->start;
        end = extent->end;
    }

    if (!is_word_aligned(misalignment, offset - start, width))
        return fail_word(offset, width, "is not aligned in its owner's memory");
    if (offset + width > end)
        return fail_word(offset, width, "lies in two of the region's ranges");
    if (gpu == REGION_ON_HOST)
        return MCAX_OK;
    return remote->shape.flags & SHAPE_IS_LIST
               ? fail_word(offset, width, "lies in a range of GPU memory")
               : mcax_fail(MCAX_UNSUPPORTED, "the region is GPU memory; atomics need a region of host memory");
}
