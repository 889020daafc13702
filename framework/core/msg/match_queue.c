/* The hash table of match queues, and the unexpected messages in them. */
#include "core/msg/active_message.h"
#include "core/msg/match.h"
#include "core/msg/orphans.h"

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
    return !queue->posted && !queue->unexpected && !queue->matched && queue->users == 0 && !queue->callback;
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
    message->callback.serial = progress_next_serial(mcax);
    DL_APPEND(queue->unexpected, message);
    DL_APPEND2(queue->wildcard->unexpected, message, wildcard_prev, wildcard_next);
    context_count(mcax, COUNT_QUEUED_MESSAGES, 1);
    callbacks_add_message(message, false);
    progress_wake_waiters(mcax);
    progress_signal_eventfd(mcax);
}

void unexpected_dequeue(struct unexpected *message)
{
    struct match_queue *queue = message->queue;
    struct peer *peer = queue->key.peer;
    callbacks_remove_message(message);
    DL_DELETE(queue->unexpected, message);
    DL_DELETE2(queue->wildcard->unexpected, message, wildcard_prev, wildcard_next);
    context_count(peer->mcax, COUNT_QUEUED_MESSAGES, -1);
    if (message->data == message->tail)
        credit_return(peer, message->size);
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
