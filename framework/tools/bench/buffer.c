/* The benchmark's buffers, and the pattern with which it detects missing or misplaced words. */
#include "../tool.h"
#include "bench.h"

#include <mcax/accelerator.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Never zero, and different for every offset, since the factor is odd. */
static uint64_t pattern_at(size_t offset)
{
    return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

/*
 * The CPU cannot touch GPU memory, so every kind of buffer is filled and checked through this one. Only the main thread
 * uses it.
 */
static uint64_t bounce_buffer[32 << 10];

static void copy_bytes(struct buffer buffer, void *to, const void *from, size_t size)
{
    bench_check(mcax_gpu_copy(buffer.mcax, to, from, &(mcax_span_t){.size = size}, 1));
}

const char *buffer_kind_name(enum memory_kind kind)
{
    return kind == MEMORY_GPU ? "gpu" : kind == MEMORY_MALLOC ? "malloc" : "mcax_alloc";
}

struct buffer buffer_create(const struct bench *bench, enum memory_kind kind, size_t size)
{
    return buffer_create_part(bench, kind, size, 0);
}

struct buffer buffer_create_part(const struct bench *bench, enum memory_kind kind, size_t size, size_t origin)
{
    void *memory = NULL;
    if (kind == MEMORY_MALLOC)
        memory = valloc(size);
    else
        bench_check((kind == MEMORY_GPU ? mcax_gpu_alloc : mcax_alloc)(bench->mcax, size, &memory));
    if (!memory)
        bench_abort("no memory for a buffer of %s; --quick needs less", tool_size_text((double)size).text);

    const struct buffer buffer = {kind, memory, bench->mcax};
    for (size_t at = 0, part; at < size; at += part) {
        part = MIN(size - at, sizeof bounce_buffer);
        for (size_t i = 0; i < part / sizeof *bounce_buffer; i++)
            bounce_buffer[i] = pattern_at(origin + at + i * sizeof *bounce_buffer);
        copy_bytes(buffer, buffer.bytes + at, bounce_buffer, part);
    }
    return buffer;
}

void buffer_destroy(struct buffer buffer)
{
    if (buffer.kind == MEMORY_MALLOC)
        free(buffer.bytes);
    else
        bench_check((buffer.kind == MEMORY_GPU ? mcax_gpu_free : mcax_free)(buffer.mcax, buffer.bytes));
}

void buffer_clear(struct buffer buffer, size_t offset, size_t size)
{
    memset(bounce_buffer, 0, MIN(size, sizeof bounce_buffer));
    for (size_t at = 0; at < size; at += sizeof bounce_buffer)
        copy_bytes(buffer, buffer.bytes + offset + at, bounce_buffer, MIN(size - at, sizeof bounce_buffer));
}

bool buffer_has_pattern(struct buffer buffer, size_t offset, size_t size, size_t origin)
{
    for (size_t at = 0, part; at < size; at += part) {
        part = MIN(size - at, sizeof bounce_buffer);
        copy_bytes(buffer, bounce_buffer, buffer.bytes + offset + at, part);
        for (size_t i = 0; i < part / sizeof *bounce_buffer; i++)
            if (bounce_buffer[i] != pattern_at(origin + at + i * sizeof *bounce_buffer))
                return false;
    }
    return true;
}

/* These reads race with the transfer on purpose. They only tell the time; the data is checked after completion. */
__attribute__((no_sanitize("thread"))) size_t buffer_peek(struct buffer buffer, size_t offset, size_t end,
                                                          size_t stride)
{
    while (offset < end && *(const volatile uint64_t *)(buffer.bytes + offset + stride - sizeof(uint64_t)) != 0)
        offset += stride;
    return offset;
}
