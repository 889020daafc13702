/* The benchmark's memory, and the pattern by which a word that is missing or misplaced shows. */
#include "bench.h"
#include "tool.h"

#include <stdlib.h>
#include <string.h>

/* Never zero, and different for every offset, since the factor is odd. */
static uint64_t word_at(size_t offset)
{
    return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

const char *buffer_kind_name(enum memory_kind kind)
{
    return kind == MEMORY_MALLOC ? "malloc" : "mcax_alloc";
}

struct buffer buffer_create(const struct bench *bench, enum memory_kind kind, size_t size)
{
    void *memory = NULL;
    if (kind == MEMORY_MALLOC)
        memory = valloc(size);
    else
        bench_must(mcax_alloc(bench->mcax, size, &memory));
    if (!memory)
        bench_abort("no memory for a buffer of %s; --quick needs less", tool_size_text((double)size).text);

    uint64_t *words = memory;
    for (size_t i = 0; i < size / sizeof *words; i++)
        words[i] = word_at(i * sizeof *words);
    return (struct buffer){.kind = kind, .bytes = memory};
}

void buffer_destroy(const struct bench *bench, struct buffer buffer)
{
    if (buffer.kind == MEMORY_MALLOC)
        free(buffer.bytes);
    else
        bench_must(mcax_free(bench->mcax, buffer.bytes));
}

void buffer_clear(struct buffer buffer, size_t offset, size_t size)
{
    memset(buffer.bytes + offset, 0, size);
}

bool buffer_came_from(struct buffer buffer, size_t offset, size_t size, size_t origin)
{
    const uint64_t *words = (const void *)(buffer.bytes + offset);
    for (size_t i = 0; i < size / sizeof *words; i++)
        if (words[i] != word_at(origin + i * sizeof *words))
            return false;
    return true;
}
