/* What lost peers have delivered stays to be received, within a budget: a server may never ask for it. */
#include "core/match.h"

static size_t cost_of(const struct message *message)
{
    return message->size + sizeof *message + 2 * sizeof(struct channel);
}

void leftover_taken(struct peer *peer, const struct message *message)
{
    mcax_t *mcax = peer->mcax;
    peer->leftover_bytes -= cost_of(message);
    mcax->leftover_bytes -= cost_of(message);
    if (peer->leftover_bytes > 0)
        return;
    mcax->leftover_bytes -= sizeof *peer;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE2(mcax->departed, peer, departed_prev, departed_next);
}

static void drop_all(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    uint64_t before = mcax->counters[COUNT_QUEUED_MESSAGES];
    peer->references++;
    struct channel *channel, *next;
    DL_FOREACH_SAFE(peer->channels, channel, next) {
        while (channel->messages) {
            struct message *message = channel->messages;
            message_dequeue(message);
            message_destroy(message);
        }
        channel_tidy(mcax, channel);
    }
    uint64_t dropped = before - mcax->counters[COUNT_QUEUED_MESSAGES];
    mcax_log(mcax->instance, mcax->counters[COUNT_DROPPED_MESSAGES] == 0 ? MCAX_LOG_WARNING : MCAX_LOG_INFO,
             "dropping %zu unreceived messages of a lost peer (%s), since leftover_budget is spent", (size_t)dropped,
             peer_name(peer).text);
    context_count(mcax, COUNT_DROPPED_MESSAGES, (int64_t)dropped);
    peer_release(peer);
}

/* The latest peer's stay in any case; eager_budget bounds them. */
void leftovers_keep(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    for (const struct channel *channel = peer->channels; channel; channel = channel->next)
        for (const struct message *message = channel->messages; message; message = message->next)
            peer->leftover_bytes += cost_of(message);
    if (peer->leftover_bytes == 0)
        return;
    mcax->leftover_bytes += peer->leftover_bytes + sizeof *peer;
    DL_APPEND2(mcax->departed, peer, departed_prev, departed_next);
    while (mcax->leftover_bytes > mcax->config.leftover_budget && mcax->departed != peer)
        drop_all(mcax->departed);
}
