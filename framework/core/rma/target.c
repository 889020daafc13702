/*
 * The target performs what an initiator asks for in packets. It checks each packet against its grant, and touches the
 * region, with the lock held. So on this path a revocation takes effect at once, with no help from the initiator.
 */
#include "core/rma/target.h"

#include "core/mem/payload.h"
#include "core/peer/send_queue.h"
#include "core/peer/state.h"
#include "core/progress/progress_thread.h"

#include <stdlib.h>

/* The grant that a request names, or NULL if it has been revoked. */
static struct grant *grant_for_request(struct peer *peer, uint64_t id)
{
    struct grant *grant = table_find(&rma_of(peer->mcax)->grants, id);
    return grant && grant->peer == peer && !grant->region->is_revoked ? grant : NULL;
}

/* An initiator checks the same before it sends, so a request that fails here breaks the protocol. */
static bool region_allows(const mcax_region_t *region, unsigned access, uint64_t offset, uint64_t size)
{
    return (region->access & access) == access && size > 0 && fits(offset, size, region->size);
}

static void send_ack(struct peer *peer, uint32_t op, mcax_status_t status, uint64_t old_value)
{
    sendq_reply(peer, (struct packet){.type = PACKET_ACK, .detail = (uint16_t)-status, .op = op, .a = old_value});
}

/* An ACK has no room for a message, so the reason goes to this process's log. */
static void ack_gpu_failure(struct peer *peer, uint32_t op, const char *error)
{
    mcax_log(peer->mcax->instance, MCAX_LOG_WARNING, "%s: cannot serve GPU memory: %s", peer_name(peer).text, error);
    send_ack(peer, op, MCAX_SYSTEM, 0);
}

/* ---- Puts ---- */

static void store_in_region(struct grant *grant, const mcax_span_t *spans, size_t count, const char *data, size_t size)
{
    const mcax_region_t *region = grant->region;
    const struct sink sink = {{region->base, .is_remote = true}, region->gpu.queue, &grant->has_failed};
    payload_store(region->mcax, sink, (struct cursor){spans, spans + count, 0}, data, size);
}

/* Only a put's last packet is answered. A revocation or a failed write is permanent, so that speaks for them all. */
static void ack_put(struct peer *peer, uint32_t op, const struct grant *grant)
{
    if (grant && unlikely(grant->region->gpu.queue))
        staging_finish_writes(peer->mcax);
    if (grant && unlikely(grant->has_failed))
        ack_gpu_failure(peer, op, staging_write_error(peer->mcax));
    else
        send_ack(peer, op, grant ? MCAX_OK : MCAX_REVOKED, 0);
}

bool target_on_put(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct grant *grant = grant_for_request(peer, packet.a);
    if (grant && !region_allows(grant->region, MCAX_WRITE, packet.b, size))
        return false;
    if (grant)
        store_in_region(grant, &(mcax_span_t){.remote = packet.b, .size = size}, 1, data, size);
    if (packet.detail)
        ack_put(peer, packet.op, grant);
    else
        lease_keep_short(peer->mcax); /* more of it is on the way */
    return true;
}

/* Stores `size` bytes at the `count` entries in `list`. Returns false if the two do not agree, or break the bounds. */
static bool store_putv_entries(struct grant *grant, const char *list, size_t count, const char *bytes, size_t size)
{
    enum { SPANS_AT_ONCE = 128 };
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
        store_in_region(grant, spans, batch, bytes, batch_size);
        bytes += batch_size;
        size -= batch_size;
    }
    return size == 0;
}

bool target_on_putv(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (packet.b > size / sizeof(struct putv_entry))
        return false;
    size_t list_size = packet.b * sizeof(struct putv_entry);
    struct grant *grant = grant_for_request(peer, packet.a);
    if (grant && size > 0 &&
        !store_putv_entries(grant, data, packet.b, (const char *)data + list_size, size - list_size))
        return false;
    if (packet.detail)
        ack_put(peer, packet.op, grant);
    else
        lease_keep_short(peer->mcax); /* more of it is on the way */
    return true;
}

/* ---- Atomics ---- */

