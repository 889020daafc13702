/* The benchmark's memory, and the pattern by which a word that is missing or misplaced shows. */
#include "../tool.h"
#include "bench.h"

#include <mcax/accelerator.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Never zero, and different for every offset, since the factor is odd. */
static uint64_t word_at(size_t offset)
{
    return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

/* The CPU cannot touch GPU memory, so all bytes pass through here. Only the main thread uses it. */
static uint64_t window[32 << 10];

static void copy(struct buffer buffer, void *to, const void *from, size_t size)
{
    bench_must(mcax_gpu_copy(buffer.mcax, to, from, &(mcax_span_t){.size = size}, 1));
}

const char *buffer_kind_name(enum memory_kind kind)
{
    return kind == MEMORY_GPU ? "gpu" : kind == MEMORY_MALLOC ? "malloc" : "mcax_alloc";
}

struct buffer buffer_create(const struct bench *bench, enum memory_kind kind, size_t size)
{
    void *memory = NULL;
    if (kind == MEMORY_MALLOC)
        memory = valloc(size);
    else
        bench_must((kind == MEMORY_GPU ? mcax_gpu_alloc : mcax_alloc)(bench->mcax, size, &memory));
    if (!memory)
        bench_abort("no memory for a buffer of %s; --quick needs less", tool_size_text((double)size).text);

    const struct buffer buffer = {kind, memory, bench->mcax};
    for (size_t at = 0, part; at < size; at += part) {
        part = MIN(size - at, sizeof window);
        for (size_t i = 0; i < part / sizeof *window; i++)
            window[i] = word_at(at + i * sizeof *window);
        copy(buffer, buffer.bytes + at, window, part);
    }
    return buffer;
}

void buffer_destroy(struct buffer buffer)
{
    if (buffer.kind == MEMORY_MALLOC)
        free(buffer.bytes);
    else
        bench_must((buffer.kind == MEMORY_GPU ? mcax_gpu_free : mcax_free)(buffer.mcax, buffer.bytes));
}

void buffer_clear(struct buffer buffer, size_t offset, size_t size)
{
    memset(window, 0, MIN(size, sizeof window));
    for (size_t at = 0; at < size; at += sizeof window)
        copy(buffer, buffer.bytes + offset + at, window, MIN(size - at, sizeof window));
}

bool buffer_came_from(struct buffer buffer, size_t offset, size_t size, size_t origin)
{
    for (size_t at = 0, part; at < size; at += part) {
        part = MIN(size - at, sizeof window);
        copy(buffer, window, buffer.bytes + offset + at, part);
        for (size_t i = 0; i < part / sizeof *window; i++)
            if (window[i] != word_at(origin + at + i * sizeof *window))
                return false;
    }
    return true;
}
