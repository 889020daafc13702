/* Pairs messages with receives, whichever comes first, and finishes each peer's receives on one tag in order. */
#include "core/msg/match.h"

#include "core/msg/active_message.h"
#include "core/msg/flow.h"
#include "core/msg/probe.h"
#include "core/msg/recv_data.h"
#include "core/msg/rndv_recv.h"
#include "core/peer/state.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- Finding a partner ---- */

static inline struct op *oldest_posted(const struct match_queue *queue, uint64_t size)
{
    struct op *named = queue->posted, *wildcard = queue->wildcard->posted;
    if (unlikely(!match_is_receivable(queue->key.peer->mcax, queue->wildcard, size)))
        return NULL;
    return wildcard && (!named || wildcard->serial < named->serial) ? wildcard : named;
}

inline struct unexpected *match_peek(const mcax_t *mcax, const struct match_queue *queue)
{
    struct unexpected *message = queue->unexpected;
    while (message && !match_is_receivable(mcax, queue->wildcard ? queue->wildcard : queue, message->size))
        message = queue->wildcard ? message->next : message->wildcard_next;
    return message;
}

/* ---- Matching and finishing ---- */

static void set_matched(struct op *op, struct match_queue *queue, uint64_t size)
{
    struct recv_state *recv = recv_state(op);
    op_dequeue(op);
    op->peer = queue->key.peer;
    if (recv->result)
        *recv->result = (mcax_message_t){op->peer->id, size, queue->key.tag};
}

static void push_matched(struct match_queue *queue, struct op *op)
{
    recv_state(op)->next_matched = NULL;
    if (queue->matched)
        recv_state(queue->last_matched)->next_matched = op;
    else
        queue->matched = op;
    queue->last_matched = op;
}

/*
 * Call before a posted receive is matched with a message whose bytes may have yet to come. A receive from any peer has
 * only been idle until then, so its age starts anew, and warn_after applies to it from now on.
 */
static void end_idling(struct op *op)
{
    if (op->peer)
        return;
    op->started_at = coarse_clock_now(op->mcax);
    op->overdue_serial = 0;
}

/* For a receive that cannot finish yet, or not before an earlier one. */
static void set_matched_in_order(struct op *op, struct match_queue *queue, uint64_t size, uint32_t send_id)
{
    struct recv_state *recv = recv_state(op);
    set_matched(op, queue, size);
    *recv = (struct recv_state){
        .queue = queue, .sent_size = size, .send_id = send_id, .stage = RECV_MATCHED, .tag = queue->key.tag};
    push_matched(queue, op);
}

static struct op *pop_matched(struct match_queue *queue)
{
    struct op *oldest = queue->matched;
    queue->matched = recv_state(oldest)->next_matched;
    return oldest;
}

static __attribute__((cold)) void record_truncation(struct op *op, uint64_t sent_size)
{
    char error[160];
    (void)snprintf(error, sizeof error,
                   "a message of %" PRIu64 " bytes was cut to fit a buffer of %" PRIu64
                   "; mcax_probe gives a message's size",
                   sent_size, op->size);
    op_record_failure(op, MCAX_TRUNCATED, error);
}

/* A completion keeps its first failure, and a truncation must not hide a staged write that fails later. */
static inline void settle_result(struct op *op, uint64_t sent_size)
{
    if (likely(sent_size <= op->size) || !op->done)
        return;
    if (op->gpu)
        recv_state(op)->is_truncated = true;
    else
        record_truncation(op, sent_size);
}

/* An eager message for GPU memory takes up host memory until it has been written, so it keeps its credit that long. */
static void hold_credit(struct op *op)
{
    recv_state(op)->holds_credit = true;
    flow_hold_credit(op->peer, recv_state(op)->sent_size);
}

void match_release_gpu(struct op *op)
{
    const struct recv_state *recv = recv_state(op);
    if (recv->stage >= RECV_MATCHED && recv->is_truncated)
        record_truncation(op, recv->sent_size);
    if (recv->stage >= RECV_MATCHED && recv->holds_credit)
        flow_release_credit(op->peer, recv->sent_size);
    gpu_buffer_release(op);
}

static inline void finish_recv(struct op *op, uint64_t sent_size)
{
    settle_result(op, sent_size);
    op_finish(op);
}

void match_finish_early(struct op *op)
{
    settle_result(op, recv_state(op)->sent_size);
    op_disown(op);
}

/* Copies a complete unexpected message into the application's receive, and frees it. */
static void copy_out_unexpected(struct op *op, struct unexpected *message)
{
    if (!recv_state(op)->is_aborted)
        recv_store(op, 0, message->data, smaller(message->size, op->size));
    unexpected_destroy(message);
    recv_state(op)->message = NULL;
}

/* Returns the application's receive that had matched the message meanwhile, now filled; or NULL. */
static struct op *finish_internal_recv(struct op *op)
{
    struct unexpected *message = recv_state(op)->message;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): an internal receive always has its message */
    struct op *app_recv = message->app_recv;
    mcax_t *mcax = op->mcax;
    op_finish(op);
    message->internal_recv = NULL;
    if (app_recv) {
        copy_out_unexpected(app_recv, message);
    } else {
        callbacks_add_message(message, true);
        progress_signal_eventfd(mcax);
    }
    return app_recv;
}

