/* An arena: allocations that are all freed together. A zeroed struct is an empty arena. It is not thread-safe. */
#ifndef MCA_ARENA_H
#define MCA_ARENA_H

#include <mcax/component.h>

struct arena {
    struct arena_block *blocks;
    bool ran_out; /* an allocation has failed, so any string from this arena may be "" in place of its text */
};

/* Returns zeroed memory, or NULL. */
void *arena_alloc(struct arena *arena, size_t size);
/* When out of memory, these return "" and set `ran_out`. So one arena_status can check any number of calls. */
const char *arena_copy(struct arena *arena, const char *text, size_t length);
const char *arena_printf(struct arena *arena, const char *format, ...) MCAX_PRINTF(2, 3);

/* Fails with MCAX_NO_RESOURCE if any allocation from the arena has failed. */
mcax_status_t arena_status(const struct arena *arena);
/* Sets mcax_last_error, and gives the status to return, after arena_alloc has returned NULL. */
static inline mcax_status_t arena_failure(void)
{
    mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading parameters and loading components");
    return MCAX_NO_RESOURCE;
}

void arena_free(struct arena *arena);

#endif
