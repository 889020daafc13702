/* The owner performs what holders ask for in packets. It checks each one under the lock, and so can revoke alone. */
#include "core/region.h"
#include "core/word.h"

#include <stdlib.h>

static mcax_status_t locate(struct peer *peer, uint64_t hold_id, unsigned access, uint64_t offset, uint64_t size,
                            char **memory)
{
    peer->mcax->service.has_served = true;
    const struct hold *hold = table_find(&peer->mcax->holds, hold_id);
    if (!hold || hold->peer != peer || hold->region->is_revoked)
        return MCAX_REVOKED;
    if ((hold->region->access & access) != access || size == 0 || !fits(offset, size, hold->region->size))
        return MCAX_DENIED;
    *memory = hold->region->base + offset;
    return MCAX_OK;
}

static struct packet answer(uint32_t op, mcax_status_t status, uint64_t old)
{
    return (struct packet){.type = PACKET_DONE, .detail = (uint16_t)-status, .op = op, .a = old};
}

/* A revocation is for good, so the last packet's status speaks for those before it. */
bool serve_put(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    char *memory;
    mcax_status_t status = locate(peer, packet.a, MCAX_WRITE, packet.b, size, &memory);
    if (status == MCAX_OK)
        region_store(memory, data, size);
    if (packet.detail)
        outbox_reply(peer, answer(packet.op, status, 0));
    return status != MCAX_DENIED; /* a holder checks before it sends */
}

bool serve_atomic(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct atomic atomic;
    if (size != sizeof atomic)
        return false;
    memcpy(&atomic, data, sizeof atomic);
    if (atomic.width != 4 && atomic.width != 8)
        return false;

    char *memory;
    mcax_status_t status = locate(peer, packet.a, MCAX_READ | MCAX_WRITE, packet.b, atomic.width, &memory);
    if (status == MCAX_OK && (uintptr_t)memory % atomic.width != 0)
        return false;
    outbox_reply(peer, answer(packet.op, status, status == MCAX_OK ? region_atomic(memory, atomic) : 0));
    return true;
}

static bool emit_got(struct op *op)
{
    struct serve_state *serve = &op->serve;
    const mcax_span_t *span = serve->span;
    char *memory;
    mcax_status_t status = locate(op->peer, serve->hold, MCAX_READ, span->remote, span->size, &memory);
    if (status != MCAX_OK) {
        outbox_reply(op->peer, answer(serve->get, status, 0));
        op_succeed(op);
        return true;
    }

    size_t size = smaller(span->size - op->moved, op->peer->connection.max_send_size);
    bool ends_span = op->moved + size == span->size, is_last = ends_span && span + 1 == serve->end;
    const void *data = memory + op->moved;
    uint64_t word;
    if (size <= sizeof word) {
        region_load(&word, data, size);
        data = &word;
    }
    const struct packet got = {.type = PACKET_GOT, .detail = is_last, .op = serve->get, .a = span->local + op->moved};
    if (!outbox_emit(op->peer, op->lane, got, data, size))
        return false;
    op->moved = ends_span ? 0 : op->moved + size;
    serve->span += ends_span;
    if (is_last)
        op_succeed(op);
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
    op->serve = (struct serve_state){.hold = packet.a, .get = packet.op};
    op->serve.span = memcpy(copy ? copy : &op->serve.only_span, spans, size);
    op->serve.end = op->serve.span + count;
    outbox_stream(op, emit_got);
    return true;
}