static void finish_after_writes(struct op *op);

/* Finishes the filled receives at the front of `matched`, up to one whose bytes are still on their way to the GPU. */
static void finish_in_order(struct match_queue *queue)
{
    for (struct op *oldest; (oldest = queue->matched) != NULL && recv_state(oldest)->stage == RECV_FILLED;) {
        if (unlikely(oldest->gpu) && oldest->gpu->writer.shares > 0) {
            oldest->gpu->writer.resume = finish_after_writes;
            return;
        }
        finish_recv(pop_matched(queue), recv_state(oldest)->sent_size);
    }
}

static void finish_after_writes(struct op *op)
{
    mcax_t *mcax = op->mcax;
    struct match_queue *queue = recv_state(op)->queue;
    finish_in_order(queue);
    match_queue_free_if_idle(mcax, queue);
}

void match_on_filled(struct op *op)
{
    if (recv_state(op)->is_internal)
        op = finish_internal_recv(op);
    if (!op)
        return;
    mcax_t *mcax = op->mcax;
    struct match_queue *queue = recv_state(op)->queue;
    op_dequeue(op);
    recv_state(op)->stage = RECV_FILLED;
    if (unlikely(op->is_aborted) && op->done && op != queue->matched) /* those ahead of it may wait for the sender */
        match_finish_early(op);
    finish_in_order(queue);
    match_queue_free_if_idle(mcax, queue);
}

/* Returns the application's receive that had matched the message meanwhile, or NULL. */
static struct op *drop_internal_recv(struct op *op)
{
    struct unexpected *message = recv_state(op)->message;
    struct match_queue *queue = message->queue;
    struct op *app_recv = message->app_recv;
    mcax_t *mcax = op->mcax;
    op_finish(op);
    if (app_recv) {
        recv_state(app_recv)->message = NULL;
    } else {
        unexpected_dequeue(message);
        match_queue_free_if_idle(mcax, queue);
    }
    unexpected_destroy(message);
    return app_recv;
}

void match_on_broken_off(struct op *op, mcax_status_t status, const char *error)
{
    if (recv_state(op)->is_internal)
        op = drop_internal_recv(op);
    if (!op)
        return;
    op_record_failure(op, status, error);
    match_on_filled(op);
}

/* ---- A receive comes ---- */

static void match_unexpected(struct op *op, struct unexpected *message)
{
    set_matched_in_order(op, message->queue, message->size, message->send_id);
    if (unlikely(op->gpu) && message->holds_credit)
        hold_credit(op);
    unexpected_dequeue(message);
    if (message->internal_recv) {
        message->app_recv = op;
        recv_state(op)->message = message;
    } else if (message->data) {
        copy_out_unexpected(op, message);
        match_on_filled(op);
    } else {
        flow_on_rts_matched(op->peer, message->rts_flags);
        rndv_start(op, message->rts_flags, offer_of(message)->rkey, offer_of(message)->rkey_size);
        unexpected_destroy(message);
    }
}

inline void match_post(struct op *op, struct match_queue *queue, mcax_message_t *result)
{
    struct recv_state *recv = recv_state(op);
    op->peer = queue->key.peer;
    recv->queue = queue;
    recv->result = result;
    recv->stage = RECV_POSTED;
    struct unexpected *message = match_peek(op->mcax, queue);
    if (message)
        match_unexpected(op, message);
    else
        op_enqueue(&queue->posted, op);
}

void match_again(struct match_queue *wildcard)
{
    struct unexpected *message, *next;
    DL_FOREACH_SAFE2(wildcard->unexpected, message, next, wildcard_next) {
        struct op *op = oldest_posted(message->queue, message->size);
        if (op) {
            end_idling(op);
            match_unexpected(op, message);
        } else {
            probes_on_message(message);
        }
    }
}

/* The message goes to a receive of no bytes that nobody waits for, which answers its sender as any other would. */
bool match_discard(struct unexpected *message)
{
    struct op *op = op_create(message->queue->key.peer->mcax, &recv_type);
    if (!op)
        return false;
    op->data = NULL;
    op->size = 0;
    recv_state(op)->result = NULL;
    match_unexpected(op, message);
    return true;
}

/* ---- A message comes ---- */

/* Returns false when out of memory. */
static bool keep_unexpected_eager(struct match_queue *queue, struct packet packet, const void *data, size_t size)
{
    struct unexpected *message = unexpected_create(packet.b, packet.b);
    if (!message)
        return false;
    message->data = message->tail;
    message->holds_credit = true;
    message->send_id = packet.op;
    if (size == message->size) {
        copy_bytes(message->data, data, size);
    } else if (recv_create_internal(queue->key.peer, message)) {
        recv_start_eager(message->internal_recv, packet, data, size);
    } else {
        unexpected_destroy(message);
        return false;
    }
    unexpected_enqueue(queue, message);
    return true;
}

