/* The path ucx:rma: a transfer is a window of puts or gets that moves along its spans. Puts end with a flush. */
#include "ucx.h"

#include <stdlib.h>

/* A revocation waits for what is under way. */
enum { MOST_REQUESTS = 64, LARGEST_REQUEST = 1 << 20, MOST_BYTES = 8 << 20, MOST_MOVING = 32 };

struct move {
    struct endpoint *endpoint;
    struct record *record;
    mcax_transfer_t *transfer;
    size_t index, offset; /* of what is next to post */
    size_t requests;
    bool is_halted, needs_flush;
    ucs_status_t error;
    struct move *prev, *next;
};

static void note(struct move *move, ucs_status_t result)
{
    if (move->error == UCS_OK)
        move->error = result;
}

static void finished(void *request, ucs_status_t result, void *arg)
{
    struct move *move = arg;
    ucp.request_free(request);
    route_count_request(move->record->route, -1);
    move->requests--;
    note(move, result);
}

static ucp_request_param_t params_of(struct move *move)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = finished,
                                 .user_data = move};
}

static void track(struct move *move, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        route_count_request(move->record->route, 1);
        move->requests++;
    } else {
        note(move, UCS_PTR_STATUS(request));
    }
}

/* Returns its size. */
static size_t post_next(struct move *move)
{
    const mcax_transfer_t *transfer = move->transfer;
    const struct record *record = move->record;
    const mcax_span_t *span = &transfer->spans[move->index];
    const ucp_request_param_t params = params_of(move);
    size_t size = span->size - move->offset < LARGEST_REQUEST ? span->size - move->offset : LARGEST_REQUEST;
    char *local = transfer->base + span->local + move->offset;
    uint64_t remote = record->remote->address + span->remote + move->offset;
    track(move, transfer->is_put ? ucp.put_nbx(record->route->handle, local, size, remote, record->rkey, &params)
                                 : ucp.get_nbx(record->route->handle, local, size, remote, record->rkey, &params));
    move->needs_flush = transfer->is_put;
    move->offset = (move->offset + size) % span->size;
    move->index += move->offset == 0;
    return size;
}

static bool has_more(const struct move *move)
{
    return move->index < move->transfer->count && !move->is_halted && move->error == UCS_OK;
}

/* Each flush holds its UCX endpoint by a count of eight bits, and each window takes memory; so few move at once. */
static void begin_waiting(struct endpoint *endpoint)
{
    for (; endpoint->waiting && endpoint->moving < MOST_MOVING; endpoint->moving++) {
        struct move *move = endpoint->waiting;
        DL_DELETE(endpoint->waiting, move);
        DL_APPEND(endpoint->module->moves, move);
    }
}

/* A flush can succeed after an earlier failure, so the endpoint's own error counts too. */
static void complete(struct move *move)
{
    struct endpoint *endpoint = move->endpoint;
    note(move, endpoint->error);
    if (move->error != UCS_OK)
        endpoint_break(endpoint, move->error);
    /* Packets will fail with the peer, and so give the true cause. */
    mcax_btl_complete(move->transfer, move->error != UCS_OK ? MCAX_UNSUPPORTED
                                      : move->is_halted     ? MCAX_CANCELLED
                                                            : MCAX_OK);
    DL_DELETE(endpoint->module->moves, move); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    record_release(move->record);
    free(move);
    endpoint->moving--;
    begin_waiting(endpoint);
}

/* Returns whether it got further. It may be freed. */
static bool advance(struct move *move)
{
    if (move->requests > 0)
        return false;
    note(move, move->endpoint->error);
    move->is_halted = move->is_halted || (has_more(move) && !mcax_btl_proceed(move->transfer));
    if (has_more(move)) {
        for (size_t posted = 0, bytes = 0; has_more(move) && posted < MOST_REQUESTS && bytes < MOST_BYTES; posted++)
            bytes += post_next(move);
    }
    if (move->needs_flush && !has_more(move) && move->error == UCS_OK) {
        const ucp_request_param_t params = params_of(move);
        move->needs_flush = false;
        track(move, ucp.ep_flush_nbx(move->record->route->handle, &params));
    }
    if (move->requests == 0 && !has_more(move))
        complete(move);
    return true;
}

bool moves_advance(struct module *module)
{
    bool has_moved = false;
    struct move *move, *next;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that a move leaves this very list */
    DL_FOREACH_SAFE(module->moves, move, next)
        has_moved |= advance(move);
    return has_moved;
}

mcax_status_t ucx_transfer(void *opaque, void *handle, mcax_transfer_t *transfer)
{
    struct endpoint *endpoint = opaque;
    struct record *record = endpoint->error == UCS_OK ? record_of(endpoint, transfer->lane, handle) : NULL;
    struct move *move = record ? malloc(sizeof *move) : NULL;
    if (!move)
        return MCAX_UNSUPPORTED;
    *move = (struct move){.endpoint = endpoint, .record = record, .transfer = transfer};
    record->references++;
    DL_APPEND(endpoint->waiting, move);
    begin_waiting(endpoint);
    return MCAX_BUSY;
}

void ucx_abandon(void *opaque)
{
    struct endpoint *endpoint = opaque;
    routes_close(endpoint);
    while (moves_advance(endpoint->module) && endpoint->moving > 0)
        continue;
}
