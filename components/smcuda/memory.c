/* Tickets, and the mappings behind them. A peer maps an mcax_alloc block once, and keeps it until it is freed. */
#include "smcuda.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* Up to here, a polling owner answers a packet sooner than the kernel copies. */
enum { ROUND_TRIP_BYTES = 64 << 10 };
enum { GRANULE = 64 << 10 };

/* Among the lent, only the id matters. */
struct segment {
    uint64_t id, size;
    char *base;
    size_t references;       /* its attachments, and the table */
    atomic_bool *is_faulted; /* for each granule; tasks use it */
    UT_hash_handle hh;
};

static struct segment *find(struct segment *table, uint64_t id)
{
    struct segment *segment;
    HASH_FIND(hh, table, &id, sizeof id, segment);
    return segment;
}

static struct segment *add(struct segment **table, uint64_t id)
{
    struct segment *segment = malloc(sizeof *segment);
    if (!segment)
        return NULL;
    *segment = (struct segment){.id = id, .references = 1};
    HASH_ADD(hh, *table, id, sizeof id, segment);
    if (segment->hh.tbl)
        return segment;
    free(segment);
    return NULL;
}

static void release(struct endpoint *endpoint, struct segment *segment)
{
    if (--segment->references > 0)
        return;
    if (segment->base) {
        munmap(segment->base, segment->size);
        mcax_count(&endpoint->module->counters[COUNT_MAPPINGS], -1);
    }
    free((void *)segment->is_faulted);
    free(segment);
}

/* Returns whether it was there. */
static bool drop(struct endpoint *endpoint, struct segment **table, uint64_t id)
{
    struct segment *segment;
    HASH_FIND(hh, *table, &id, sizeof id, segment);
    if (!segment)
        return false;
    HASH_DEL(*table, segment);
    release(endpoint, segment);
    return true;
}

void segments_destroy(struct endpoint *endpoint)
{
    while (endpoint->lent)
        drop(endpoint, &endpoint->lent, endpoint->lent->id);
    while (endpoint->borrowed)
        drop(endpoint, &endpoint->borrowed, endpoint->borrowed->id);
}

/* ---- The owner ---- */

static bool lend(struct endpoint *endpoint, const mcax_segment_t *segment)
{
    if (find(endpoint->lent, segment->id))
        return true;
    if (!add(&endpoint->lent, segment->id))
        return false;
    const struct blob blob = {.type = BLOB_SEGMENT, .segment = {segment->id, segment->offset, segment->size}};
    if (send_blob(endpoint, blob, segment->fd) == MCAX_OK)
        return true;
    drop(endpoint, &endpoint->lent, segment->id);
    return false;
}

mcax_status_t smcuda_expose(void *opaque, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                            void **exposure)
{
    (void)exposure;
    struct endpoint *endpoint = opaque;
    if (memory->gpu)
        return gpu_expose(endpoint, memory, ticket, ticket_size);
    struct ticket made = {.address = (uintptr_t)memory->base};
    if (memory->segment && lend(endpoint, memory->segment)) {
        made.segment = memory->segment->id;
        made.offset = made.address - (uintptr_t)memory->segment->base;
    } else if (!atomic_load(&endpoint->out->can_cma) || memory->is_attended ||
               (memory->is_message && memory->size < endpoint->module->config->direct_threshold)) {
        return MCAX_UNSUPPORTED;
    }
    *ticket_size = sizeof made;
    memcpy(ticket, &made, sizeof made);
    return MCAX_OK;
}

void smcuda_forget(void *opaque, const mcax_segment_t *segment)
{
    const struct module *module = opaque;
    for (size_t i = 0; i < module->capacity; i++) {
        struct endpoint *endpoint = module->endpoints[i];
        if (endpoint && drop(endpoint, &endpoint->lent, segment->id))
            send_blob(endpoint, (struct blob){.type = BLOB_FORGET, .segment.id = segment->id}, -1);
    }
}

