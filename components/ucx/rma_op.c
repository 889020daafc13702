/*
 * One ucp_put_nbx or ucp_get_nbx. Each passes the handle of registered memory, so that UCX never registers any itself.
 * That is the local buffer's own if the core has registered it, and otherwise a bounce buffer's. A bounce buffer also
 * packs small local pages that form one run in the target into one operation.
 */
#include "registration.h"
#include "rma.h"
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/* Large enough to amortise its cost at any speed, and small enough that a window holds several. */
enum { MAX_OP_SIZE = 1 << 20 };
/* If no bounce buffer comes back for this long, the peers that hold them have stopped answering. */
enum { LONGEST_STARVATION_MS = 1000 };

struct rma_op {
    struct rma_request *request;
    struct span_position start;
    size_t size;
    char *bounce_buffer; /* NULL if UCX accesses the local buffer itself */
    struct rma_op *next; /* in the worker's `spare_ops` */
};

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* ---- Spans ---- */

static char *local_address(const mcax_transfer_t *transfer, struct span_position at)
{
    return (char *)((uintptr_t)transfer->base + transfer->spans[at.index].local + at.offset);
}

static size_t left_in_span(const mcax_transfer_t *transfer, struct span_position at)
{
    return transfer->spans[at.index].size - at.offset;
}

/* `size` must not reach past the span. */
static void step(const mcax_transfer_t *transfer, struct span_position *at, size_t size)
{
    *at = size < left_in_span(transfer, *at) ? (struct span_position){at->index, at->offset + size}
                                             : (struct span_position){at->index + 1, 0};
}

/* Whether the next span goes on where this one ends, in the target's memory. */
static bool is_run_continued(const struct rma_request *request, size_t index)
{
    const mcax_span_t *span = &request->transfer->spans[index];
    return index + 1 < request->transfer->count && span[1].remote == span->remote + span->size &&
           rma_request_remote(request, index + 1) == rma_request_remote(request, index);
}

static int compare_with_registration(const void *address, const void *element)
{
    const mcax_btl_registration_t *registration = element;
    const uintptr_t base = (uintptr_t)registration->base;
    return (uintptr_t)address < base ? -1 : (uintptr_t)address - base >= registration->size;
}

static const mcax_btl_registration_t *find_registration(const mcax_transfer_t *transfer, const char *address)
{
    return transfer->registration_count > 0 ? bsearch(address, transfer->registrations, transfer->registration_count,
                                                      sizeof *transfer->registrations, compare_with_registration)
                                            : NULL;
}

/* ---- Bounce buffers ---- */

/* How many bytes from `next_byte` on fit one bounce buffer, and form one run in the target. */
static size_t measure_run(const struct rma_request *request)
{
    const mcax_transfer_t *transfer = request->transfer;
    size_t index = request->next_byte.index, size = left_in_span(transfer, request->next_byte);
    while (size < BOUNCE_BUFFER_SIZE && is_run_continued(request, index))
        size += transfer->spans[++index].size;
    return smaller(size, BOUNCE_BUFFER_SIZE);
}

/* Passes over the operation's bytes, and returns where they end. It may copy them in the transfer's direction. */
static struct span_position walk_bounced(const struct rma_op *op, bool copies)
{
    const mcax_transfer_t *transfer = op->request->transfer;
    struct span_position at = op->start;
    for (size_t done = 0, size; done < op->size; done += size) {
        size = smaller(left_in_span(transfer, at), op->size - done);
        if (copies && transfer->is_put)
            memcpy(op->bounce_buffer + done, local_address(transfer, at), size);
        else if (copies)
            memcpy(local_address(transfer, at), op->bounce_buffer + done, size);
        step(transfer, &at, size);
    }
    return at;
}

/* ---- Operations ---- */

static struct rma_op *begin_op(struct rma_request *request, size_t size)
{
    struct rma_op *op = request->worker->spare_ops;
    if (op)
        request->worker->spare_ops = op->next;
    else if (!(op = malloc(sizeof *op)))
        return NULL;
    *op = (struct rma_op){request, request->next_byte, .size = size};
    request->ops++;
    request->ep->ops++;
    request->ep->bytes += size;
    return op;
}

static void end_op(struct rma_op *op, ucs_status_t result)
{
    struct rma_request *request = op->request;
    struct worker_ep *ep = request->ep;
    if (op->bounce_buffer) {
        if (!request->transfer->is_put && result == UCS_OK)
            walk_bounced(op, true);
        bounce_give_back(&ep->worker->bounce, op->bounce_buffer);
        ep->bounce_buffers--;
        atomic_store_explicit(&ep->worker->starved_at, 0, memory_order_relaxed);
    }
    ep->ops--;
    ep->bytes -= op->size;
    LL_PREPEND(ep->worker->spare_ops, op);
    rma_on_op_ended(request, result);
}

static void on_op_completed(void *ucx_request, ucs_status_t result, void *op)
{
    ucp.request_free(ucx_request);
    end_op(op, result);
}

void rma_ops_destroy(struct worker *worker)
{
    struct rma_op *op, *next;
    LL_FOREACH_SAFE(worker->spare_ops, op, next)
        free(op);
    worker->spare_ops = NULL;
}

/* The local side of an operation. */
struct local_memory {
    char *address;
    ucp_mem_h memh;
    bool is_gpu;
};

