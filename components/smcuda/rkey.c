/*
 * Packing and unpacking rkeys, and the shared segments behind them.
 *
 * The first time that a target packs an rkey within an mcax_alloc block, it exports that segment: it sends the file to
 * the peer in a blob. The peer maps the segment once, and keeps the mapping until the target frees the block. For any
 * other host memory the rkey is only an address, which the initiator reaches with CMA.
 */
#include "smcuda.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* For a put or get of up to this size, a round trip of packets with a polling target is faster than CMA. */
enum { ROUND_TRIP_BYTES = 64 << 10 };
/* The unit in which an imported segment is prefaulted. */
enum { GRANULE = 64 << 10 };

/* An exported or an imported segment. An exported one is only an id, with no mapping. */
struct segment {
    uint64_t id, size;
    char *base;
    mcax_btl_mapping_t *mapping; /* the core's handle on `base`, which it may pin for GPU copies */
    size_t references;           /* one for the hash table, and one for each unpacked rkey */
    atomic_bool *is_faulted;     /* a flag for each granule; tasks use it without the lock */
    UT_hash_handle hh;
};

static struct segment *segment_find(struct segment *table, uint64_t id)
{
    struct segment *segment;
    HASH_FIND(hh, table, &id, sizeof id, segment);
    return segment;
}

static struct segment *segment_add(struct segment **table, uint64_t id)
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

static void segment_release(struct endpoint *endpoint, struct segment *segment)
{
    if (--segment->references > 0)
        return;
    if (segment->base) {
        mcax_btl_unmap(segment->mapping);
        mcax_count(&endpoint->module->counters[COUNT_MAPPINGS], -1);
    }
    free((void *)segment->is_faulted);
    free(segment);
}

/* Removes a segment from the table, and returns whether it was there. */
static bool segment_remove(struct endpoint *endpoint, struct segment **table, uint64_t id)
{
    struct segment *segment;
    HASH_FIND(hh, *table, &id, sizeof id, segment);
    if (!segment)
        return false;
    HASH_DEL(*table, segment);
    segment_release(endpoint, segment);
    return true;
}

void segments_destroy(struct endpoint *endpoint)
{
    while (endpoint->exported)
        segment_remove(endpoint, &endpoint->exported, endpoint->exported->id);
    while (endpoint->imported)
        segment_remove(endpoint, &endpoint->imported, endpoint->imported->id);
}

/* A limit that stops one block stops the following ones too, so only the first failure is a warning. */
static void log_slower_path(const struct endpoint *endpoint, bool *has_warned, const char *failure)
{
    mcax_log(endpoint->module->instance, *has_warned ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s: %s, so transfers on it take a slower path: %s%s", endpoint->name, failure, mcax_last_error(),
             *has_warned ? "" : "; verbose=1 shows any further such blocks");
    *has_warned = true;
}

/* ---- At the target ---- */

/* Sends the segment's file to the peer, unless it has been sent already. Returns false on failure. */
static bool segment_export(struct endpoint *endpoint, const mcax_segment_t *segment)
{
    if (segment_find(endpoint->exported, segment->id))
        return true;
    if (!segment_add(&endpoint->exported, segment->id))
        return false;
    const struct blob blob = {.type = BLOB_SEGMENT, .segment = {segment->id, segment->offset, segment->size}};
    if (send_blob(endpoint, blob, segment->fd) == MCAX_OK)
        return true;
    log_slower_path(endpoint, &endpoint->module->has_warned_of_export,
                    "cannot share an mcax_alloc block with this peer");
    segment_remove(endpoint, &endpoint->exported, segment->id);
    return false;
}

/*
 * Host memory outside a segment needs CMA. That is declined in favour of packets if the peer cannot use CMA, or if a
 * message is smaller than direct_threshold.
 */
mcax_status_t smcuda_pack_rkey(void *opaque, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                               void **exposure)
{
    struct endpoint *endpoint = opaque;
    if (memory->gpu)
        return gpu_pack_rkey(endpoint, memory, rkey, rkey_size, exposure);
    struct host_rkey packed = {.address = (uintptr_t)memory->base, .is_message = memory->is_message};
    if (memory->segment && segment_export(endpoint, memory->segment)) {
        packed.segment = memory->segment->id;
        packed.offset = packed.address - (uintptr_t)memory->segment->base;
    } else if (!atomic_load(&endpoint->out->can_cma) ||
               (memory->is_message && memory->size < endpoint->module->config->direct_threshold)) {
        return MCAX_UNSUPPORTED;
    }
    *rkey_size = sizeof packed;
    memcpy(rkey, &packed, sizeof packed);
    return MCAX_OK;
}

