/* Serving puts and gets on one extent, atomics and signals; and the services that answer over several packets. */
#include "core/rma/target.h"

#include "core/mem/payload.h"
#include "core/peer/send_queue.h"
#include "core/peer/state.h"
#include "core/progress/progress_thread.h"
#include "core/rma/target_gpu.h"
#include "core/rma/target_guard.h"

#include <stdlib.h>

/* An initiator checks the same before it sends, so a request that fails here breaks the protocol. */
static bool region_allows(const mcax_region_t *region, unsigned access, uint64_t offset, uint64_t size)
{
    return (region->shape.access & access) == access && size > 0 && fits(offset, size, region->layout.size);
}

const struct extent *target_allowed_extent(const mcax_region_t *region, unsigned access, uint64_t offset, uint64_t size)
{
    const struct extent *extent =
        region_allows(region, access, offset, size) ? layout_find(&region->layout, offset) : NULL;
    return extent && offset + size <= extent->end ? extent : NULL;
}

void target_ack(struct peer *peer, uint32_t request, mcax_status_t status, uint64_t old_value)
{
    sendq_reply(peer, (struct packet){.type = PACKET_ACK, .detail = (uint16_t)-status, .op = request, .a = old_value});
}

void target_ack_fault(struct peer *peer, uint32_t request, enum fault fault)
{
    target_ack(peer, request, MCAX_SYSTEM, fault);
}

static bool needs_guard(const struct extent *extent, struct packet packet)
{
    return extent->is_guarded || (packet.detail & WANTS_GUARD);
}

/* An ACK has no room for a message, so the reason goes to this process's log. */
static void ack_gpu_failure(struct peer *peer, uint32_t request, const char *error)
{
    mcax_log(peer->mcax->instance, MCAX_LOG_WARNING, "%s: cannot serve GPU memory: %s", peer_name(peer).text, error);
    target_ack(peer, request, MCAX_SYSTEM, 0);
}

/* ---- Puts ---- */

/* The spans' remote offsets count from the start of the extent. */
static void store_in_extent(struct grant *grant, struct packet packet, const struct extent *extent,
                            const mcax_span_t *spans, size_t count, const char *data, size_t size)
{
    uint8_t fault = FAULT_NONE;
    struct sink sink = {
        {extent->base, .is_remote = true}, extent->queue, NULL, needs_guard(extent, packet) ? &fault : NULL};
    if (unlikely(sink.queue) && !(sink.writer = staged_puts_begin(grant)))
        return;
    if (unlikely(sink.writer))
        sink.writer->starts_range = spans->remote == 0;
    payload_store(sink, (struct cursor){spans, spans + count, 0}, data, size);
    if (unlikely(sink.writer))
        staged_puts_end(sink.writer);
    else if (unlikely(fault != FAULT_NONE))
        faulted_puts_add(grant, packet.op, fault);
}

/*
 * Returns the grant if all that the peer has put is in place, and otherwise refuses the request. Only a put's last
 * packet is answered. A revocation or a failed write to a GPU is permanent, so that speaks for them all. A fault in
 * host memory fails only the request that has met it.
 */
static const struct grant *check_puts(struct peer *peer, uint32_t request, uint64_t id)
{
    struct grant *grant = grant_for_request(peer, id);
    const enum fault fault = grant ? faulted_puts_take(grant, request) : FAULT_NONE;
    if (!grant)
        target_ack(peer, request, MCAX_REVOKED, 0);
    else if (unlikely(fault != FAULT_NONE))
        target_ack_fault(peer, request, fault);
    else if (unlikely(grant->has_failed))
        ack_gpu_failure(peer, request, staging_error(peer->mcax));
    return grant && fault == FAULT_NONE && !grant->has_failed ? grant : NULL;
}

void target_ack_put(struct peer *peer, uint32_t request, uint64_t grant)
{
    if (unlikely(peer_rma(peer)->staged_puts) &&
        staged_puts_defer(peer, &(struct confirmation){CONFIRM_PUT, request, .grant = grant}))
        return;
    if (check_puts(peer, request, grant))
        target_ack(peer, request, MCAX_OK, 0);
}

void target_count(const struct grant *grant, enum activity activity, bool is_last, uint64_t bytes)
{
    if (grant)
        traffic_count(traffic_in_packets(grant->peer, grant->region->layout.has_gpu), activity, is_last, bytes);
}

