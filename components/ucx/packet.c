/*
 * Packets, as eager active messages. UCX promises them no order, and each thread's take another route, so they are
 * numbered. None asks for a reply endpoint: UCX can abort when the sender of such a one dies.
 */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum {
    SMALL_PARCEL = 256,
    SPARE_PARCELS = 16,
    PARCEL_COST = 1 << 10,
    MOST_PENDING_COST = 1 << 20,
    MOST_UNPROVEN = 16 << 20
};

/* Our own packets have a header that begins with 0, which the core's never do, and then one of these. */
enum remark { GREETING, QUESTION, ANSWER };

struct frame {
    mcax_btl_header_t header;
    uint64_t to, number;
};

/* What UCX reads until a send has finished. */
struct parcel {
    struct module *module;
    struct route *route;
    void *loan;
    const void *data;
    size_t size, cost;
    bool is_large;
    struct parcel *prev, *next;
    struct frame frame;
    char bytes[];
};

struct early {
    struct frame frame;
    size_t size;
    UT_hash_handle hh;
    char bytes[];
};

/* ---- Parcels ---- */

static struct parcel *take_parcel(struct module *module, size_t room)
{
    bool is_large = room > SMALL_PARCEL;
    struct parcel *parcel = module->spare_parcels[is_large];
    if (parcel) {
        module->spare_parcels[is_large] = parcel->next;
        module->spare_counts[is_large]--;
    } else if ((parcel = malloc(sizeof *parcel + (is_large ? module->config->piece_size : SMALL_PARCEL))) != NULL) {
        parcel->module = module;
        parcel->is_large = is_large;
    }
    return parcel;
}

static void return_parcel(struct parcel *parcel)
{
    struct module *module = parcel->module;
    if (module->spare_counts[parcel->is_large] == SPARE_PARCELS) {
        free(parcel);
        return;
    }
    LL_PREPEND(module->spare_parcels[parcel->is_large], parcel);
    module->spare_counts[parcel->is_large]++;
}

void parcels_destroy(struct module *module)
{
    struct parcel *parcel, *next;
    for (size_t i = 0; i < 2; i++)
        LL_FOREACH_SAFE(module->spare_parcels[i], parcel, next)
            free(parcel);
    free(module->reserved);
}

/* ---- Sending ---- */

static void begin_pending(struct endpoint *endpoint, struct parcel *parcel)
{
    parcel->route = endpoint->latest;
    parcel->cost = PARCEL_COST + (parcel->is_large ? endpoint->module->config->piece_size : parcel->size);
    parcel->route->references++;
    route_count_request(parcel->route, 1);
    DL_APPEND(endpoint->pending, parcel);
    endpoint->pending_cost += parcel->cost;
}

static void end_pending(struct parcel *parcel, ucs_status_t result)
{
    struct route *route = parcel->route;
    struct endpoint *endpoint = route->endpoint;
    route_count_request(route, -1);
    if (endpoint) {
        DL_DELETE(endpoint->pending, parcel); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
        endpoint->pending_cost -= parcel->cost;
    }
    if (result != UCS_OK)
        endpoint_break(endpoint, result);
    if (parcel->loan)
        mcax_btl_return(parcel->loan);
    route_release(route);
    return_parcel(parcel);
}

static void sent(void *request, ucs_status_t result, void *parcel)
{
    ucp.request_free(request);
    end_pending(parcel, result);
}

/* Without a parcel it leaves now, or gives UCS_ERR_NO_RESOURCE. */
static ucs_status_ptr_t post(const struct route *route, const struct frame *frame, const void *data, size_t size,
                             struct parcel *parcel)
{
    const ucp_request_param_t params = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
            (parcel ? UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA : UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL),
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .cb.send = sent,
        .user_data = parcel,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    route->worker->looks_due = size > SMALL_PARCEL ? LOOKS_AFTER_WORK : route->worker->looks_due;
    if (!parcel && size <= SMALL_PARCEL) { /* each further piece of a gathered write costs more than this copy */
        char whole[sizeof *frame + SMALL_PARCEL];
        memcpy(mempcpy(whole, frame, sizeof *frame), size > 0 ? data : "", size);
        return ucp.am_send_nbx(route->handle, MESSAGE_ID, NULL, 0, whole, sizeof *frame + size, &params);
    }
    return ucp.am_send_nbx(route->handle, MESSAGE_ID, frame, sizeof *frame, data, size, &params);
}

