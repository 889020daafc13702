/* Implements send_desc.h. */
#include "send_desc.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum {
    MAX_SPARE_DESCS = 16,    /* on each free list */
    DESC_OVERHEAD = 1 << 10, /* added to the cost of each send, so that empty packets count too */
};

static size_t capacity_of(unsigned size_class)
{
    return (size_t)MIN_DESC_SIZE << size_class;
}

static struct send_desc *allocate_desc(struct desc_cache *cache, size_t size)
{
    unsigned size_class = 0;
    while (capacity_of(size_class) < size)
        size_class++;
    struct send_desc *desc = cache->spare[size_class];
    if (desc) {
        cache->spare[size_class] = desc->next;
        cache->counts[size_class]--;
    } else if ((desc = malloc(sizeof *desc + capacity_of(size_class))) != NULL) {
        desc->cache = cache;
        desc->size_class = size_class;
    }
    return desc;
}

void send_desc_release(struct send_desc *desc)
{
    struct desc_cache *cache = desc->cache;
    if (cache->counts[desc->size_class] == MAX_SPARE_DESCS) {
        free(desc);
        return;
    }
    LL_PREPEND(cache->spare[desc->size_class], desc);
    cache->counts[desc->size_class]++;
}

void *desc_cache_reserve(struct desc_cache *cache, size_t size)
{
    if (cache->reserved)
        send_desc_release(cache->reserved);
    cache->reserved = allocate_desc(cache, size);
    return cache->reserved ? cache->reserved->bytes : NULL;
}

void desc_cache_empty(struct desc_cache *cache)
{
    struct send_desc *desc, *next;
    for (size_t i = 0; i < DESC_CLASSES; i++)
        LL_FOREACH_SAFE(cache->spare[i], desc, next)
            free(desc);
    free(cache->reserved);
    *cache = (struct desc_cache){0};
}

struct send_desc *send_desc_create(struct desc_cache *cache, const void *data, size_t size, void *zcopy_token)
{
    struct send_desc *desc = cache->reserved;
    if (desc && data == desc->bytes)
        cache->reserved = NULL;
    else if (!(desc = allocate_desc(cache, zcopy_token ? 0 : size)))
        return NULL;
    else if (!zcopy_token && size > 0)
        memcpy(desc->bytes, data, size);
    desc->zcopy_token = zcopy_token;
    desc->data = zcopy_token ? data : desc->bytes;
    desc->size = size;
    return desc;
}

size_t send_desc_cost(const struct send_desc *desc)
{
    return DESC_OVERHEAD + (desc->data == desc->bytes ? capacity_of(desc->size_class) : desc->size);
}

/* ---- The datatype. Nothing is ever received into it ---- */

static void *start_pack(void *context, const void *desc, size_t count)
{
    (void)context;
    (void)count;
    return (void *)desc;
}

static size_t packed_size(void *desc)
{
    return ((const struct send_desc *)desc)->size;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    const struct send_desc *desc = state;
    size_t size = desc->size - offset < room ? desc->size - offset : room;
    memcpy(to, (const char *)desc->data + offset, size);
    return size;
}

static void finish_pack(void *desc)
{
    (void)desc;
}

mcax_status_t send_desc_create_datatype(ucp_datatype_t *datatype)
{
    static const ucp_generic_dt_ops_t ops = {
        .start_pack = start_pack, .packed_size = packed_size, .pack = pack, .finish = finish_pack};
    return ucx_check(ucp.dt_create_generic(&ops, NULL, datatype), "cannot create a UCX datatype");
}