static bool place_in_region(const struct grant *grant, uint64_t offset, uint64_t size, struct placement *placement)
{
    const struct extent *extent = target_allowed_extent(grant->region, MCAX_WRITE, offset, size);
    placement->data->owner = grant;
    return extent && !extent->queue && placement_add(placement, extent_address(extent, offset), size);
}

bool target_place_put(struct peer *peer, struct packet packet, struct placement *placement)
{
    const struct grant *grant = grant_for_request(peer, packet.a);
    return grant && place_in_region(grant, packet.b, placement->data->size, placement);
}

bool target_on_put(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct grant *grant = grant_for_request(peer, packet.a);
    if (grant && data) {
        const struct extent *extent = target_allowed_extent(grant->region, MCAX_WRITE, packet.b, size);
        if (!extent)
            return false;
        const mcax_span_t span = {.remote = packet.b - extent->start, .size = size};
        if (likely(!extent->queue && !needs_guard(extent, packet))) /* a cursor would slow a small put */
            region_store(extent_address(extent, packet.b), data, size);
        else
            store_in_extent(grant, packet, extent, &span, 1, data, size);
    }
    target_count(grant, ACTIVITY_SERVED_PUT, packet.detail & 1, size);
    if (packet.detail & 1)
        target_ack_put(peer, packet.op, packet.a);
    else
        lease_keep_short(peer->mcax); /* more of it is on the way */
    return true;
}

/* Stores `size` bytes at the packet's entries in `list`. Returns false if the two do not agree, or break the bounds. */
static bool store_putv_entries(struct grant *grant, struct packet packet, const char *list, const char *bytes,
                               size_t size)
{
    enum { SPANS_AT_ONCE = 128 };
    const size_t count = packet.b;
    mcax_span_t spans[SPANS_AT_ONCE];
    for (size_t first = 0; first < count; first += SPANS_AT_ONCE) {
        size_t batch = smaller(count - first, SPANS_AT_ONCE), batch_size = 0;
        for (size_t i = 0; i < batch; i++) {
            struct putv_entry entry;
            memcpy(&entry, list + (first + i) * sizeof entry, sizeof entry);
            if (!region_allows(grant->region, MCAX_WRITE, entry.offset, entry.size) || entry.size > size - batch_size)
                return false;
            spans[i] = (mcax_span_t){.remote = entry.offset, .size = entry.size};
            batch_size += entry.size;
        }
        store_in_extent(grant, packet, layout_extents(&grant->region->layout), spans, batch, bytes, batch_size);
        bytes += batch_size;
        size -= batch_size;
    }
    return size == 0;
}

/* The lead is the list of entries. */
bool target_place_putv(struct peer *peer, struct packet packet, struct placement *placement)
{
    const mcax_btl_pieces_t *data = placement->data;
    const struct grant *grant = grant_for_request(peer, packet.a);
    struct putv_entry entry;
    if (!grant || packet.b > data->lead_size || packet.b * sizeof entry != data->lead_size)
        return false;
    size_t left = data->size;
    for (size_t i = 0; i < packet.b; i++, left -= entry.size) {
        memcpy(&entry, (const char *)data->lead + i * sizeof entry, sizeof entry);
        if (entry.size > left || !place_in_region(grant, entry.offset, entry.size, placement))
            return false;
    }
    return left == 0;
}

bool target_on_putv(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (packet.b > size / sizeof(struct putv_entry))
        return false;
    size_t list_size = packet.b * sizeof(struct putv_entry);
    struct grant *grant = grant_for_request(peer, packet.a);
    if (grant && data &&
        (grant->region->layout.count != 1 || packet.b == 0 ||
         !store_putv_entries(grant, packet, data, (const char *)data + list_size, size - list_size)))
        return false;
    target_count(grant, ACTIVITY_SERVED_PUT, packet.detail & 1, size - list_size);
    if (packet.detail & 1)
        target_ack_put(peer, packet.op, packet.a);
    else
        lease_keep_short(peer->mcax); /* more of it is on the way */
    return true;
}

/* ---- Atomics and signals ---- */

static bool read_atomic(struct atomic *atomic, const void *data, size_t size)
{
    if (size != sizeof *atomic)
        return false;
    memcpy(atomic, data, sizeof *atomic);
    return atomic->width == 4 || atomic->width == 8;
}

static bool apply_atomic(const struct grant *grant, uint32_t request, uint64_t offset, struct atomic atomic)
{
    const struct extent *extent = target_allowed_extent(grant->region, MCAX_READ | MCAX_WRITE, offset, atomic.width);
    if (!extent || extent->queue || (uintptr_t)extent_address(extent, offset) % atomic.width != 0)
        return false;
    char *word = extent_address(extent, offset);
    const enum fault fault = unlikely(extent->is_guarded) ? guard_check_word(word, true) : FAULT_NONE;
    if (unlikely(fault != FAULT_NONE)) {
        target_ack_fault(grant->peer, request, fault);
        return true;
    }
    target_ack(grant->peer, request, MCAX_OK, region_atomic(word, atomic));
    return true;
}

