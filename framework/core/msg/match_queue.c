/* The hash table of match queues, and the unexpected messages in them. */
#include "core/msg/active_message.h"
#include "core/msg/flow.h"
#include "core/msg/orphans.h"
#include "core/msg/probe.h"
#include "core/msg/recv_data.h"
#include "core/msg/rndv_recv.h"
#include "core/peer/state.h"

#include <stdlib.h>

struct match_queue *match_queue_find(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    const struct match_key key = {peer, tag};
    struct match_queue *queue;
    HASH_FIND(hh, msg_of(mcax)->queues, &key, sizeof key, queue);
    return queue;
}

static struct match_queue *find_or_add_queue(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    struct match_queue *queue = match_queue_find(mcax, peer, tag);
    if (queue)
        return queue;
    queue = malloc(sizeof *queue);
    if (!queue)
        return NULL;
    *queue = (struct match_queue){.key = {peer, tag}};
    HASH_ADD(hh, msg_of(mcax)->queues, key, sizeof queue->key, queue);
    if (HASH_WAS_ADDED(queue))
        return queue;
    free(queue);
    return NULL;
}

static void free_queue(mcax_t *mcax, struct match_queue *queue)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the table */
    HASH_DEL(msg_of(mcax)->queues, queue);
    free(queue);
}

struct match_queue *match_queue_open(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    struct match_queue *queue = find_or_add_queue(mcax, peer, tag);
    if (!queue || !peer)
        return queue;
    if (!queue->wildcard) { /* it is new */
        queue->wildcard = find_or_add_queue(mcax, NULL, tag);
        if (!queue->wildcard) {
            free_queue(mcax, queue);
            return NULL;
        }
        queue->wildcard->users++;
        DL_APPEND(peer_msg(peer)->queues, queue);
        peer_retain(peer);
    }
    struct match_queue *previous = peer_msg(peer)->latest_queue;
    peer_msg(peer)->latest_queue = queue;
    if (previous)
        match_queue_free_if_idle(mcax, previous);
    return queue;
}

static bool is_queue_idle(const struct match_queue *queue)
{
    return !queue->posted && !queue->probes && !queue->unexpected && !queue->matched && queue->users == 0 &&
           !queue->callback;
}

void match_queue_free_if_idle(mcax_t *mcax, struct match_queue *queue)
{
    struct peer *peer = queue->key.peer;
    if ((peer && peer_msg(peer)->latest_queue == queue) || !is_queue_idle(queue))
        return;
    if (peer) {
        queue->wildcard->users--;
        if (is_queue_idle(queue->wildcard))
            free_queue(mcax, queue->wildcard);
        DL_DELETE(peer_msg(peer)->queues, queue);
        peer_release(peer);
    }
    free_queue(mcax, queue);
}

void match_queues_destroy(mcax_t *mcax)
{
    struct match_queue *queue = msg_of(mcax)->queues;
    HASH_CLEAR(hh, msg_of(mcax)->queues);
    for (struct match_queue *next_queue; queue; queue = next_queue) {
        struct unexpected *message, *next;
        if (queue->key.peer)
            DL_FOREACH_SAFE(queue->unexpected, message, next)
                unexpected_destroy(message);
        next_queue = queue->hh.next;
        free(queue);
    }
}

struct unexpected *unexpected_create(uint64_t size, size_t tail_size)
{
    struct unexpected *message = tail_size <= PTRDIFF_MAX ? malloc(sizeof *message + tail_size) : NULL;
    if (message)
        *message = (struct unexpected){.size = size};
    return message;
}

