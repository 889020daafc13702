/* Frames to and from a peer. */
#include "core/peer.h"
#include "core/region.h"
#include "core/remote.h"

#include <stdlib.h>

enum { FRAMES_AT_ONCE = 64, BEATS_PER_TIMEOUT = 4 };

static bool take_word(const struct frame *frame, uint64_t *word)
{
    if (frame->size == sizeof *word)
        memcpy(word, frame->body, sizeof *word);
    return frame->size == sizeof *word;
}

/* Returns whether the frame made sense. */
static bool hear_while_ready(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (frame->type == FRAME_ATTACH && frame->size == sizeof(struct attach_request))
        region_on_attach(peer, frame->body);
    else if (frame->type == FRAME_ATTACHED && frame->size >= offsetof(struct attach_reply, ticket))
        remote_on_attached(peer, frame->body, frame->size - offsetof(struct attach_reply, ticket));
    else if (frame->type == FRAME_REVOKE && take_word(frame, &id))
        remote_on_revoke(peer, id);
    else if (frame->type == FRAME_EVICT && frame->size == sizeof(struct eviction))
        loan_on_evict(peer, frame->body);
    else if (frame->type == FRAME_DETACH && take_word(frame, &id))
        region_on_detach(peer, id);
    else
        return frame->type == FRAME_VERDICT; /* one that a packet has overtaken */
    return true;
}

static void hear_blob(struct peer *peer, struct frame *frame)
{
    if (peer->btl->ops->blob) {
        peer->btl->ops->blob(peer->connection.endpoint, frame->body, frame->size, frame->fd);
        return;
    }
    free(peer->blob);
    peer->blob = (void *)frame->body;
    peer->blob_size = frame->size;
    frame->body = NULL;
}

size_t mcax_btl_take_blob(mcax_btl_peer_t *peer, void *data, size_t capacity)
{
    struct peer *from = peer_from_btl(peer);
    size_t size = from->blob ? from->blob_size : 0;
    copy_bytes(data, from->blob, smaller(size, capacity));
    free(from->blob);
    from->blob = NULL;
    return size;
}

static void hear(struct peer *peer, struct frame *frame)
{
    if (frame->type == FRAME_HEARTBEAT)
        return;
    if (frame->type == FRAME_BLOB) {
        if (peer->btl && frame->argument == peer->btl_rank)
            hear_blob(peer, frame);
    } else if (peer->state < PEER_READY) {
        handshake_hear(peer, frame);
    } else if (frame->type == FRAME_GOODBYE && take_word(frame, &peer->packets_promised)) {
        peer->heard_goodbye = true;
        peer_touch(peer);
    } else if (peer->state == PEER_READY && !hear_while_ready(peer, frame)) {
        peer_fail_protocol(peer);
    }
}

void control_drop_link(struct peer *peer)
{
    timer_clear(&peer->mcax->loop, &peer->heartbeat);
    link_destroy(peer->link);
    peer->link = NULL;
}

void control_listen(void *arg)
{
    struct peer *peer = arg;
    peer->references++;
    engine_settle(peer->mcax);
    for (int i = 0; i < FRAMES_AT_ONCE && peer->link; i++) {
        struct frame frame;
        mcax_status_t status = link_receive(peer->link, &frame);
        if (status == MCAX_BUSY)
            break;
        if (status == MCAX_OK) {
            peer->heard_at = peer->link->is_tcp ? clock_now() : 0;
            hear(peer, &frame);
            frame_release(&frame);
        } else {
            control_drop_link(peer);
            if (peer->state < PEER_READY)
                handshake_hung_up(peer);
            peer_touch(peer);
        }
        engine_settle(peer->mcax); /* the next frame may count on it */
    }
    if (peer->state == PEER_LEAVING) /* it may be waiting for its goodbye to drain */
        peer_touch(peer);
    peer_release(peer);
}

/* ---- Silence ---- */

static void set_heartbeat(struct peer *peer, int64_t now)
{
    int64_t patience_left = peer->mcax->config.peer_timeout - (now - peer->heard_at);
    timer_set(&peer->mcax->loop, &peer->heartbeat, (int64_t)smaller(peer->beat_interval, patience_left));
}

static void beat(void *arg)
{
    struct peer *peer = arg;
    mcax_t *mcax = peer->mcax;
    int64_t now = clock_now();
    peer->references++;
    control_listen(peer); /* this process may be the one that was away */
    if (peer->link && now - peer->heard_at >= mcax->config.peer_timeout) {
        if (peer->state == PEER_READY)
            peer_drain(peer);
        peer_fail(
            peer, MCAX_UNREACHABLE,
            "the peer has been silent for peer_timeout (%g s): its machine or the network is down, or it is stopped",
            (double)mcax->config.peer_timeout / (double)SECOND);
        control_drop_link(peer);
    } else if (peer->link) {
        if (link_is_drained(peer->link))
            control_send(peer, FRAME_HEARTBEAT, NULL, 0);
        set_heartbeat(peer, now);
    }
    peer_release(peer);
}

void control_start_heartbeat(struct peer *peer, int64_t their_timeout)
{
    peer->beat_interval = (their_timeout > MILLISECOND ? their_timeout : MILLISECOND) / BEATS_PER_TIMEOUT;
    peer->heard_at = clock_now();
    peer->heartbeat = (struct timer){.fire = beat, .arg = peer};
    set_heartbeat(peer, peer->heard_at);
}

/* ---- Sending. A context's frames to itself pass through the ready queue, which is empty before any peer goes ---- */

static const struct op_type loopback_type = {0};

static void hear_own_frame(struct op *op)
{
    hear(op->peer, &(struct frame){op->frame_type, 0, (uint16_t)op->size, op->owned, -1});
    op_succeed(op);
}

static bool loop_back(struct peer *peer, enum frame_type type, const void *body, size_t size)
{
    void *copy = malloc(size + 1);
    struct op *op = copy ? op_create(peer->mcax, &loopback_type, peer) : NULL;
    if (!op) {
        free(copy);
        return false;
    }
    op->frame_type = type;
    op->owned = size ? memcpy(copy, body, size) : copy;
    op->size = size;
    op_soon(op, hear_own_frame);
    return true;
}

void control_send(struct peer *peer, enum frame_type type, const void *body, size_t size)
{
    const struct frame frame = {type, peer->btl_rank, (uint16_t)size, body, -1};
    if (peer->is_self ? loop_back(peer, type, body, size) : !peer->link || link_send(peer->link, &frame) == MCAX_OK)
        return;
    peer_fail_memory(peer);
    if (type == FRAME_GOODBYE) /* a hang-up needs no memory */
        control_drop_link(peer);
}

mcax_status_t mcax_btl_send_blob(mcax_btl_peer_t *peer, const void *data, size_t size, int fd)
{
    struct link *link = peer_from_btl(peer)->link;
    if (size > MCAX_BTL_MAX_BLOB)
        return mcax_fail(MCAX_INVALID, "a blob of %zu bytes is over MCAX_BTL_MAX_BLOB; send it in parts", size);
    return link ? link_send(link, &(struct frame){FRAME_BLOB, peer_from_btl(peer)->btl_rank, (uint16_t)size, data, fd})
                : MCAX_OK;
}
