/* The mock driver's copies and fills. */
#include "mock.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum memory { UNKNOWN, PAGEABLE, HOST, GPU };

enum { LEAST_SPARSE_SPAN = 64 << 10 }; /* a shorter one is quicker to copy than to examine */

static enum memory memory_at(CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    if (!memory)
        return is_device_address(address) ? UNKNOWN : PAGEABLE;
    return memory->kind == PINNED || memory->kind == REGISTERED ? HOST : GPU;
}

/* Returns whether the whole range is mapped, and does not cross from one allocation into another. */
static bool is_backed(CUdeviceptr address, size_t size)
{
    for (size_t at = 0, part; at < size; at += part) {
        part = size - at;
        if (!resolve_address(address + at, &part) || (at > 0 && allocation_at(address + at) != allocation_at(address)))
            return false;
    }
    return true;
}

static bool is_in_huge_allocation(CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    return memory && is_device_address(address) && memory->size >= (size_t)1 << 30;
}

/* Returns whether no page of the range is in RAM, and so it holds only zeros. `size` is at most BLOCK. */
static bool is_untouched(const char *bytes, size_t size)
{
    unsigned char is_resident[BLOCK / 4096 + 1] = {0};
    size_t skew = (uintptr_t)bytes % (size_t)getpagesize();
    return mincore((void *)(bytes - skew), skew + size, is_resident) == 0 &&
           !memchr(is_resident, 1, sizeof is_resident);
}

static bool copy_span(CUcontext context, struct span span)
{
    bool is_sparse =
        span.size >= LEAST_SPARSE_SPAN && is_in_huge_allocation(span.from) && is_in_huge_allocation(span.to);
    for (size_t at = 0, part; at < span.size; at += part) {
        part = is_sparse ? MIN(BLOCK, span.size - at) : span.size - at;
        char *to = resolve_address(span.to + at, &part);
        const char *from = resolve_address(span.from + at, &part);
        if (!to || !from)
            return false;
        if (!is_sparse || !is_untouched(from, part) || !is_untouched(to, part))
            memmove(to, from, part);
    }
    count_copy(context, span.from, span.to, span.size);
    return true;
}

static bool fill_span(struct span span, size_t width)
{
    for (size_t at = 0, part; at < span.size; at += part) {
        part = span.size - at;
        char *to = resolve_address(span.to + at, &part);
        if (!to)
            return false;
        memset(to, (int)span.from, part);
        for (size_t i = 0; width > 1 && i < part; i += width)
            memcpy(to + i, &span.from, width);
    }
    return true;
}

/*
 * CUDA promises no order within a batch. To expose callers that rely on one, this copies the odd spans in reverse, and
 * then the even ones.
 */
bool copy_run(CUcontext context, const struct command *command)
{
    if (command->type == FILL)
        return fill_span(*command->spans, command->count);
    for (size_t i = 0, odd = command->count / 2; i < command->count; i++)
        if (!copy_span(context, command->spans[i < odd ? 2 * (odd - i) - 1 : 2 * (i - odd)]))
            return false;
    return true;
}

/* ---- Single copies ---- */

enum { EITHER = UNKNOWN };

/* `side` is the kind of memory that the call expects: GPU, HOST or EITHER. Pinned memory is valid for all three. */
static bool is_valid_operand(CUdeviceptr address, size_t size, int side)
{
    return is_backed(address, size) &&
           (side == EITHER || (side == GPU ? memory_at(address) != PAGEABLE : !is_device_address(address)));
}

/*
 * Follows the weakest ordering that CUDA documents. A pageable source is read before the call returns, but its bytes
 * reach the device only when the stream runs. The call waits if the destination is pageable, or if it is a synchronous
 * call with pinned memory at either end. An asynchronous call with pageable memory also waits for all held work.
 */
static CUresult queue_copy(CUstream stream, CUdeviceptr to, int to_side, CUdeviceptr from, int from_side, size_t size,
                           bool is_async)
{
    if (is_async && (memory_at(from) == PAGEABLE || memory_at(to) == PAGEABLE))
        holds_await();
    CUresult result = stream_resolve(&stream);
    if (result != CUDA_SUCCESS || size == 0)
        return result;
    REQUIRE(is_valid_operand(to, size, to_side) && is_valid_operand(from, size, from_side), INVALID_VALUE);
    enum memory source = memory_at(from), target = memory_at(to);
    struct command command = {COPY, .single_span = {from, to, size}, .count = 1};
    if (source == PAGEABLE) {
        command.owned = memcpy(new_object(size), (void *)(uintptr_t)from, size);
        command.single_span.from = (uintptr_t)command.owned;
    }
    if (is_async)
        hold_before_copy(stream, size);
    stream_add(stream, command);
    bool waits = target == PAGEABLE || (!is_async && (target == HOST || source == HOST));
    return waits ? stream_await(stream, stream->queued) : CUDA_SUCCESS;
}