void unexpected_enqueue(struct match_queue *queue, struct unexpected *message)
{
    mcax_t *mcax = queue->key.peer->mcax;
    message->queue = queue;
    message->arrived_at = coarse_clock_now(mcax);
    message->callback.serial = progress_next_serial(mcax);
    DL_APPEND(queue->unexpected, message);
    DL_APPEND2(queue->wildcard->unexpected, message, wildcard_prev, wildcard_next);
    DL_APPEND2(msg_of(mcax)->arrivals, message, arrival_prev, arrival_next);
    context_count(mcax, COUNT_QUEUED_MESSAGES, 1);
    flow_on_enqueue(message);
    callbacks_add_message(message, false);
    if (unlikely(queue->probes || queue->wildcard->probes))
        probes_on_message(message);
    progress_wake_waiters(mcax);
    progress_signal_eventfd(mcax);
}

static struct offer **offers_like(struct peer *peer, const struct unexpected *message)
{
    struct flow *flow = &peer_msg(peer)->flow;
    return message->rts_flags & RTS_LACKS_CREDIT ? &flow->small_offers : &flow->large_offers;
}

static void unlist_offer(struct unexpected *message)
{
    struct offer **offers = offers_like(message->queue->key.peer, message);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the table */
    HASH_DEL(*offers, offer_of(message));
}

void unexpected_dequeue(struct unexpected *message)
{
    struct match_queue *queue = message->queue;
    struct peer *peer = queue->key.peer;
    callbacks_remove_message(message);
    if (!message->data)
        unlist_offer(message);
    flow_on_dequeue(message);
    DL_DELETE(queue->unexpected, message);
    DL_DELETE2(queue->wildcard->unexpected, message, wildcard_prev, wildcard_next);
    if (unlikely(msg_of(peer->mcax)->cursor == message))
        msg_of(peer->mcax)->cursor = message->arrival_next;
    DL_DELETE2(msg_of(peer->mcax)->arrivals, message, arrival_prev, arrival_next);
    context_count(peer->mcax, COUNT_QUEUED_MESSAGES, -1);
    if (unlikely(peer_msg(peer)->orphan_bytes > 0))
        orphans_on_dequeue(peer, message);
    message->queue = NULL;
}

void unexpected_destroy(struct unexpected *message)
{
    if (message->data != message->tail)
        free(message->data);
    free(message);
}

/* ---- Unexpected RTSs ---- */

struct unexpected *offer_create(struct peer *peer, struct packet rts, const void *rkey, size_t rkey_size)
{
    struct unexpected *message = unexpected_create(rts.b, sizeof(struct offer) + rkey_size);
    if (!message)
        return NULL;
    message->send_id = rts.op;
    message->rts_flags = (uint8_t)rts.detail;
    struct offer *offer = offer_of(message), **offers = offers_like(peer, message);
    offer->rkey_size = rkey_size;
    copy_bytes(offer->rkey, rkey, rkey_size);
    offer->send_id = rts.op;
    HASH_ADD(hh, *offers, send_id, sizeof offer->send_id, offer);
    if (HASH_WAS_ADDED(offer))
        return message;
    free(message);
    return NULL;
}

static struct unexpected *message_of(struct offer *offer)
{
    return offer ? container_of(offer, struct unexpected, tail) : NULL;
}

struct unexpected *offer_find(struct peer *peer, uint64_t send_id)
{
    struct offer *offer;
    HASH_FIND(hh, peer_msg(peer)->flow.small_offers, &send_id, sizeof send_id, offer);
    if (!offer)
        HASH_FIND(hh, peer_msg(peer)->flow.large_offers, &send_id, sizeof send_id, offer);
    return message_of(offer);
}

struct unexpected *offer_oldest_small(struct peer *peer)
{
    return message_of(peer_msg(peer)->flow.small_offers);
}

void offer_fetch(struct unexpected *message)
{
    struct peer *peer = message->queue->key.peer;
    message->data = malloc(message->size + 1);
    if (message->data && recv_create_internal(peer, message)) {
        unlist_offer(message);
        rndv_start(message->internal_recv, message->rts_flags, offer_of(message)->rkey, offer_of(message)->rkey_size);
        return;
    }
    free(message->data);
    message->data = NULL;
    peer_fail_no_memory(peer);
}
