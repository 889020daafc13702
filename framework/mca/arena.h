/* Memory that is freed all at once. A zeroed struct is an empty arena. One thread at a time. */
#ifndef MCA_ARENA_H
#define MCA_ARENA_H

#include <mcax/component.h>

struct arena {
    struct arena_block *blocks;
    bool ran_out; /* once set, no string from this arena can be trusted */
};

/* Zeroed, or NULL. */
void *arena_alloc(struct arena *arena, size_t size);
/* These give "" where memory runs out, so one arena_status serves any number of them. */
const char *arena_copy(struct arena *arena, const char *text, size_t length);
const char *arena_printf(struct arena *arena, const char *format, ...) MCAX_PRINTF(2, 3);

/* Fails if any request has. */
mcax_status_t arena_status(const struct arena *arena);
/* The failure to return for a NULL from arena_alloc. */
static inline mcax_status_t arena_failure(void)
{
    mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading parameters and loading components");
    return MCAX_NO_RESOURCE;
}

void arena_free(struct arena *arena);

#endif
