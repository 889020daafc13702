/*
 * A peer's memory at the initiator. A `struct remote` only stores the packed rkey. UCX unpacks an rkey for one ucp_ep,
 * so each worker unpacks its own on first use, and keeps it in a record.
 */
#include "registration.h"
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/* One worker's unpacked rkey for one remote. The worker's mutex guards it. */
struct record {
    ucp_rkey_h rkey;
    size_t index; /* the remote's */
    struct worker_ep *ep;
    struct record *prev, *next; /* in the ep's list */
};

/* ---- Records ---- */

static ucp_rkey_h add_record(struct worker_ep *ep, struct remote *remote)
{
    struct worker *worker = ep->worker;
    struct record *record = ptr_array_set(&worker->records, remote->index, NULL) ? malloc(sizeof *record) : NULL;
    if (!record) {
        mcax_fail(MCAX_NO_RESOURCE, "out of memory for an rkey");
        return NULL;
    }
    *record = (struct record){.index = remote->index, .ep = ep};
    if (ucx_check(ucp.ep_rkey_unpack(ep->handle, remote->packed_rkey, &record->rkey),
                  "cannot unpack the region's rkey") != MCAX_OK) {
        free(record);
        return NULL;
    }
    worker->records.items[remote->index] = record;
    DL_APPEND(ep->records, record);
    remote->users |= worker->bit;
    count_created(worker->pool, COUNT_RECORDS);
    count_created(worker->pool, COUNT_RKEYS);
    return record->rkey;
}

ucp_rkey_h record_rkey(struct worker_ep *ep, struct remote *remote)
{
    const struct record *record = ptr_array_get(&ep->worker->records, remote->index);
    return record ? record->rkey : add_record(ep, remote);
}

static void destroy_record(struct record *record)
{
    struct worker *worker = record->ep->worker;
    ucp.rkey_destroy(record->rkey);
    worker->records.items[record->index] = NULL;
    DL_DELETE(record->ep->records, record); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    update_counter(worker->pool, COUNT_RECORDS, -1);
    update_counter(worker->pool, COUNT_RKEYS, -1);
    free(record);
}

void records_destroy(struct worker_ep *ep)
{
    struct record *record, *next;
    DL_FOREACH_SAFE(ep->records, record, next)
        destroy_record(record);
}

/* ---- Remotes ---- */

mcax_status_t ucx_unpack(void *opaque, const void *rkey, size_t rkey_size, size_t size,
                         mcax_btl_attachment_t *attachment)
{
    (void)size;
    const struct endpoint *endpoint = opaque;
    struct ticket_head head;
    if (!endpoint->uses_native_rma || rkey_size <= sizeof head)
        return mcax_fail(MCAX_UNSUPPORTED,
                         "this process does not use the path ucx:rma with that peer; see btl_ucx_rma");
    memcpy(&head, rkey, sizeof head);
    struct remote *remote = calloc(1, sizeof *remote + rkey_size);
    if (!remote || !id_table_add(&endpoint->pool->workers.remotes, remote, &remote->index)) {
        free(remote);
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory for the peer's packed rkey");
    }
    remote->address = head.address;
    remote->is_gpu = head.is_gpu != 0;
    memcpy(remote->packed_rkey, (const char *)rkey + sizeof head, rkey_size - sizeof head);
    *attachment = (mcax_btl_attachment_t){.handle = remote, .method = "rma"};
    return MCAX_OK;
}

/* Destroys the records of all workers, so that a thread which makes no further call cannot delay a revocation. */
void ucx_detach(void *opaque, void *handle)
{
    struct pool *pool = ((struct endpoint *)opaque)->pool;
    struct remote *remote = handle;
    for (struct worker *worker = pool->module->workers.first; worker; worker = worker->next) {
        if (worker->pool != pool || !(remote->users & worker->bit))
            continue;
        pthread_mutex_lock(&worker->mutex);
        struct record *record = ptr_array_get(&worker->records, remote->index);
        if (record)
            destroy_record(record);
        pthread_mutex_unlock(&worker->mutex);
    }
    id_table_remove(&pool->workers.remotes, remote->index);
    free(remote);
}
