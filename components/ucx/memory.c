/* The path ucx:rma: the owner's registrations, and the holder's remotes and records. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* Below this, registering a message costs more than its packets. */
enum { SMALLEST_READ_MESSAGE = 1 << 20 };

/* Regions on the same memory share one. Peers do not, so that destroying it shuts out exactly one that is silent. */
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

/* ---- The owner ---- */

static void unregister(const struct module *module, struct registration *registration)
{
    if (registration->packed_rkey)
        ucp.rkey_buffer_release(registration->packed_rkey);
    if (registration->handle)
        ucp.mem_unmap(module->context, registration->handle);
    free(registration);
}

static struct registration *add_registration(struct endpoint *endpoint, struct range range, bool is_gpu)
{
    const struct module *module = endpoint->module;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      (is_gpu ? 0 : UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE),
        .address = range.base,
        .length = range.size,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    struct registration *made = calloc(1, sizeof *made);
    ucs_status_t result = made ? ucp.mem_map(module->context, &params, &made->handle) : UCS_ERR_NO_MEMORY;
    if (result == UCS_OK)
        result = ucp.rkey_pack(module->context, made->handle, &made->packed_rkey, &made->packed_size);
    if (result == UCS_OK && made->packed_size > MCAX_BTL_MAX_TICKET - sizeof(uint64_t))
        result = UCS_ERR_EXCEEDS_LIMIT;
    if (result == UCS_OK) {
        made->range = range;
        HASH_ADD(hh, endpoint->registrations, range, sizeof range, made);
        if (made->hh.tbl)
            return made;
    }
    ucx_check(result == UCS_OK ? UCS_ERR_NO_MEMORY : result, "cannot register the memory; see `ulimit -l`");
    mcax_log(module->instance, MCAX_LOG_INFO, "the path is not rma: %s", mcax_last_error());
    if (made)
        unregister(module, made);
    return NULL;
}

mcax_status_t ucx_expose(void *opaque, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                         void **exposure)
{
    struct endpoint *endpoint = opaque;
    if (!endpoint->is_native || (memory->is_message && !memory->gpu && memory->size < SMALLEST_READ_MESSAGE))
        return MCAX_UNSUPPORTED;
    const struct range range = {memory->base, memory->size};
    struct registration *registration;
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it cannot read a pointer as bytes */
    HASH_FIND(hh, endpoint->registrations, &range, sizeof range, registration);
    if (!registration && !(registration = add_registration(endpoint, range, memory->gpu != NULL)))
        return MCAX_UNSUPPORTED;

    const uint64_t address = (uintptr_t)memory->base;
    memcpy(mempcpy(ticket, &address, sizeof address), registration->packed_rkey, registration->packed_size);
    *ticket_size = sizeof address + registration->packed_size;
    registration->references++;
    *exposure = registration;
    return MCAX_OK;
}

void ucx_unexpose(void *opaque, void *exposure)
{
    struct endpoint *endpoint = opaque;
    struct registration *registration = exposure;
    if (--registration->references > 0)
        return;
    HASH_DEL(endpoint->registrations,
             registration); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    unregister(endpoint->module, registration);
}

/* ---- The holder ---- */

mcax_status_t ucx_attach(void *opaque, const void *ticket, size_t ticket_size, size_t size,
                         mcax_btl_attachment_t *attachment)
{
    (void)size;
    const struct endpoint *endpoint = opaque;
    struct module *module = endpoint->module;
    if (!endpoint->is_native || ticket_size <= sizeof(uint64_t))
        return mcax_fail(MCAX_UNSUPPORTED, "the path ucx:rma is not in use on this side; see btl_ucx_rma");
    struct remote *remote = calloc(1, sizeof *remote + ticket_size);
    if (!remote || !registry_add(&module->remotes, remote, &remote->index)) {
        free(remote);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another remote");
    }
    remote->module = module;
    remote->references = 1;
    memcpy(&remote->address, ticket, sizeof remote->address);
    memcpy(remote->packed_rkey, (const char *)ticket + sizeof remote->address, ticket_size - sizeof remote->address);
    *attachment = (mcax_btl_attachment_t){.handle = remote, .method = "rma"};
    return MCAX_OK;
}

static void remote_release(struct remote *remote)
{
    if (--remote->references > 0)
        return;
    registry_remove(&remote->module->remotes, remote->index);
    free(remote);
}

static void drop_rkey(const struct module *module, struct record *record)
{
    if (!record->rkey)
        return;
    ucp.rkey_destroy(record->rkey);
    record->rkey = NULL;
    count(module, COUNT_RKEYS, -1);
}

void record_release(struct record *record)
{
    if (--record->references > 0)
        return;
    const struct module *module = record->remote->module;
    drop_rkey(module, record);
    route_release(record->route);
    remote_release(record->remote);
    count(module, COUNT_RECORDS, -1);
    free(record);
}

/* A transfer that still uses it keeps it a while longer. */
static void leave_table(struct record *record)
{
    record->lane->records.items[record->remote->index] = NULL;
    DL_DELETE(record->remote->records, record); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    record_release(record);
}

void records_clean(struct lane *lane)
{
    for (size_t i = 0; i < lane->records.capacity; i++)
        if (lane->records.items[i])
            leave_table(lane->records.items[i]);
}

/* It cleans every thread's record, so that one which never calls again holds nothing up. */
void ucx_detach(void *endpoint, void *handle)
{
    (void)endpoint;
    struct remote *remote = handle;
    struct record *record, *next;
    DL_FOREACH_SAFE(remote->records, record, next)
        leave_table(record); /* NOLINT(clang-analyzer-unix.Malloc): the core's reference keeps the remote */
    remote_release(remote);  /* NOLINT(clang-analyzer-unix.Malloc) */
}

static struct record *add_record(struct endpoint *endpoint, struct lane *lane, struct remote *remote)
{
    struct route *route = route_of(endpoint, lane->worker);
    if (!route)
        return NULL;
    struct record *record = malloc(sizeof *record);
    if (!record || !slots_set(&lane->records, remote->index, record)) {
        free(record);
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another memory record");
        return NULL;
    }
    *record = (struct record){.route = route, .remote = remote, .lane = lane, .references = 1};
    route->references++;
    remote->references++;
    DL_APPEND(remote->records, record);
    count_new(endpoint->module, COUNT_RECORDS);
    mcax_btl_tidy_later(endpoint->peer);
    return record;
}

struct record *record_of(struct endpoint *endpoint, unsigned number, struct remote *remote)
{
    struct lane *lane = lane_of(endpoint->module, number);
    struct record *record = lane ? slots_get(&lane->records, remote->index) : NULL;
    if (!record && (!lane || !(record = add_record(endpoint, lane, remote))))
        return NULL;
    if (record->rkey)
        return record;
    ucp_rkey_h rkey;
    if (ucx_check(ucp.ep_rkey_unpack(record->route->handle, remote->packed_rkey, &rkey),
                  "cannot unpack the region's rkey") != MCAX_OK)
        return NULL;
    record->rkey = rkey;
    count_new(endpoint->module, COUNT_RKEYS);
    return record;
}