bool target_on_atomic(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct atomic atomic;
    if (!read_atomic(&atomic, data, size))
        return false;
    const struct grant *grant = grant_for_request(peer, packet.a);
    if (!grant)
        target_ack(peer, packet.op, MCAX_REVOKED, 0);
    return !grant || apply_atomic(grant, packet.op, packet.b, atomic);
}

bool target_confirm(struct peer *peer, const struct confirmation *request)
{
    if (request->kind == CONFIRM_WITHDRAWAL) {
        target_ack(peer, request->request, MCAX_CANCELLED, 0);
        return true;
    }
    const struct grant *grant = check_puts(peer, request->request, request->grant);
    if (grant && request->kind == CONFIRM_PUT)
        target_ack(peer, request->request, MCAX_OK, 0);
    return !grant || request->kind == CONFIRM_PUT ||
           apply_atomic(grant, request->request, request->offset, request->atomic);
}

/* The poll that has delivered this also looks at the words that threads wait for. */
bool target_on_signal(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct confirmation signal = {CONFIRM_SIGNAL, packet.op, packet.a, .offset = packet.b};
    if (!read_atomic(&signal.atomic, data, size))
        return false;
    return (unlikely(peer_rma(peer)->staged_puts) && staged_puts_defer(peer, &signal)) || target_confirm(peer, &signal);
}

/* ---- Services ---- */

static struct service **list_of(const struct service *service)
{
    struct peer_rma *rma = peer_rma(service->op->peer);
    return service->is_put ? &rma->served_puts : &rma->served_gets;
}

static void count_service(const struct service *service, int change)
{
    if (service->is_run)
        peer_rma(service->op->peer)->served_runs += change;
    if (!service->is_put)
        context_count(service->op->mcax, COUNT_QUEUED_GETS, change);
}

static void release_service(struct op *op)
{
    if (op->gpu)
        gpu_buffer_release(op);
    if (op->has_hold)
        region_release(service_of(op)->region);
    op->has_hold = false;
}

static void describe_service(const struct op *op, struct op_description *description)
{
    description->name = service_of(op)->is_put ? "served put" : "served get";
    description->awaits = service_of(op)->is_put ? "the peer to send the bytes" : "the peer to take the bytes";
}

/* Whether a get may read the region outside the lock: in a GPU's copy, or to fault in the pages that the btl gathers.
 */
static bool gets_hold_region(const struct grant *grant)
{
    return grant->region->layout.has_gpu || (grant->region->layout.has_guarded && btl_has_gather(grant->peer));
}

struct op *service_create(const struct grant *grant, uint32_t request, bool is_put, bool is_run)
{
    static const struct op_type service_type = {
        .name = "answer", .describe = describe_service, .abandon = service_finish, .release = release_service};
    struct op *op = peer_adopt_op(grant->peer, op_create(grant->peer->mcax, &service_type));
    if (!op)
        return NULL;
    struct service *service = service_of(op);
    *service = (struct service){op, grant->id, grant->region, request, is_put, .is_run = is_run};
    op->has_hold = !is_put && gets_hold_region(grant);
    if (op->has_hold)
        region_hold(grant->region);
    DL_APPEND(*list_of(service), service);
    count_service(service, 1);
    return op;
}

void service_finish(struct op *op)
{
    struct service *service = service_of(op);
    struct service **list = list_of(service);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(*list, service);
    count_service(service, -1);
    op_finish(op);
}

const struct grant *service_check_grant(struct op *op)
{
    const struct grant *grant = grant_for_request(op->peer, service_of(op)->grant);
    if (grant)
        return grant;
    target_ack(op->peer, service_of(op)->request, MCAX_REVOKED, 0);
    service_finish(op);
    return NULL;
}

void target_end_holding_gets(const struct grant *grant)
{
    if (!peer_rma(grant->peer)->served_gets || !gets_hold_region(grant))
        return;
    struct service *service, *next;
    DL_FOREACH_SAFE(peer_rma(grant->peer)->served_gets, service, next) {
        if (service->grant == grant->id) {
            target_ack(grant->peer, service->request, MCAX_REVOKED, 0);
            service_finish(service->op);
        }
    }
}

