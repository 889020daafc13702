/* The target's side of runs; see run.h. A service's `op->owned` is its struct pieces. */
#include "core/rma/target.h"

#include "core/peer/send_queue.h"
#include "core/peer/state.h"
#include "core/progress/progress_thread.h"
#include "core/rma/pieces.h"
#include "core/rma/target_gpu.h"
#include "core/rma/target_guard.h"

#include <stdlib.h>

static bool emit_get_data(struct op *op)
{
    const struct grant *grant = service_check_grant(op);
    if (!grant)
        return true;
    bool is_last;
    const mcax_status_t status = pieces_send(op, grant, PACKET_RUN_GET_DATA, service_of(op)->request, &is_last);
    if (status == MCAX_BUSY)
        return false;
    if (status != MCAX_OK) {
        service_fail(op, mcax_last_error());
    } else if (is_last) {
        target_count(grant, ACTIVITY_SERVED_GET, true, ((const struct pieces *)op->owned)->length);
        service_finish(op);
    }
    return true;
}

/* Reads all but the spans, and returns where those are. NULL if the sizes do not agree. */
static const char *read_description(const char *data, size_t size, struct run_description *run, struct pattern *pattern)
{
    if (size < sizeof *run)
        return NULL;
    memcpy(run, data, sizeof *run);
    const size_t strides_size = run->stride_count * sizeof(mcax_stride_t);
    if (run->stride_count > MCAX_MAX_STRIDES || run->outer > run->stride_count || size - sizeof *run < strides_size)
        return NULL;
    const size_t spans_size = size - sizeof *run - strides_size;
    *pattern = (struct pattern){NULL, spans_size / sizeof(mcax_span_t), .stride_count = run->stride_count, run->outer};
    memcpy(pattern->strides, data + sizeof *run, strides_size);
    const bool is_list = spans_size % sizeof(mcax_span_t) == 0 && pattern->span_count <= MAX_RUN_SPANS;
    return is_list ? data + sizeof *run + strides_size : NULL;
}

/* An initiator checks the same before it sends, so a run that fails here breaks the protocol. */
static bool region_allows_run(const mcax_region_t *region, bool is_put, const struct run_description *run,
                              const struct pattern *pattern)
{
    for (size_t i = 0; i < pattern->span_count; i++)
        if (pattern->spans[i].size == 0)
            return false;
    struct reach reach;
    return (region->shape.access & (is_put ? MCAX_WRITE : MCAX_READ)) && pattern_measure(pattern, &reach) &&
           reach.remote_end <= region->layout.size && run->length > 0 && fits(run->start, run->length, reach.bytes);
}

/* A put whose grant has been revoked gets no service, and is refused when its last packet comes. */
bool target_on_run(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    const bool is_put = packet.detail & 1;
    struct run_description run;
    struct pattern pattern;
    const char *spans = read_description(data, size, &run, &pattern);
    if (!spans || peer_rma(peer)->served_runs == RUN_WINDOW)
        return false;
    const struct grant *grant = grant_for_request(peer, packet.a);
    if (!grant) {
        if (!is_put)
            target_ack(peer, packet.op, MCAX_REVOKED, 0);
        return true;
    }

    struct pieces *pieces = pieces_create(&pattern, spans, !is_put);
    if (pieces && !region_allows_run(grant->region, is_put, &run, &pieces->walker.pattern)) {
        free(pieces);
        return false;
    }
    struct op *op = pieces ? service_create(grant, packet.op, is_put, true) : NULL;
    if (!op) {
        free(pieces);
        peer_fail_no_memory(peer);
        return true;
    }
    pieces_select(pieces, &grant->region->layout, true, run.start, run.length);
    pieces->guards_all = packet.detail & WANTS_GUARD;
    op->owned = pieces;
    op->is_windowed = packet.detail & WANTS_WINDOW;
    op->keeps_turn = !is_put && pieces_go_in_one_turn(pieces);
    if (is_put)
        lease_keep_short(peer->mcax); /* its bytes are on the way */
    else
        sendq_push_interleaved(op, emit_get_data);
    return true;
}

/* The initiator's runs take turns, so the one that is found moves to the back, and the next is usually in front. */
static struct service *find_put(struct peer *peer, uint32_t request)
{
    struct service *service;
    DL_SEARCH_SCALAR(peer_rma(peer)->served_puts, service, request, request);
    if (service) {
        DL_DELETE(peer_rma(peer)->served_puts, service);
        DL_APPEND(peer_rma(peer)->served_puts, service);
    }
    return service;
}

bool target_place_run_put_data(struct peer *peer, struct packet packet, struct placement *placement)
{
    struct service *service;
    DL_SEARCH_SCALAR(peer_rma(peer)->served_puts, service, request, packet.op);
    placement->data->owner = service ? grant_for_request(peer, service->grant) : NULL;
    return placement->data->owner && pieces_place(service->op->owned, placement);
}

static bool store_pieces(struct grant *grant, struct op *op, const void *data, size_t size)
{
    if (likely(!grant->region->layout.has_gpu))
        return pieces_store(op, NULL, data, size);
    struct staging_writer *writer = staged_puts_begin(grant);
    if (!writer)
        return false;
    const bool is_stored = pieces_store(op, writer, data, size);
    staged_puts_end(writer);
    return is_stored;
}

bool target_on_run_put_data(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct service *service = find_put(peer, packet.op);
    const uint64_t grant_id = service ? service->grant : 0;
    struct grant *grant = service ? grant_for_request(peer, grant_id) : NULL;
    if (grant) {
        struct pieces *pieces = service->op->owned;
        if (!store_pieces(grant, service->op, data, size) || (packet.detail != 0) != (pieces->left == 0))
            return false;
    }
    target_count(grant, ACTIVITY_SERVED_PUT, packet.detail, size);
    if (!packet.detail) {
        lease_keep_short(peer->mcax); /* more of it is on the way */
        return true;
    }
    if (grant && service->op->fault != FAULT_NONE)
        faulted_puts_add(grant, packet.op, service->op->fault);
    if (service)
        service_finish(service->op);
    target_ack_put(peer, packet.op, grant_id);
    return true;
}
