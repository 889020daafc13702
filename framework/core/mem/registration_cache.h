/*
 * Which memory is registered, and for how long.
 *
 * The core watches neither munmap nor free. So it keeps a registration only for memory whose end it can see: a range of
 * a region, a block of mcax_alloc, and a GPU allocation, whose id is never reused. Each is registered when it is first
 * needed. Any other buffer is registered for one transfer, or is not registered at all and gets copied.
 */
#ifndef CORE_MEM_REGISTRATION_CACHE_H
#define CORE_MEM_REGISTRATION_CACHE_H

#include "core/mem/registration.h"

/* Memory of one of those three kinds. */
struct registrable {
    struct range_node node;           /* `end` is 0 unless it is open */
    const mcax_gpu_memory_t *gpu;     /* NULL for host memory */
    struct registration_owner *owner; /* NULL for a GPU allocation */
    struct registration *cached;      /* at most one for each domain and audience */
    struct registrable *prev, *next;  /* for a region's range that is not in the tree yet; otherwise `prev` is NULL */
};

static inline void registrable_init(struct registrable *registrable, const void *base, size_t size,
                                    const mcax_gpu_memory_t *gpu, struct registration_owner *owner)
{
    *registrable =
        (struct registrable){{.start = (uintptr_t)base, .end = (uintptr_t)base + size}, .gpu = gpu, .owner = owner};
}

/*
 * Lets searches by address find a region's range. It enters their tree only at the next search, so a context that never
 * needs a registration pays for none of this.
 */
static inline void registrable_list(mcax_t *mcax, struct registrable *registrable)
{
    DL_APPEND(mem_of(mcax)->registrations.unindexed, registrable);
}

/* Undoes registrable_list, and then does registrable_evict. Does nothing for a range that is not open. */
void registrable_close(mcax_t *mcax, struct registrable *registrable);
/*
 * Drops its cached registrations. Each is destroyed when its last user has finished. The owner waits for that, except
 * where one FOR_RECEIVERS is still in use.
 */
void registrable_evict(struct registrable *registrable);
/* Evicts everything, for mcax_shutdown. Returns whether there was any registration. */
bool registrations_evict_all(mcax_t *mcax);

/*
 * The functions below are for a peer that needs registrations. Each returns a reference to a registration in any state,
 * or NULL. Follow them with registrations_start.
 */

struct registration *registration_for_holder(struct peer *peer, struct registrable *range);

/* What a transfer or a message wants registered. */
struct need {
    char *base;
    size_t size;
    uint64_t bytes; /* that the whole transfer moves */
    bool is_gpu, is_only_read, is_message;
};

/* A cached registration that is ready, and contains the memory. This never makes one. */
struct registration *registration_find_ready(struct peer *peer, const struct need *need);
/* The same, or else that of the block, region or GPU allocation around it, unless the transfer is too small. */
struct registration *registration_find_or_cache(struct peer *peer, const struct need *need);
/* A registration of just this memory, for one transfer, if it is on a GPU or that is cheaper than copying. */
struct registration *registration_for_once(struct peer *peer, const struct need *need);
/* Whether either of the last two might give one. */
bool registration_is_possible(struct peer *peer, const struct need *need);

/* Host memory is copied while much more than the transfer moves is still being registered. GPU memory cannot be. */
static inline bool registration_is_worth_awaiting(const struct need *need, uint64_t pending_bytes)
{
    enum { MAX_AWAITED_PER_BYTE = 16 };
    return need->is_gpu || pending_bytes / MAX_AWAITED_PER_BYTE <= need->bytes;
}

#endif