void service_fail(struct op *op, const char *error)
{
    if (op->fault != FAULT_NONE)
        target_ack_fault(op->peer, service_of(op)->request, op->fault);
    else
        ack_gpu_failure(op->peer, service_of(op)->request, error);
    service_finish(op);
}

static void finish_services(struct service *list, uint32_t request)
{
    struct service *service, *next;
    DL_FOREACH_SAFE(list, service, next)
        if (service->request == request)
            service_finish(service->op);
}

/* All answers leave on lane 0, so this ACK comes after whatever has been sent or queued for the request. */
bool target_on_withdraw(struct peer *peer, struct packet packet)
{
    finish_services(peer_rma(peer)->served_gets, packet.op);
    finish_services(peer_rma(peer)->served_puts, packet.op);
    struct grant *grant = grant_for_request(peer, packet.a);
    if (grant)
        faulted_puts_take(grant, packet.op);
    const struct confirmation withdrawal = {CONFIRM_WITHDRAWAL, packet.op, .grant = packet.a};
    return staged_puts_defer(peer, &withdrawal) || target_confirm(peer, &withdrawal);
}

/* ---- Gets. A service answers each PACKET_GET, as the btl has room ---- */

struct get_reply {
    struct service service;
    uint64_t span_index; /* of the payload's current span, in the initiator's whole list */
    struct payload payload;
};
DEFINE_OP_STATE(get_reply_of, struct get_reply);

static bool emit_get_data(struct op *op)
{
    struct get_reply *reply = get_reply_of(op);
    const struct grant *grant = service_check_grant(op);
    if (!grant)
        return true;

    struct fragment fragment;
    mcax_status_t status = payload_peek(op, &reply->payload, PACK_BYTES, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        service_fail(op, mcax_last_error());
        return true;
    }
    fragment.gathered.owner = grant;
    const struct cursor before = reply->payload.next;
    const bool is_last = cursor_is_at_end(&fragment.after);
    const struct packet header = {PACKET_GET_DATA, is_last, reply->service.request, reply->span_index, before.offset};
    if (!payload_send(op, &reply->payload, header, &fragment))
        return false;
    target_count(grant, ACTIVITY_SERVED_GET, is_last, fragment.size);
    reply->span_index += fragment.after.span - before.span;
    if (is_last)
        service_finish(op);
    return true;
}

/* Copies the spans, which need not be aligned. NULL when out of memory. */
static struct op *create_get_reply(const struct grant *grant, struct packet packet, const void *spans, size_t count)
{
    const mcax_region_t *region = grant->region;
    struct op *op = service_create(grant, packet.op, false, false);
    if (!op)
        return NULL;
    op->owned = count > 1 ? malloc(count * sizeof(mcax_span_t)) : NULL;
    op->gpu = region->layout.has_gpu ? gpu_buffer_create(&region->ranges->gpu) : NULL;
    if ((count > 1 && !op->owned) || (region->layout.has_gpu && !op->gpu)) {
        service_finish(op);
        return NULL;
    }

    mcax_span_t only_span;
    const mcax_span_t *copy = memcpy(count > 1 ? op->owned : &only_span, spans, count * sizeof only_span);
    op->data = layout_extents(&region->layout)->base;
    op->is_windowed = packet.detail & WANTS_WINDOW;
    op->is_guarded = needs_guard(layout_extents(&region->layout), packet);
    get_reply_of(op)->span_index = packet.b;
    payload_init(&get_reply_of(op)->payload, copy, count, true);
    return op;
}

static bool region_allows_reading(const mcax_region_t *region, struct cursor spans)
{
    for (const mcax_span_t *span = spans.span; span < spans.end; span++)
        if (!region_allows(region, MCAX_READ, span->remote, span->size))
            return false;
    return region->layout.count == 1;
}

bool target_on_get(struct peer *peer, struct packet packet, const void *spans, size_t size)
{
    if (size == 0 || size % sizeof(mcax_span_t) != 0)
        return false;
    const struct grant *grant = grant_for_request(peer, packet.a);
    if (!grant) {
        target_ack(peer, packet.op, MCAX_REVOKED, 0);
        return true;
    }
    struct op *op = create_get_reply(grant, packet, spans, size / sizeof(mcax_span_t));
    if (!op) {
        peer_fail_no_memory(peer);
        return true;
    }
    if (!region_allows_reading(grant->region, get_reply_of(op)->payload.next)) {
        service_finish(op);
        return false;
    }
    sendq_push_interleaved(op, emit_get_data);
    return true;
}