/* ---- The holder ---- */

void segment_arrived(struct endpoint *endpoint, const struct blob *blob, int fd)
{
    struct segment *segment =
        find(endpoint->borrowed, blob->segment.id) ? NULL : add(&endpoint->borrowed, blob->segment.id);
    if (!segment)
        return;
    segment->size = blob->segment.size;
    segment->is_faulted = calloc(segment->size / GRANULE + 1, sizeof *segment->is_faulted);
    segment->base = shared_map(fd, blob->segment.offset, segment->size);
    if (segment->base)
        mcax_count(&endpoint->module->counters[COUNT_MAPPINGS], 1);
    else
        mcax_log(endpoint->module->instance, MCAX_LOG_WARNING, "pid %d: the path is not mapped: %s", endpoint->pid,
                 mcax_last_error());
}

void segment_fault_in(struct segment *segment, const char *start, size_t size)
{
    if (size < GRANULE || !segment->is_faulted)
        return;
    size_t offset = start - segment->base;
    for (size_t i = (offset + GRANULE - 1) / GRANULE; i * GRANULE < offset + size; i++) {
        if (atomic_load_explicit(&segment->is_faulted[i], memory_order_relaxed))
            continue;
        atomic_store_explicit(&segment->is_faulted[i], true, memory_order_relaxed);
        size_t left = segment->size - i * GRANULE;
        madvise(segment->base + i * GRANULE, left < GRANULE ? left : GRANULE, MADV_POPULATE_READ);
    }
}

void segment_withdrawn(struct endpoint *endpoint, uint64_t id)
{
    drop(endpoint, &endpoint->borrowed, id);
}

static mcax_status_t attach_gpu_memory(struct endpoint *endpoint, const void *ticket, size_t size,
                                       mcax_btl_attachment_t *attachment)
{
    struct gpu_ticket given;
    memcpy(&given, ticket, sizeof given);
    attachment->handle = calloc(1, sizeof(struct attachment));
    mcax_status_t status =
        attachment->handle ? gpu_attach(endpoint, &given, size, attachment) : mcax_fail_errno("cannot attach");
    if (status != MCAX_OK)
        free(attachment->handle);
    return status;
}

/* A message's ticket can overtake its segment, and is then served as any other memory's. */
mcax_status_t smcuda_attach(void *opaque, const void *ticket, size_t ticket_size, size_t size,
                            mcax_btl_attachment_t *attachment)
{
    struct endpoint *endpoint = opaque;
    struct ticket given;
    if (ticket_size == sizeof(struct gpu_ticket))
        return attach_gpu_memory(endpoint, ticket, size, attachment);
    if (ticket_size != sizeof given)
        return MCAX_UNSUPPORTED;
    memcpy(&given, ticket, sizeof given);
    struct segment *segment = find(endpoint->borrowed, given.segment);
    bool is_mapped = segment && segment->base && size <= segment->size && given.offset <= segment->size - size;
    struct attachment *made = is_mapped || cma_works(endpoint) ? malloc(sizeof *made) : NULL;
    if (!made)
        return MCAX_UNSUPPORTED;

    *made = (struct attachment){.address = given.address};
    if (is_mapped) {
        made->mapped = segment->base + given.offset;
        made->segment = segment;
        segment->references++;
    }
    *attachment =
        (mcax_btl_attachment_t){made, made->mapped, is_mapped ? "mapped" : "cma", .packet_limit = ROUND_TRIP_BYTES};
    if (!is_mapped)
        attachment->prefers_packets = (const bool *)&endpoint->their_doorbell->is_polling;
    return MCAX_OK;
}

void smcuda_detach(void *endpoint, void *handle)
{
    struct attachment *attachment = handle;
    if (attachment->segment)
        release(endpoint, attachment->segment);
    if (attachment->import)
        gpu_detach(endpoint, attachment->import);
    free(attachment);
}
