/* Regions of many ranges, each of which is a test buffer with guard bytes of its own. */
#include "harness.h"

struct range_set range_set_new(const struct side *side, const size_t *sizes, size_t count, enum range_kinds kinds,
                               uint64_t seed, unsigned access)
{
    const struct memory_kind *mixed[] = {side->memory, &malloc_memory, &library_memory};
    struct range_set set = {.count = count, .buffers = calloc(count, sizeof *set.buffers)};
    EXPECT(set.buffers);
    for (size_t i = 0; i < count; i++) {
        set.buffers[i] = buffer_of(side, mixed[kinds == MIXED_KINDS ? i % COUNT_OF(mixed) : 0], sizes[i], BLANK);
        set.size += sizes[i];
    }
    range_set_fill(&set, seed);
    range_set_register(side, &set, access);
    return set;
}

void range_set_register(const struct side *side, struct range_set *set, unsigned access)
{
    mcax_range_t *ranges = calloc(set->count, sizeof *ranges);
    EXPECT(ranges);
    for (size_t i = 0; i < set->count; i++)
        ranges[i] = (mcax_range_t){set->buffers[i]->data, set->buffers[i]->size};
    OK(mcax_register_ranges(side->mcax, ranges, set->count, access, &set->region));
    free(ranges);
}

void range_set_free(struct range_set *set)
{
    if (set->region)
        OK(mcax_deregister(set->region, patience_ms()));
    for (size_t i = 0; i < set->count; i++)
        buffer_free(set->buffers[i]);
    free(set->buffers);
}

void range_set_fill(struct range_set *set, uint64_t seed)
{
    for (size_t i = 0, offset = 0; i < set->count; offset += set->buffers[i++]->size)
        fill_from(set->buffers[i], seed, offset);
}

bool range_set_has_pattern(const struct range_set *set, uint64_t seed)
{
    for (size_t i = 0, offset = 0; i < set->count; offset += set->buffers[i++]->size)
        if (!part_has_pattern(set->buffers[i], 0, set->buffers[i]->size, seed, offset))
            return false;
    return true;
}

char *range_set_contents(const struct range_set *set)
{
    char *contents = malloc(set->size + 1), *next = contents;
    EXPECT(contents);
    for (size_t i = 0; i < set->count; i++) {
        const struct buffer *buffer = set->buffers[i];
        EXPECT(part_has_pattern(buffer, 0, 0, BLANK, 0)); /* which checks only the guards */
        if (buffer->size > 0)
            buffer->kind->copy(next, buffer->data, buffer->size);
        next += buffer->size;
    }
    return contents;
}
