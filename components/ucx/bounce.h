/*
 * A worker's bounce buffers: host memory that is registered once, when the worker is created. Puts and gets copy
 * through them where the local buffer is not registered, or to make one operation of many small pages. The worker's
 * mutex guards them.
 */
#ifndef UCX_BOUNCE_H
#define UCX_BOUNCE_H

#include "library.h"

enum { BOUNCE_BUFFERS = 64, BOUNCE_BUFFER_SIZE = 32 << 10, BOUNCE_POOL_SIZE = BOUNCE_BUFFERS * BOUNCE_BUFFER_SIZE };

struct bounce_pool {
    char *memory;
    ucp_mem_h memh;
    size_t free_count;
    char *free[BOUNCE_BUFFERS]; /* a stack, so that light traffic stays in the cache */
};

/* These two pin and unpin the memory. */
mcax_status_t bounce_pool_create(struct bounce_pool *bounce, ucp_context_h context);
void bounce_pool_destroy(struct bounce_pool *bounce, ucp_context_h context);

/*
 * Whether an ep that holds this many may take another. It may until it holds as many as are left, so that a peer which
 * has stopped answering leaves half of them to the others.
 */
static inline bool bounce_has_room(const struct bounce_pool *bounce, size_t held)
{
    return held < bounce->free_count;
}

static inline char *bounce_take(struct bounce_pool *bounce)
{
    return bounce->free[--bounce->free_count];
}

static inline void bounce_give_back(struct bounce_pool *bounce, char *buffer)
{
    bounce->free[bounce->free_count++] = buffer;
}

/* A registered byte behind the buffers, for reads whose result nobody wants. */
static inline char *bounce_sink(const struct bounce_pool *bounce)
{
    return bounce->memory + BOUNCE_POOL_SIZE;
}

#endif