bool match_on_eager(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (unlikely(size > packet.b || packet.b > peer->mcax->config.eager_budget))
        return false;
    traffic_count(&peer->traffic, ACTIVITY_RECEIVE, 1, packet.b);
    struct match_queue *queue = match_queue_of(peer, packet.a);
    struct op *op = queue ? oldest_posted(queue, packet.b) : NULL;
    if (!op) {
        if (unlikely(!queue || !keep_unexpected_eager(queue, packet, data, size)))
            peer_fail_no_memory(peer);
        return true;
    }

    if (likely(size == packet.b && !queue->matched && !op->gpu)) {
        recv_store(op, 0, data, smaller(size, op->size));
        set_matched(op, queue, size);
        finish_recv(op, size);
    } else {
        end_idling(op);
        set_matched_in_order(op, queue, packet.b, packet.op);
        if (op->gpu)
            hold_credit(op);
        recv_start_eager(op, packet, data, size);
    }
    flow_free_credit(peer, packet.b);
    return true;
}

bool match_on_rts(struct peer *peer, struct packet packet, const void *rkey, size_t rkey_size)
{
    if (rkey_size > MCAX_BTL_MAX_TICKET || packet.b > PTRDIFF_MAX) /* no buffer is larger, and its cost could wrap */
        return false;
    struct match_queue *queue = match_queue_of(peer, packet.a);
    struct op *op = queue ? oldest_posted(queue, packet.b) : NULL;
    if (op) {
        end_idling(op);
        set_matched_in_order(op, queue, packet.b, packet.op);
        flow_on_rts_matched(peer, (uint8_t)packet.detail);
        rndv_start(op, (uint8_t)packet.detail, rkey, rkey_size);
        return true;
    }

    struct unexpected *message = queue ? offer_create(peer, packet, rkey, rkey_size) : NULL;
    if (message)
        unexpected_enqueue(queue, message);
    else
        peer_fail_no_memory(peer);
    return true;
}

/* An RTS that is not found has been matched or fetched. Its sender then gets the usual CTS or FIN, and nothing more. */
bool match_on_rts_cancel(struct peer *peer, struct packet packet)
{
    struct unexpected *message = offer_find(peer, packet.op);
    if (message) {
        struct match_queue *queue = message->queue;
        unexpected_dequeue(message);
        unexpected_destroy(message);
        match_queue_free_if_idle(peer->mcax, queue);
        sendq_reply(peer, (struct packet){.type = PACKET_FIN, .detail = -MCAX_CANCELLED, .op = packet.op});
    }
    return true;
}

/* ---- The sender is lost ---- */

static void drop_unexpected(struct unexpected *message)
{
    if (message->queue)
        unexpected_dequeue(message);
    message->app_recv = NULL;
    if (message->internal_recv)
        recv_abandon(message->internal_recv);
    else
        unexpected_destroy(message);
}

/*
 * After a clean close, drop only the incomplete messages: their sender knows that those sends failed. After a crash
 * nobody knows, so drop all from the first incomplete one on, and the receiver sees no gap.
 */
static void abandon_queue(struct match_queue *queue, bool has_gaps)
{
    bool drops_rest = false;
    while (queue->posted)
        op_fail_peer_lost(queue->posted);
    while (queue->probes)
        op_fail_peer_lost(queue->probes);
    struct op *rest = queue->matched;
    queue->matched = NULL;
    while (rest) {
        struct op *op = rest;
        rest = recv_state(op)->next_matched;
        if (recv_state(op)->stage == RECV_FILLED && !drops_rest) {
            push_matched(queue, op); /* it stays there if it, or an earlier one, waits for the GPU */
            finish_in_order(queue);
            continue;
        }
        drops_rest = has_gaps;
        if (recv_state(op)->message)
            drop_unexpected(recv_state(op)->message);
        recv_abandon(op);
    }

    struct unexpected *message, *next;
    DL_FOREACH_SAFE(queue->unexpected, message, next) {
        if (drops_rest || !unexpected_is_complete(message)) {
            drops_rest = has_gaps;
            drop_unexpected(message);
        }
    }
}

void match_on_peer_lost(struct peer *peer, bool has_gaps)
{
    flow_on_peer_lost(peer);
    peer_msg(peer)->latest_queue = NULL;
    struct match_queue *queue, *next;
    DL_FOREACH_SAFE(peer_msg(peer)->queues, queue, next) {
        abandon_queue(queue, has_gaps);
        match_queue_free_if_idle(peer->mcax, queue);
    }
}

void match_cancel_wildcards(mcax_t *mcax)
{
    struct match_queue *queue, *next;
    HASH_ITER(hh, msg_of(mcax)->queues, queue, next) {
        if (queue->key.peer || (!queue->posted && !queue->probes))
            continue;
        while (queue->posted)
            op_fail_cancelled(queue->posted);
        while (queue->probes)
            op_fail_cancelled(queue->probes);
        match_queue_free_if_idle(mcax, queue);
    }
}