#define COPY_CALLS(name, async_name, to_type, to_side, from_type, from_side)                           \
    CUresult name(to_type to, from_type from, size_t size)                                             \
    {                                                                                                  \
        CALL(NEEDS_CONTEXT);                                                                           \
        return queue_copy(NULL, (CUdeviceptr)to, to_side, (CUdeviceptr)from, from_side, size, false);  \
    }                                                                                                  \
    CUresult async_name(to_type to, from_type from, size_t size, CUstream stream)                      \
    {                                                                                                  \
        CALL(NEEDS_CONTEXT);                                                                           \
        return queue_copy(stream, (CUdeviceptr)to, to_side, (CUdeviceptr)from, from_side, size, true); \
    }

COPY_CALLS(cuMemcpy, cuMemcpyAsync, CUdeviceptr, EITHER, CUdeviceptr, EITHER)
COPY_CALLS(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, GPU, CUdeviceptr, GPU)
COPY_CALLS(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, GPU, const void *, HOST)
COPY_CALLS(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, HOST, CUdeviceptr, GPU)

static CUresult queue_fill(CUstream stream, CUdeviceptr to, unsigned value, size_t width, size_t count)
{
    CUresult result = stream_resolve(&stream);
    if (result != CUDA_SUCCESS)
        return result;
    REQUIRE(is_valid_operand(to, width * count, GPU), INVALID_VALUE);
    stream_add(stream, (struct command){FILL, .single_span = {value, to, width * count}, .count = width});
    return CUDA_SUCCESS;
}

#define FILL_CALLS(name, async_name, type)                                         \
    CUresult name(CUdeviceptr to, type value, size_t count)                        \
    {                                                                              \
        CALL(NEEDS_CONTEXT);                                                       \
        return queue_fill(NULL, to, value, sizeof value, count);                   \
    }                                                                              \
    CUresult async_name(CUdeviceptr to, type value, size_t count, CUstream stream) \
    {                                                                              \
        CALL(NEEDS_CONTEXT);                                                       \
        return queue_fill(stream, to, value, sizeof value, count);                 \
    }

FILL_CALLS(cuMemsetD8, cuMemsetD8Async, unsigned char)
FILL_CALLS(cuMemsetD32, cuMemsetD32Async, unsigned)

/* ---- Batches ---- */

static CUresult copy_batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count,
                           const CUmemcpyAttributes *attributes, size_t *failed, CUstream stream)
{
    REQUIRE(stream && stream != CU_STREAM_LEGACY && count > 0, INVALID_VALUE);
    REQUIRE(attributes && attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_INVALID, INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        if (memory_at(from[i]) == PAGEABLE || memory_at(to[i]) == PAGEABLE)
            holds_await();
    CUresult result = stream_resolve(&stream);
    if (result != CUDA_SUCCESS)
        return result;
    for (*failed = 0; *failed < count; ++*failed)
        REQUIRE(is_backed(to[*failed], sizes[*failed]) && is_backed(from[*failed], sizes[*failed]), INVALID_VALUE);
    *failed = SIZE_MAX;
    struct span *spans = new_object(count * sizeof *spans);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        spans[i] = (struct span){from[i], to[i], sizes[i]};
        bytes += sizes[i];
    }
    hold_before_copy(stream, bytes);
    stream_add(stream, (struct command){COPY, spans, .count = count, .owned = spans});
    return CUDA_SUCCESS;
}

#undef cuMemcpyBatchAsync
EXPORT CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                                   CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
                                   size_t *failed, CUstream stream)
{
    CALL(NEEDS_CONTEXT);
    if (driver_version() < 12080)
        return report_violation(CUDA_ERROR_NOT_SUPPORTED, "this version has no cuMemcpyBatchAsync");
    REQUIRE(firsts && attribute_count > 0, INVALID_VALUE);
    return copy_batch(to, from, sizes, count, attributes, failed, stream);
}

CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                               CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count, CUstream stream)
{
    CALL(NEEDS_CONTEXT);
    if (driver_version() < 13000)
        return report_violation(CUDA_ERROR_NOT_SUPPORTED, "this version has no cuMemcpyBatchAsync_v2");
    REQUIRE(firsts && attribute_count > 0, INVALID_VALUE);
    return copy_batch(to, from, sizes, count, attributes, &(size_t){0}, stream);
}