void smcuda_segment_freed(void *opaque, const mcax_segment_t *segment)
{
    const struct module *module = opaque;
    for (size_t i = 0; i < module->capacity; i++) {
        struct endpoint *endpoint = module->endpoints[i];
        if (endpoint && segment_remove(endpoint, &endpoint->exported, segment->id))
            send_blob(endpoint, (struct blob){.type = BLOB_SEGMENT_FREED, .segment.id = segment->id}, -1);
    }
}

/* ---- At the initiator ---- */

static bool segment_map(struct endpoint *endpoint, struct segment *segment, int fd, uint64_t offset)
{
    void *base = shared_map(fd, offset, segment->size);
    if (!base)
        return false;
    segment->mapping = mcax_btl_adopt_mapping(endpoint->peer, base, segment->size);
    if (!segment->mapping) {
        mcax_btl_unmap_file(base, segment->size);
        return false;
    }
    segment->base = base;
    return true;
}

void segment_import(struct endpoint *endpoint, const struct blob *blob, int fd)
{
    struct segment *segment =
        segment_find(endpoint->imported, blob->segment.id) ? NULL : segment_add(&endpoint->imported, blob->segment.id);
    if (!segment)
        return;
    segment->size = blob->segment.size;
    segment->is_faulted = calloc(segment->size / GRANULE + 1, sizeof *segment->is_faulted);
    if (segment_map(endpoint, segment, fd, blob->segment.offset))
        mcax_count(&endpoint->module->counters[COUNT_MAPPINGS], 1);
    else
        log_slower_path(endpoint, &endpoint->module->has_warned_of_import,
                        "cannot map one of this peer's mcax_alloc blocks");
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

void segment_drop_import(struct endpoint *endpoint, uint64_t id)
{
    segment_remove(endpoint, &endpoint->imported, id);
}

/*
 * A message's rkey travels in a packet, and so can arrive before the blob that carries its segment. The memory is then
 * reached with CMA, or in packets, like memory that is in no segment.
 */
mcax_status_t smcuda_unpack_rkey(void *opaque, const void *rkey, size_t rkey_size, size_t size,
                                 mcax_btl_attachment_t *attachment)
{
    struct endpoint *endpoint = opaque;
    struct host_rkey packed;
    if (rkey_size != sizeof packed)
        return MCAX_UNSUPPORTED;
    memcpy(&packed, rkey, sizeof packed);
    struct segment *segment = segment_find(endpoint->imported, packed.segment);
    bool is_mapped = segment && segment->base && size <= segment->size && packed.offset <= segment->size - size;
    struct unpacked_rkey *unpacked = is_mapped || cma_works(endpoint) ? malloc(sizeof *unpacked) : NULL;
    if (!unpacked)
        return MCAX_UNSUPPORTED;

    *unpacked = (struct unpacked_rkey){.address = packed.address, .is_message = packed.is_message};
    if (is_mapped) {
        unpacked->mapped = segment->base + packed.offset;
        unpacked->segment = segment;
        segment->references++;
    }
    *attachment = (mcax_btl_attachment_t){unpacked, unpacked->mapped, is_mapped ? "mapped" : "cma",
                                          .packet_limit = ROUND_TRIP_BYTES};
    if (!is_mapped && endpoint->module->config->prefer_ring)
        attachment->prefers_packets = (const bool *)&endpoint->peer_doorbell->is_polling;
    return MCAX_OK;
}

void smcuda_release_rkey(void *endpoint, void *handle)
{
    struct unpacked_rkey *unpacked = handle;
    if (!unpacked) /* GPU memory of this process's own */
        return;
    if (unpacked->is_gpu) {
        gpu_release_rkey(endpoint, unpacked);
        return;
    }
    if (unpacked->segment)
        segment_release(endpoint, unpacked->segment);
    free(unpacked);
}
