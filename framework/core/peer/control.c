/* Receiving and sending frames. */
#include "core/peer/control.h"

#include "core/dispatch.h"
#include "core/peer/btl_glue.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/heartbeat.h"
#include "core/peer/state.h"

#include <stdlib.h>

enum { FRAMES_AT_ONCE = 64, MAX_REASON = 1000 };

/* ---- Receiving ---- */

static void handle_frame(struct peer *peer, struct frame *frame)
{
    uint64_t packets_sent;
    if (frame->type == FRAME_HEARTBEAT) {
        if (!heartbeat_on_frame(peer, frame))
            peer_fail_protocol(peer);
    } else if (frame->type == FRAME_REASON) {
        free(peer->teardown.their_reason);
        peer->teardown.their_reason = frame->size > 0 ? strndup(frame->body, smaller(frame->size, MAX_REASON)) : NULL;
    } else if (frame->type == FRAME_BLOB) {
        if (peer->transport.btl && frame->argument == peer->btl_index) /* else that btl has been given up */
            btl_deliver_blob(peer, frame);
    } else if (frame->type >= FRAME_SOCKET_REQUEST && frame->type <= FRAME_SOCKET_FAILURE) {
        if (peer->transport.btl && frame->argument == peer->btl_index && !data_socket_on_frame(peer, frame))
            peer_fail_protocol(peer);
    } else if (peer->state < PEER_READY) {
        handshake_on_frame(peer, frame);
    } else if (frame->type == FRAME_CLOSE && frame_read_word(frame, &packets_sent)) {
        peer_on_close(peer, packets_sent);
    } else if (frame->type == FRAME_BTL_RESULT) {
        return; /* a packet overtook it, and has made the peer ready already */
    } else if (peer_can_receive(peer) && !dispatch_frame(peer, frame)) {
        peer_fail_protocol(peer);
    }
}

void control_drop_link(struct peer *peer)
{
    timer_clear(progress_loop(peer->mcax), &peer->liveness.timer);
    link_destroy(peer->link);
    peer->link = NULL;
}

/* Handles one frame or the hang-up. Returns false if neither has arrived. */
static bool receive_frame(struct peer *peer)
{
    struct frame frame;
    mcax_status_t status = peer->link ? link_receive(peer->link, &frame) : MCAX_BUSY;
    if (status == MCAX_OK) {
        peer->liveness.last_frame_at = peer->link->is_tcp ? clock_now() : 0;
        handle_frame(peer, &frame);
        frame_release(&frame);
    } else if (status != MCAX_BUSY) {
        peer->teardown.link_error = peer->link->error;
        control_drop_link(peer);
        peer_on_link_down(peer);
    }
    return status != MCAX_BUSY;
}

void control_receive_last_words(struct peer *peer)
{
    for (int i = 0; i < FRAMES_AT_ONCE && receive_frame(peer); i++)
        continue;
}

/* Deferred work runs before each frame, since a frame's handler counts on the effects of the frames before it. */
void control_receive(void *arg)
{
    struct peer *peer = arg;
    peer_retain(peer);
    progress_run_deferred(peer->mcax);
    for (int i = 0; i < FRAMES_AT_ONCE && receive_frame(peer); i++)
        progress_run_deferred(peer->mcax);
    /* The link also calls this when its output has drained, which a long reply and the teardown's CLOSE wait for. */
    if (!peer_is_lost(peer))
        dispatch_link_drained(peer);
    else if (peer->state != PEER_GONE)
        peer_schedule(peer);
    peer_release(peer);
}

/* ---- Sending ---- */

DEFINE_OP_STATE(own_frame_type, uint8_t);

static void receive_own_frame(struct op *op)
{
    handle_frame(op->peer, &(struct frame){*own_frame_type(op), 0, (uint16_t)op->size, op->owned, -1});
    op_finish(op);
}

/*
 * A context's frames to itself pass through the ready queue, as operations. They need no `abandon` hook, because that
 * queue is emptied before a peer's teardown can go on. Returns false when out of memory.
 */
static bool send_to_self(struct peer *peer, enum frame_type type, const void *body, size_t size)
{
    static const struct op_type loopback_type = {0};
    void *copy = malloc(size + 1);
    struct op *op = copy ? peer_adopt_op(peer, op_create(peer->mcax, &loopback_type)) : NULL;
    if (!op) {
        free(copy);
        return false;
    }
    *own_frame_type(op) = type;
    op->owned = size ? memcpy(copy, body, size) : copy;
    op->size = size;
    op_defer(op, receive_own_frame);
    return true;
}

void control_send(struct peer *peer, enum frame_type type, const void *body, size_t size)
{
    const struct frame frame = {type, peer->btl_index, (uint16_t)size, body, -1};
    if (peer->is_self ? send_to_self(peer, type, body, size) : !peer->link || link_send(peer->link, &frame) == MCAX_OK)
        return;
    peer_fail_no_memory(peer);
    if (type == FRAME_CLOSE) /* the peer has to learn of the end somehow, and a hang-up needs no memory */
        control_drop_link(peer);
}

bool control_send_fd(struct peer *peer, enum frame_type type, int fd)
{
    return peer->link && link_send(peer->link, &(struct frame){type, peer->btl_index, .fd = fd}) == MCAX_OK;
}

void control_send_reason(struct peer *peer)
{
    if (!peer->link || !peer->link->on_event.ready || peer->teardown.has_sent_reason || peer->teardown.their_reason)
        return;
    peer->teardown.has_sent_reason = true;
    const char *reason = peer_reason(peer);
    link_send(peer->link, &(struct frame){FRAME_REASON, 0, (uint16_t)strnlen(reason, MAX_REASON), reason, -1});
}

void control_cut_link(struct peer *peer)
{
    control_send_reason(peer);
    control_drop_link(peer);
}