static void submit(struct endpoint *endpoint, struct parcel *parcel)
{
    if (endpoint->is_short_only && !endpoint->pending)
        DL_APPEND(endpoint->module->backlogged, endpoint);
    begin_pending(endpoint, parcel);
    ucs_status_ptr_t request =
        endpoint->is_short_only ? NULL : post(parcel->route, &parcel->frame, parcel->data, parcel->size, parcel);
    if (endpoint->is_short_only || UCS_PTR_IS_PTR(request))
        mcax_btl_need_progress(endpoint->peer);
    else
        end_pending(parcel, UCS_PTR_STATUS(request));
}

static bool retry(struct endpoint *endpoint)
{
    bool has_moved = false;
    struct parcel *parcel, *next;
    DL_FOREACH_SAFE(endpoint->pending, parcel, next) {
        ucs_status_t result = endpoint->error;
        if (result == UCS_OK)
            result = UCS_PTR_STATUS(post(parcel->route, &parcel->frame, parcel->data, parcel->size, NULL));
        if (result == UCS_ERR_NO_RESOURCE)
            return has_moved;
        end_pending(parcel, result);
        has_moved = true;
    }
    DL_DELETE(endpoint->module->backlogged,
              endpoint); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    return true;
}

bool packets_retry(struct module *module)
{
    bool has_moved = false;
    struct endpoint *endpoint, *next;
    DL_FOREACH_SAFE(module->backlogged, endpoint, next)
        has_moved |= retry(endpoint);
    return has_moved;
}

/*
 * The core's own packets follow the latest route. Another is taken only while nothing is pending, and then only
 * so much may follow until the receiver has caught up, since it has to keep whatever overtakes. A broken endpoint
 * refuses until the core has heard of it.
 */
static mcax_status_t choose_route(struct endpoint *endpoint, unsigned number)
{
    if (endpoint->error != UCS_OK || endpoint->pending_cost >= MOST_PENDING_COST || endpoint->unproven >= MOST_UNPROVEN)
        return MCAX_BUSY;
    if (number == 0)
        return MCAX_OK;
    const struct lane *lane = slots_get(&endpoint->module->lanes, number);
    if (!lane) {
        mcax_btl_tidy_later(endpoint->peer);
        lane = lane_of(endpoint->module, number);
    }
    if (lane && (lane->worker == endpoint->latest->worker || endpoint->pending))
        return MCAX_OK;
    struct route *route = lane ? route_of(endpoint, lane->worker) : NULL;
    if (route) { /* otherwise the one that works will do */
        endpoint->latest = route;
        endpoint->has_switched = true;
    }
    return MCAX_OK;
}

static mcax_status_t send_numbered(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data,
                                   size_t size, void *loan)
{
    const struct frame frame = {*header, endpoint->their_id, endpoint->sent};
    if (endpoint->is_short_only && !endpoint->pending && post(endpoint->latest, &frame, data, size, NULL) == NULL) {
        endpoint->sent++;
        if (loan)
            mcax_btl_return(loan);
        return MCAX_OK;
    }

    struct parcel *parcel = endpoint->module->reserved;
    if (parcel && data == parcel->bytes)
        endpoint->module->reserved = NULL;
    else
        parcel = take_parcel(endpoint->module, loan ? 0 : size);
    if (!parcel)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a packet");
    if (!loan && data != parcel->bytes && size > 0)
        memcpy(parcel->bytes, data, size);
    parcel->frame = frame;
    parcel->loan = loan;
    parcel->data = loan ? data : parcel->bytes;
    parcel->size = size;
    endpoint->sent++;
    submit(endpoint, parcel);
    return MCAX_OK;
}

static void remark(struct endpoint *endpoint, enum remark remark)
{
    if (endpoint->error == UCS_OK &&
        send_numbered(endpoint, &(mcax_btl_header_t){{0, remark}}, NULL, 0, NULL) != MCAX_OK)
        endpoint_break(endpoint, UCS_ERR_NO_MEMORY);
}

