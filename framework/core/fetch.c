/* Brings in the bytes of a matched message: as they come, by pulling them, or straight from the sender's buffer. */
#include "core/match.h"
#include "core/transfer.h"
#include "mca/error.h"

#include <stdlib.h>

/* Owned by its operation. */
struct direct_read {
    mcax_btl_attachment_t attachment;
    mcax_span_t span;
    size_t ticket_size;
    _Alignas(uint64_t) char ticket[];
};

static uint64_t wanted_size(const struct op *op)
{
    return smaller(op->recv.sent_size, op->size);
}

struct op *fetch_create_filler(struct peer *peer, struct message *message)
{
    struct op *op = op_create(peer->mcax, &recv_type, peer);
    if (op) {
        op->data = message->data;
        op->size = message->size;
        op->recv = (struct recv_state){.message = message, .sent_size = message->size, .sender = message->sender};
        message->filler = op;
    }
    return op;
}

void fetch_abandon(struct op *op)
{
    if (op->transfer)
        return;
    if (!op->done)
        message_destroy(op->recv.message);
    op_fail_lost(op);
}

/* ---- In packets ---- */

static bool land(struct op *op, uint64_t total, const void *data, size_t size)
{
    if (size > total - op->moved)
        return false;
    size_t wanted = op->moved < op->size ? smaller(size, op->size - op->moved) : 0;
    if (total >= mcax_caches().share && !op->gpu && wanted > 0) {
        mcax_stream(op->data + op->moved, data, wanted, NULL);
        mcax_stream_end();
    } else if (wanted > 0) {
        fetch_store(op, op->moved, data, wanted);
    }
    op->moved += size;
    if (op->moved == total)
        recv_filled(op);
    return true;
}

void fetch_eager(struct op *op, const void *first_bytes, size_t size)
{
    op_enqueue(&op->peer->filling, op);
    land(op, op->recv.sent_size, first_bytes, size);
}

bool fetch_on_more(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op;
    DL_SEARCH_SCALAR(peer->filling, op, recv.sender, packet.op);
    return op && land(op, op->recv.sent_size, data, size);
}

/* A callback has no way to fail, so a message that the core fetches for one is lost with its connection. */
static void fail_fetch(struct op *op, mcax_status_t status, const char *reason)
{
    if (!op->done) {
        peer_fail(op->peer, status, "a message for a callback could not be fetched: %s", reason);
        return;
    }
    op_spoil(op, status, reason);
    recv_filled(op);
}

bool fetch_on_failed(struct peer *peer, struct packet packet)
{
    struct op *op = op_find(peer, packet.op, &recv_type);
    if (!op || !op->recv.is_pulling)
        return false;
    op->recv.is_pulling = false;
    if (-packet.detail == MCAX_UNSUPPORTED)
        fail_fetch(op, MCAX_UNSUPPORTED, "the sender's require_direct refuses to stage the message through the host");
    else
        fail_fetch(op, MCAX_SYSTEM, "the sender's GPU failed to read the message");
    return true;
}

/* A small message from the host is copied from a btl's buffer whichever way it comes. */
static bool would_be_staged(const struct op *op)
{
    return (op->recv.offer & OFFER_IS_GPU) || (op->gpu && op->recv.sent_size > op->peer->connection.eager_limit);
}

/* `obstacle` is NULL, or why GPU memory could not be read directly. */
static void pull(struct op *op, const char *obstacle)
{
    if (unlikely(op->mcax->config.require_direct) && op->done && would_be_staged(op)) {
        outbox_reply(op->peer, (struct packet){PACKET_RECEIVED, -MCAX_UNSUPPORTED, .op = op->recv.sender});
        fail_fetch(op, MCAX_UNSUPPORTED, "require_direct refuses to stage the message through the host");
        return;
    }
    if (unlikely(op->gpu || op->recv.offer & OFFER_IS_GPU) && would_be_staged(op))
        gpu_log_staging(op->mcax, op->peer,
                        obstacle ? obstacle
                        : op->recv.offer & OFFER_IS_GPU
                            ? "the sender cannot share its buffer; its log says why"
                            : "the sender's buffer is host memory that this process cannot map");
    op->recv.is_pulling = true;
    outbox_reply(op->peer,
                 (struct packet){.type = PACKET_PULL, .op = op->recv.sender, .a = op->id, .b = wanted_size(op)});
}

bool fetch_on_payload(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = op_find(peer, packet.op, &recv_type);
    return op && op->recv.is_pulling && land(op, wanted_size(op), data, size);
}

/* ---- Directly ---- */

static void acknowledge(struct op *op)
{
    outbox_reply(op->peer, (struct packet){.type = PACKET_RECEIVED, .op = op->recv.sender});
    recv_filled(op);
}

/* A sender that is not lost keeps its buffer until it hears from us, so what was read is what was offered. */
static void read_ended(struct op *op, mcax_status_t status, const char *error)
{

    peer_detach(op->peer, &((struct direct_read *)op->owned)->attachment);
    if (peer_is_lost(op->peer))
        fetch_abandon(op);
    else if (status == MCAX_OK)
        acknowledge(op);
    else
        pull(op, status == MCAX_UNSUPPORTED || status == MCAX_UNREACHABLE ? NULL : error);
}

static void read_directly(struct op *op)
{
    struct direct_read *read = op->owned;

    read->span = (mcax_span_t){.size = wanted_size(op)};
    char *kept = op->recv.offer & OFFER_IS_GPU ? mca_error_keep() : NULL;
    bool is_attached = peer_attach(op->peer, read->ticket, read->ticket_size, op->recv.sent_size, &read->attachment);
    if (!is_attached)
        pull(op, kept ? mcax_last_error() : NULL);
    mca_error_restore(kept);
    if (!is_attached)
        return;
    const mcax_transfer_t request = {.base = op->data, .spans = &read->span, .count = 1, .bytes = read->span.size};
    transfer_start(op, &read->attachment, &request, read_ended);
}

void fetch_offered(struct op *op, uint8_t offer, const void *ticket, size_t ticket_size)
{
    op->recv.offer = offer;
    if (wanted_size(op) == 0) {
        acknowledge(op);
        return;
    }
    struct direct_read *read = offer & OFFER_IS_EXPOSED ? malloc(sizeof *read + ticket_size) : NULL;
    if (!read) {
        pull(op, NULL);
        return;
    }
    read->ticket_size = ticket_size;
    copy_bytes(read->ticket, ticket, ticket_size);
    op->owned = read;
    op_soon(op, read_directly);
}
