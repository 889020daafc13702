/* The owner performs what holders ask for in packets. It checks each one under the lock, and so can revoke alone. */
#include "core/gpu.h"
#include "core/region.h"
#include "core/word.h"

#include <stdlib.h>

/* NULL once it is revoked. */
static struct hold *live_hold(struct peer *peer, uint64_t hold_id)
{
    peer->mcax->service.has_served = true;
    struct hold *hold = table_find(&peer->mcax->holds, hold_id);
    return hold && hold->peer == peer && !hold->region->is_revoked ? hold : NULL;
}

static const mcax_region_t *held_region(struct peer *peer, uint64_t hold_id)
{
    const struct hold *hold = live_hold(peer, hold_id);
    return hold ? hold->region : NULL;
}

/* A holder checks before it sends, so what fails here is no request of ours. */
static bool allows(const mcax_region_t *region, unsigned access, uint64_t offset, uint64_t size)
{
    return (region->access & access) == access && size > 0 && fits(offset, size, region->size);
}

static void answer(struct peer *peer, uint32_t op, mcax_status_t status, uint64_t old)
{
    outbox_reply(peer, (struct packet){.type = PACKET_DONE, .detail = (uint16_t)-status, .op = op, .a = old});
}

static void answer_gpu_failure(struct peer *peer, uint32_t op, const char *reason)
{
    mcax_log(peer->mcax->instance, MCAX_LOG_WARNING, "%s: cannot serve GPU memory: %s", peer_name(peer).text, reason);
    answer(peer, op, MCAX_SYSTEM, 0);
}

/* A revocation and a failed write are for good, so the last packet's status speaks for those before it. */
static void answer_put(struct peer *peer, uint32_t op, const struct hold *hold)
{
    if (hold && unlikely(hold->region->gpu.queue))
        stage_finish_writes(peer->mcax);
    if (hold && unlikely(hold->has_failed))
        answer_gpu_failure(peer, op, stage_failure(peer->mcax));
    else
        answer(peer, op, hold ? MCAX_OK : MCAX_REVOKED, 0);
}

bool serve_put(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct hold *hold = live_hold(peer, packet.a);
    const mcax_region_t *region = hold ? hold->region : NULL;
    if (region && !allows(region, MCAX_WRITE, packet.b, size))
        return false;
    if (region && unlikely(region->gpu.queue))
        stage_write(peer->mcax, region->gpu.queue, &hold->has_failed, region->base + packet.b, data, size);
    else if (region)
        region_store(region->base + packet.b, data, size);
    if (packet.detail)
        answer_put(peer, packet.op, hold);
    return true;
}

static bool unpack(struct hold *hold, const char *list, size_t count, const char *bytes, size_t size)
{
    enum { SPANS_AT_ONCE = 128 };
    const mcax_region_t *region = hold->region;
    const struct side side = {region->base, .is_remote = true};
    mcax_span_t spans[SPANS_AT_ONCE];
    for (size_t first = 0; first < count; first += SPANS_AT_ONCE) {
        size_t batch = smaller(count - first, SPANS_AT_ONCE), taken = 0;
        for (size_t i = 0; i < batch; i++) {
            struct piece piece;
            memcpy(&piece, list + (first + i) * sizeof piece, sizeof piece);
            if (!allows(region, MCAX_WRITE, piece.offset, piece.size) || piece.size > size - taken)
                return false;
            spans[i] = (mcax_span_t){.remote = piece.offset, .size = piece.size};
            taken += piece.size;
        }
        struct cursor cursor = {spans, spans + batch, 0};
        if (region->gpu.queue)
            stage_scatter(region->mcax, region->gpu.queue, &hold->has_failed, cursor, side, bytes, taken);
        else
            cursor_scatter(&cursor, side, bytes, taken);
        bytes += taken;
        size -= taken;
    }
    return size == 0;
}

bool serve_putv(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (packet.b > size / sizeof(struct piece))
        return false;
    size_t list_size = packet.b * sizeof(struct piece);
    struct hold *hold = live_hold(peer, packet.a);
    if (hold && size > 0 && !unpack(hold, data, packet.b, (const char *)data + list_size, size - list_size))
        return false;
    if (packet.detail)
        answer_put(peer, packet.op, hold);
    return true;
}