static mcax_status_t send_packet(struct endpoint *endpoint, unsigned lane, const mcax_btl_header_t *header,
                                 const void *data, size_t size, void *loan)
{
    mcax_status_t status = choose_route(endpoint, lane);
    if (status == MCAX_OK)
        status = send_numbered(endpoint, header, data, size, loan);
    if (status != MCAX_OK || !(endpoint->has_switched || endpoint->is_asking))
        return status;
    endpoint->unproven += size + SMALL_PARCEL;
    if (endpoint->unproven >= MOST_UNPROVEN / 4 && !endpoint->is_asking) {
        endpoint->is_asking = true;
        endpoint->has_switched = false;
        remark(endpoint, QUESTION);
    }
    return MCAX_OK;
}

mcax_status_t ucx_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    return send_packet(endpoint, lane, header, data, size, NULL);
}

mcax_status_t ucx_lend(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size,
                       void *loan)
{
    return send_packet(endpoint, lane, header, data, size, loan);
}

void *ucx_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)size;
    struct endpoint *endpoint = opaque;
    struct module *module = endpoint->module;
    if (choose_route(endpoint, lane) != MCAX_OK)
        return NULL;
    if (!module->reserved && !(module->reserved = take_parcel(module, module->config->piece_size)))
        endpoint_break(endpoint, UCS_ERR_NO_MEMORY);
    return module->reserved ? module->reserved->bytes : NULL;
}

void packet_greet(struct endpoint *endpoint)
{
    remark(endpoint, GREETING);
}

/* ---- Receiving ---- */

static void take_in(struct endpoint *endpoint, const struct frame *frame, const void *data, size_t size)
{
    endpoint->received++;
    if (frame->header.words[0] != 0) {
        mcax_btl_deliver(endpoint->peer, &frame->header, data, size);
    } else if (frame->header.words[1] == GREETING) {
        endpoint->is_greeted = true;
        endpoint_check_connected(endpoint);
    } else if (frame->header.words[1] == ANSWER) {
        endpoint->is_asking = false;
        endpoint->unproven = 0;
    } else if (endpoint->latest) {
        remark(endpoint, ANSWER);
    }
}

static void keep_early(struct endpoint *endpoint, const struct frame *frame, const void *data, size_t size)
{
    struct early *early = malloc(sizeof *early + size);
    if (!early) {
        endpoint_break(endpoint, UCS_ERR_NO_MEMORY);
        return;
    }
    *early = (struct early){.frame = *frame, .size = size};
    if (size > 0)
        memcpy(early->bytes, data, size);
    HASH_ADD(hh, endpoint->early, frame.number, sizeof frame->number, early);
    if (!early->hh.tbl) {
        free(early);
        endpoint_break(endpoint, UCS_ERR_NO_MEMORY);
    }
    count(endpoint->module, COUNT_REORDERED, 1);
}

ucs_status_t packet_arrived(void *opaque, const void *header, size_t header_size, void *data, size_t size,
                            const ucp_am_recv_param_t *param)
{
    const struct module *module = opaque;
    struct frame frame;
    if (header_size == 0 && size >= sizeof frame) {
        header = data;
        header_size = sizeof frame;
        data = (char *)data + sizeof frame;
        size -= sizeof frame;
    }
    if (header_size != sizeof frame || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&frame, header, sizeof frame);
    struct endpoint *endpoint = slots_get(&module->endpoints.slots, (uint32_t)frame.to);
    if (!endpoint || endpoint->id != frame.to) /* it is of a connection that has ended */
        return UCS_OK;
    if (frame.number != endpoint->received) {
        keep_early(endpoint, &frame, data, size);
        return UCS_OK;
    }

    take_in(endpoint, &frame, data, size);
    while (endpoint->early) {
        struct early *early;
        HASH_FIND(hh, endpoint->early, &endpoint->received, sizeof endpoint->received, early);
        if (!early)
            break;
        HASH_DEL(endpoint->early, early);
        take_in(endpoint, &early->frame, early->bytes, early->size);
        free(early);
    }
    return UCS_OK;
}

/* A closed route sends nothing more, even where UCX has not said so yet. */
void packets_forget(struct endpoint *endpoint)
{
    struct parcel *parcel;
    DL_FOREACH(endpoint->pending, parcel) {
        if (parcel->loan)
            mcax_btl_return(parcel->loan);
        parcel->loan = NULL;
    }
    struct early *early = endpoint->early;
    HASH_CLEAR(hh, endpoint->early);
    for (struct early *next; early; early = next) {
        next = early->hh.next;
        free(early);
    }
}