bool target_on_atomic(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct atomic atomic;
    if (size != sizeof atomic)
        return false;
    memcpy(&atomic, data, sizeof atomic);
    if (atomic.width != 4 && atomic.width != 8)
        return false;

    const struct grant *grant = grant_for_request(peer, packet.a);
    if (!grant) {
        send_ack(peer, packet.op, MCAX_REVOKED, 0);
        return true;
    }
    const mcax_region_t *region = grant->region;
    if (region->gpu.queue || !region_allows(region, MCAX_READ | MCAX_WRITE, packet.b, atomic.width) ||
        (uintptr_t)(region->base + packet.b) % atomic.width != 0)
        return false;
    send_ack(peer, packet.op, MCAX_OK, region_atomic(region->base + packet.b, atomic));
    return true;
}

/* ---- Gets. An internal operation answers each PACKET_GET, as the btl has room ---- */

struct get_reply {
    uint64_t grant;
    uint32_t get_id;
    uint64_t span_index; /* of the payload's current span, in the initiator's whole list */
    struct payload payload;
};
DEFINE_OP_STATE(get_reply_of, struct get_reply);

static void finish_get_reply(struct op *op)
{
    context_count(op->mcax, COUNT_QUEUED_GETS, -1);
    op_finish(op);
}

/* The grant is looked up for each packet, because the region may be deregistered and freed between two. */
static bool emit_get_data(struct op *op)
{
    struct get_reply *reply = get_reply_of(op);
    if (!grant_for_request(op->peer, reply->grant)) {
        send_ack(op->peer, reply->get_id, MCAX_REVOKED, 0);
        finish_get_reply(op);
        return true;
    }

    struct fragment fragment;
    mcax_status_t status = payload_peek(op, &reply->payload, PACK_BYTES, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        ack_gpu_failure(op->peer, reply->get_id, mcax_last_error());
        finish_get_reply(op);
        return true;
    }
    const struct cursor before = reply->payload.next;
    const bool is_last = cursor_is_at_end(&fragment.after);
    const struct packet header = {PACKET_GET_DATA, is_last, reply->get_id, reply->span_index, before.offset};
    if (!payload_send(op, &reply->payload, header, &fragment))
        return false;
    reply->span_index += fragment.after.span - before.span;
    if (is_last)
        finish_get_reply(op);
    return true;
}

/* Copies the spans, which need not be aligned. NULL when out of memory. */
static struct op *create_get_reply(const struct grant *grant, struct packet packet, const void *spans, size_t count)
{
    static const struct op_type get_reply_type = {.abandon = finish_get_reply, .release = gpu_buffer_release};
    const mcax_region_t *region = grant->region;
    struct op *op = peer_adopt_op(grant->peer, op_create(region->mcax, &get_reply_type));
    if (!op)
        return NULL;
    context_count(op->mcax, COUNT_QUEUED_GETS, 1);
    op->owned = count > 1 ? malloc(count * sizeof(mcax_span_t)) : NULL;
    op->gpu = region->gpu.queue ? gpu_buffer_create(&region->gpu) : NULL;
    if ((count > 1 && !op->owned) || (region->gpu.queue && !op->gpu)) {
        finish_get_reply(op);
        return NULL;
    }

    mcax_span_t only_span;
    const mcax_span_t *copy = memcpy(count > 1 ? op->owned : &only_span, spans, count * sizeof only_span);
    op->data = region->base;
    *get_reply_of(op) = (struct get_reply){.grant = grant->id, .get_id = packet.op, .span_index = packet.b};
    payload_init(&get_reply_of(op)->payload, copy, count, true);
    return op;
}

static bool region_allows_reading(const mcax_region_t *region, struct cursor spans)
{
    for (const mcax_span_t *span = spans.span; span < spans.end; span++)
        if (!region_allows(region, MCAX_READ, span->remote, span->size))
            return false;
    return true;
}

bool target_on_get(struct peer *peer, struct packet packet, const void *spans, size_t size)
{
    if (size == 0 || size % sizeof(mcax_span_t) != 0)
        return false;
    const struct grant *grant = grant_for_request(peer, packet.a);
    if (!grant) {
        send_ack(peer, packet.op, MCAX_REVOKED, 0);
        return true;
    }
    struct op *op = create_get_reply(grant, packet, spans, size / sizeof(mcax_span_t));
    if (!op) {
        peer_fail_no_memory(peer);
        return true;
    }
    if (!region_allows_reading(grant->region, get_reply_of(op)->payload.next)) {
        finish_get_reply(op);
        return false;
    }
    sendq_push_interleaved(op, emit_get_data);
    return true;
}