/* UCX is told the kind of memory, since mcax has turned off the hooks by which it would find that out. */
static void post_op(struct rma_op *op, bool is_put, struct local_memory local, ucp_rkey_h rkey)
{
    const struct rma_request *request = op->request;
    const ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMH |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | (local.is_gpu ? UCP_OP_ATTR_FIELD_DATATYPE : 0),
        /* A short put that names no datatype takes a shortcut, on which UCX may read any memory with the CPU. */
        .datatype = ucp_dt_make_contig(1),
        .cb.send = on_op_completed,
        .user_data = op,
        .memh = local.memh,
        .memory_type = local.is_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
    };
    const uint64_t remote = rma_request_remote(request, op->start.index)->address +
                            request->transfer->spans[op->start.index].remote + op->start.offset;
    request->worker->posted.ops++;
    request->worker->posted.bytes += (int64_t)op->size;
    request->worker->posted.bounced_bytes += op->bounce_buffer ? (int64_t)op->size : 0;

    ucp_ep_h ep = request->ep->handle;
    ucs_status_ptr_t ucx_request = is_put ? ucp.put_nbx(ep, local.address, op->size, remote, rkey, &params)
                                          : ucp.get_nbx(ep, local.address, op->size, remote, rkey, &params);
    if (!UCS_PTR_IS_PTR(ucx_request))
        end_op(op, UCS_PTR_STATUS(ucx_request));
}

static size_t decline(struct rma_request *request, const char *reason)
{
    if (reason)
        mcax_fail(MCAX_UNSUPPORTED, "%s", reason);
    rma_request_decline(request);
    return 0;
}

static size_t post_direct(struct rma_request *request, const mcax_btl_registration_t *registration, ucp_rkey_h rkey)
{
    const mcax_transfer_t *transfer = request->transfer;
    char *address = local_address(transfer, request->next_byte);
    const size_t registered = registration->size - (size_t)(address - (char *)registration->base);
    const size_t size = smaller(smaller(left_in_span(transfer, request->next_byte), registered), MAX_OP_SIZE);
    struct rma_op *op = begin_op(request, size);
    if (!op)
        return decline(request, "out of memory for an operation");
    step(transfer, &request->next_byte, size);
    const struct registration *memory = registration->handle;
    post_op(op, transfer->is_put, (struct local_memory){address, memory->memh, transfer->gpu != NULL}, rkey);
    return size;
}

static size_t post_bounced(struct rma_request *request, ucp_rkey_h rkey)
{
    struct bounce_pool *bounce = &request->worker->bounce;
    const bool is_put = request->transfer->is_put;
    const size_t size = measure_run(request);
    struct rma_op *op = begin_op(request, size);
    if (!op)
        return decline(request, "out of memory for an operation");
    op->bounce_buffer = bounce_take(bounce);
    request->ep->bounce_buffers++;
    request->next_byte = walk_bounced(op, is_put);
    post_op(op, is_put, (struct local_memory){op->bounce_buffer, bounce->memh, false}, rkey);
    return size;
}

/* Other peers hold every bounce buffer. In case none comes back, ucx_trim_idle has the request looked at again. */
static size_t await_other_peers(struct rma_request *request)
{
    struct worker *worker = request->worker;
    const int64_t now = monotonic_ms();
    if (worker->starved_at == 0)
        worker->starved_at = now;
    if (now - worker->starved_at < LONGEST_STARVATION_MS)
        return 0;
    return decline(request, "peers that do not answer hold all the bounce buffers of this thread's UCX worker; "
                            "disconnect them, or use local memory from mcax_alloc");
}

size_t rma_op_post_next(struct rma_request *request)
{
    const mcax_transfer_t *transfer = request->transfer;
    struct worker_ep *ep = request->ep;
    const struct span_position at = request->next_byte;
    struct remote *remote = rma_request_remote(request, at.index);
    ucp_rkey_h rkey = record_rkey(ep, remote);
    if (!rkey)
        return decline(request, NULL);

    const mcax_btl_registration_t *registration = find_registration(transfer, local_address(transfer, at));
    const bool is_worth_packing =
        left_in_span(transfer, at) <= ep->worker->pool->config->pack_limit && is_run_continued(request, at.index);
    const bool may_bounce = !transfer->gpu && bounce_has_room(&ep->worker->bounce, ep->bounce_buffers);
    if (!registration && transfer->gpu)
        return decline(request, "the local GPU buffer is not registered with UCX");
    if (!registration && !may_bounce)
        return ep->bounce_buffers > 0 ? 0 : await_other_peers(request);
    request->needs_flush = transfer->is_put;
    if (transfer->is_put && remote->is_gpu) {
        request->needs_read_back = true;
        request->last_gpu_span = at.index;
    }
    return !registration || (is_worth_packing && may_bounce) ? post_bounced(request, rkey)
                                                             : post_direct(request, registration, rkey);
}

void rma_op_post_read_back(struct rma_request *request)
{
    const size_t last = request->last_gpu_span;
    const struct bounce_pool *bounce = &request->worker->bounce;
    ucp_rkey_h rkey = record_rkey(request->ep, rma_request_remote(request, last));
    request->next_byte = (struct span_position){last, request->transfer->spans[last].size - 1};
    struct rma_op *op = rkey ? begin_op(request, 1) : NULL;
    if (op) {
        post_op(op, false, (struct local_memory){bounce_sink(bounce), bounce->memh, false}, rkey);
    } else {
        request->ops++;
        rma_on_op_ended(request, UCS_ERR_NO_MEMORY);
    }
}