bool serve_atomic(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct atomic atomic;
    if (size != sizeof atomic)
        return false;
    memcpy(&atomic, data, sizeof atomic);
    if (atomic.width != 4 && atomic.width != 8)
        return false;

    const mcax_region_t *region = held_region(peer, packet.a);
    if (region && (region->gpu.queue || !allows(region, MCAX_READ | MCAX_WRITE, packet.b, atomic.width) ||
                   (uintptr_t)(region->base + packet.b) % atomic.width != 0))
        return false;
    answer(peer, packet.op, region ? MCAX_OK : MCAX_REVOKED,
           region ? region_atomic(region->base + packet.b, atomic) : 0);
    return true;
}

/* Gives the next packet's data and moves on, or returns NULL if there is no room for it. */
static const char *next_bytes(struct op *op, struct cursor *next, struct side side, uint64_t *word, size_t *size)
{
    struct peer *peer = op->peer;
    if (cursor_is_worth_packing(next, outbox_room(peer))) {
        *size = cursor_measure(*next, outbox_room(peer), 0, &(size_t){0});
        char *packed = outbox_reserve(peer, op->lane, *size);
        if (packed)
            cursor_gather(next, side, packed, *size);
        return packed;
    }
    const char *data = cursor_address(next, side);
    *size = smaller(cursor_left_in_span(next), peer->connection.max_send_size);
    cursor_step(next, *size);
    if (*size > sizeof *word)
        return data;
    region_load(word, data, *size);
    return (const char *)word;
}

/* The same for GPU memory, but NULL is a failure. */
static const char *next_staged_bytes(struct op *op, struct cursor *next, struct side side, size_t *size)
{
    *size = op->peer->connection.max_send_size;
    const char *data = stage_peek(op->mcax, op->gpu, *next, side, size);
    for (size_t left = data ? *size : 0, part; left > 0; left -= part) {
        part = smaller(left, cursor_left_in_span(next));
        cursor_step(next, part);
    }
    return data;
}

static bool emit_got(struct op *op)
{
    struct serve_state *serve = &op->serve;
    const mcax_region_t *region = held_region(op->peer, serve->hold);
    if (!region) {
        answer(op->peer, serve->get, MCAX_REVOKED, 0);
        op_succeed(op);
        return true;
    }

    struct cursor next = serve->next;
    uint64_t word;
    size_t size;
    const struct side side = {region->base, .is_remote = true};
    const char *data = op->gpu ? next_staged_bytes(op, &next, side, &size) : next_bytes(op, &next, side, &word, &size);
    if (unlikely(op->gpu) && !data) {
        answer_gpu_failure(op->peer, serve->get, mcax_last_error());
        op_succeed(op);
        return true;
    }
    const struct packet got = {PACKET_GOT, cursor_is_at_end(&next), serve->get, serve->index, serve->next.offset};
    if (!data || !outbox_emit(op->peer, op->lane, got, data, size))
        return false;
    if (unlikely(op->gpu))
        stage_consume(op->gpu, size);
    serve->index += next.span - serve->next.span;
    serve->next = next;
    if (cursor_is_at_end(&next))
        op_succeed(op);
    return true;
}

static bool allows_reading(const mcax_region_t *region, struct cursor cursor)
{
    for (const mcax_span_t *span = cursor.span; span < cursor.end; span++)
        if (!allows(region, MCAX_READ, span->remote, span->size))
            return false;
    return true;
}

bool serve_get(struct peer *peer, struct packet packet, const void *spans, size_t size)
{
    static const struct op_type serve_type = {.abandon = op_succeed};
    size_t count = size / sizeof(mcax_span_t);
    if (count == 0 || size % sizeof(mcax_span_t) != 0)
        return false;
    mcax_span_t *copy = count > 1 ? malloc(size) : NULL;
    struct op *op = copy || count == 1 ? op_create(peer->mcax, &serve_type, peer) : NULL;
    if (!op) {
        free(copy);
        peer_fail_memory(peer);
        return true;
    }
    op->owned = copy;
    op->serve = (struct serve_state){.hold = packet.a, .get = packet.op, .index = packet.b};
    const mcax_span_t *first = memcpy(copy ? copy : &op->serve.only_span, spans, size);
    op->serve.next = (struct cursor){first, first + count, 0};
    const mcax_region_t *region = held_region(peer, packet.a);
    if (region && !allows_reading(region, op->serve.next)) {
        op_succeed(op);
        return false;
    }
    if (region && region->gpu.queue && !(op->gpu = gpu_buffer_create(&region->gpu))) {
        op_succeed(op);
        peer_fail_memory(peer);
        return true;
    }
    outbox_stream(op, emit_got);
    return true;
}
