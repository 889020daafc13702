/*
 * Memory for the path ucx:rma. The target registers a range with UCX and packs its rkey. The initiator keeps that
 * packed rkey in a `struct remote`, and each lane unpacks it on first use.
 */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* A smaller rendezvous message in host memory goes in packets, which costs less than registering its buffer. */
enum { MIN_RMA_MESSAGE_SIZE = 1 << 20 };

/*
 * A range that is registered with UCX for one peer. Regions with the same range share the registration. Different peers
 * never do, so that destroying it cuts off one unresponsive peer and no other.
 */
struct registration {
    struct range {
        void *base;
        size_t size;
    } range;
    ucp_mem_h handle;
    void *packed_rkey;
    size_t packed_size, references;
    UT_hash_handle hh;
};

/* ---- The target ---- */

static void destroy_registration(const struct pool *pool, struct registration *registration)
{
    if (registration->packed_rkey)
        ucp.rkey_buffer_release(registration->packed_rkey);
    if (registration->handle)
        ucp.mem_unmap(pool->context, registration->handle);
    free(registration);
}

static struct registration *add_registration(struct endpoint *endpoint, struct range range, bool is_gpu)
{
    const struct pool *pool = endpoint->pool;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      (is_gpu ? 0 : UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE),
        .address = range.base,
        .length = range.size,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    struct registration *registration = calloc(1, sizeof *registration);
    ucs_status_t result = registration ? ucp.mem_map(pool->context, &params, &registration->handle) : UCS_ERR_NO_MEMORY;
    if (result == UCS_OK)
        result =
            ucp.rkey_pack(pool->context, registration->handle, &registration->packed_rkey, &registration->packed_size);
    if (result == UCS_OK && registration->packed_size > MCAX_BTL_MAX_TICKET - sizeof(uint64_t))
        result = UCS_ERR_EXCEEDS_LIMIT;
    if (result == UCS_OK) {
        registration->range = range;
        HASH_ADD(hh, endpoint->registrations, range, sizeof range, registration);
        if (registration->hh.tbl)
            return registration;
    }
    ucx_check(result == UCS_OK ? UCS_ERR_NO_MEMORY : result, "cannot register the memory with UCX; see `ulimit -l`");
    mcax_log(pool->module->instance, MCAX_LOG_INFO, "not using the path ucx:rma for this memory: %s",
             mcax_last_error());
    if (registration)
        destroy_registration(pool, registration);
    return NULL;
}

/* Writes the packed rkey that the peer's ucx_unpack receives: the range's 64-bit address, then UCX's own rkey. */
mcax_status_t ucx_register_and_pack(void *opaque, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                                    void **memory_handle)
{
    struct endpoint *endpoint = opaque;
    if (!endpoint->uses_native_rma || (memory->is_message && !memory->gpu && memory->size < MIN_RMA_MESSAGE_SIZE))
        return MCAX_UNSUPPORTED;
    const struct range range = {memory->base, memory->size};
    struct registration *registration;
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it cannot read a pointer as bytes */
    HASH_FIND(hh, endpoint->registrations, &range, sizeof range, registration);
    if (!registration && !(registration = add_registration(endpoint, range, memory->gpu != NULL)))
        return MCAX_UNSUPPORTED;

    const uint64_t address = (uintptr_t)memory->base;
    memcpy(mempcpy(rkey, &address, sizeof address), registration->packed_rkey, registration->packed_size);
    *rkey_size = sizeof address + registration->packed_size;
    registration->references++;
    *memory_handle = registration;
    return MCAX_OK;
}

void ucx_deregister(void *opaque, void *memory_handle)
{
    struct endpoint *endpoint = opaque;
    struct registration *registration = memory_handle;
    if (--registration->references > 0)
        return;
    HASH_DEL(endpoint->registrations,
             registration); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    destroy_registration(endpoint->pool, registration);
}

/* ---- The initiator ---- */

