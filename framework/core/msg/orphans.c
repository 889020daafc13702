/* Keeping orphaned messages within leftover_budget. */
#include "core/msg/orphans.h"

static size_t orphan_cost(const struct unexpected *message)
{
    return message->size + sizeof *message;
}

static struct peer_msg **orphan_list_of(const struct peer *peer)
{
    return peer_has_closed(peer) ? &msg_of(peer->mcax)->closed : &msg_of(peer->mcax)->crashed;
}

void orphans_on_dequeue(struct peer *peer, const struct unexpected *message)
{
    struct msg *msg = msg_of(peer->mcax);
    peer_msg(peer)->orphan_bytes -= orphan_cost(message);
    msg->orphan_bytes -= orphan_cost(message);
    if (peer_msg(peer)->orphan_bytes > 0)
        return;
    msg->orphan_bytes -= peer_msg(peer)->orphan_overhead;
    struct peer_msg **list = orphan_list_of(peer);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE2(*list, peer_msg(peer), orphan_prev, orphan_next);
}

static void drop_orphans(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    size_t dropped = 0;
    peer_retain(peer); /* its queues may hold its last references */
    struct match_queue *queue, *next;
    DL_FOREACH_SAFE(peer_msg(peer)->queues, queue, next) {
        for (; queue->unexpected; dropped++) {
            struct unexpected *message = queue->unexpected;
            unexpected_dequeue(message);
            unexpected_destroy(message);
        }
        match_queue_free_if_idle(mcax, queue);
    }
    mcax_log(mcax->instance, msg_of(mcax)->has_warned_of_orphans ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "dropping %zu unreceived messages of a lost peer (%s), since such messages exceed leftover_budget",
             dropped, peer_name(peer).text);
    msg_of(mcax)->has_warned_of_orphans = true;
    context_count(mcax, COUNT_DROPPED_MESSAGES, (int64_t)dropped);
    peer_release(peer);
}

/*
 * Drop the messages of crashed peers before those of peers that closed cleanly, whose completed sends should still be
 * delivered. The newest peer's always stay; eager_budget bounds them.
 */
static struct peer *next_to_drop(const struct msg *msg, const struct peer_msg *newest)
{
    const struct peer_msg *oldest = msg->crashed && msg->crashed != newest ? msg->crashed : msg->closed;
    return oldest && oldest != newest ? container_of(oldest, struct peer, msg) : NULL;
}

void orphans_on_peer_gone(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    struct peer_msg *orphans = peer_msg(peer);
    orphans->orphan_overhead = sizeof *peer;
    for (const struct match_queue *queue = orphans->queues; queue; queue = queue->next) {
        orphans->orphan_overhead += 2 * sizeof *queue; /* it may keep its tag's wildcard queue too */
        for (const struct unexpected *message = queue->unexpected; message; message = message->next)
            orphans->orphan_bytes += orphan_cost(message);
    }
    if (orphans->orphan_bytes == 0)
        return;
    msg_of(mcax)->orphan_bytes += orphans->orphan_bytes + orphans->orphan_overhead;
    struct peer_msg **list = orphan_list_of(peer);
    DL_APPEND2(*list, peer_msg(peer), orphan_prev, orphan_next);
    for (struct peer *oldest;
         msg_of(mcax)->orphan_bytes > mcax->config.leftover_budget && (oldest = next_to_drop(msg_of(mcax), orphans));)
        drop_orphans(oldest);
}