/* Only stores the packed rkey. UCX unpacks it later, once for each lane, in rkey_entry_get_or_create. */
mcax_status_t ucx_unpack(void *opaque, const void *rkey, size_t rkey_size, size_t size,
                         mcax_btl_attachment_t *attachment)
{
    (void)size;
    const struct endpoint *endpoint = opaque;
    struct pool *pool = endpoint->pool;
    if (!endpoint->uses_native_rma || rkey_size <= sizeof(uint64_t))
        return mcax_fail(MCAX_UNSUPPORTED,
                         "this process does not use the path ucx:rma with that peer; see btl_ucx_rma");
    struct remote *remote = calloc(1, sizeof *remote + rkey_size);
    if (!remote || !id_table_add(&pool->remotes, remote, &remote->index)) {
        free(remote);
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory for the peer's packed rkey");
    }
    remote->pool = pool;
    remote->references = 1;
    memcpy(&remote->address, rkey, sizeof remote->address);
    memcpy(remote->packed_rkey, (const char *)rkey + sizeof remote->address, rkey_size - sizeof remote->address);
    *attachment = (mcax_btl_attachment_t){.handle = remote, .method = "rma"};
    return MCAX_OK;
}

static void remote_release(struct remote *remote)
{
    if (--remote->references > 0)
        return;
    id_table_remove(&remote->pool->remotes, remote->index);
    free(remote);
}

static void destroy_rkey(const struct pool *pool, struct rkey_entry *entry)
{
    if (!entry->rkey)
        return;
    ucp.rkey_destroy(entry->rkey);
    entry->rkey = NULL;
    update_counter(pool, COUNT_RKEYS, -1);
}

void rkey_entry_release(struct rkey_entry *entry)
{
    if (--entry->references > 0)
        return;
    const struct pool *pool = entry->remote->pool;
    destroy_rkey(pool, entry);
    ep_release(entry->ep);
    remote_release(entry->remote);
    update_counter(pool, COUNT_RKEY_ENTRIES, -1);
    free(entry);
}

/* Takes the entry out of its lane's table. It is freed when the last RMA request that uses it has finished. */
static void rkey_entry_unlink(struct rkey_entry *entry)
{
    entry->lane->rkey_entries.items[entry->remote->index] = NULL;
    DL_DELETE(entry->remote->rkey_entries, entry); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    rkey_entry_release(entry);
}

void lane_drop_rkey_entries(struct lane *lane)
{
    for (size_t i = 0; i < lane->rkey_entries.capacity; i++)
        if (lane->rkey_entries.items[i])
            rkey_entry_unlink(lane->rkey_entries.items[i]);
}

/* Removes the rkey entries of all lanes, so that a thread which makes no further call cannot delay a revocation. */
void ucx_detach(void *endpoint, void *handle)
{
    (void)endpoint;
    struct remote *remote = handle;
    struct rkey_entry *entry, *next;
    DL_FOREACH_SAFE(remote->rkey_entries, entry, next)
        rkey_entry_unlink(entry); /* NOLINT(clang-analyzer-unix.Malloc): the core's reference keeps the remote */
    remote_release(remote);       /* NOLINT(clang-analyzer-unix.Malloc) */
}

static struct rkey_entry *rkey_entry_create(struct endpoint *endpoint, struct lane *lane, struct remote *remote)
{
    struct worker_ep *ep = ep_get_or_create(endpoint, lane->worker);
    if (!ep)
        return NULL;
    struct rkey_entry *entry = malloc(sizeof *entry);
    if (!entry || !ptr_array_set(&lane->rkey_entries, remote->index, entry)) {
        free(entry);
        mcax_fail(MCAX_NO_RESOURCE, "out of memory for an rkey entry");
        return NULL;
    }
    *entry = (struct rkey_entry){.ep = ep, .remote = remote, .lane = lane, .references = 1};
    ep->references++;
    remote->references++;
    DL_APPEND(remote->rkey_entries, entry);
    count_created(endpoint->pool, COUNT_RKEY_ENTRIES);
    return entry;
}

struct rkey_entry *rkey_entry_get_or_create(struct endpoint *endpoint, unsigned lane_number, struct remote *remote)
{
    endpoint_watch_lanes(endpoint);
    struct lane *lane = lane_get_or_create(endpoint->pool, lane_number);
    struct rkey_entry *entry = lane ? ptr_array_get(&lane->rkey_entries, remote->index) : NULL;
    if (!entry && (!lane || !(entry = rkey_entry_create(endpoint, lane, remote))))
        return NULL;
    if (entry->rkey)
        return entry;
    ucp_rkey_h rkey;
    if (ucx_check(ucp.ep_rkey_unpack(entry->ep->handle, remote->packed_rkey, &rkey),
                  "cannot unpack the region's rkey") != MCAX_OK)
        return NULL;
    entry->rkey = rkey;
    count_created(endpoint->pool, COUNT_RKEYS);
    return entry;
}
