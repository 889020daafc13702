/* What lost peers have delivered stays to be received, within a budget: a server may never ask for it. */
#include "core/match.h"

static size_t cost_of(const struct message *message)
{
    return message->size + sizeof *message;
}

void leftover_taken(struct peer *peer, const struct message *message)
{
    mcax_t *mcax = peer->mcax;
    peer->leftover_bytes -= cost_of(message);
    mcax->leftover_bytes -= cost_of(message);
    if (peer->leftover_bytes > 0)
        return;
    mcax->leftover_bytes -= peer->leftover_overhead;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE2(mcax->departed[peer->heard_goodbye], peer, departed_prev, departed_next);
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

/* The dead go first, since nobody was promised their messages. The latest peer's stay; eager_budget bounds them. */
static struct peer *next_to_drop(const mcax_t *mcax, const struct peer *latest)
{
    for (size_t has_parted = 0; has_parted < 2; has_parted++)
        if (mcax->departed[has_parted] && mcax->departed[has_parted] != latest)
            return mcax->departed[has_parted];
    return NULL;
}

void leftovers_keep(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    peer->leftover_overhead = sizeof *peer;
    for (const struct channel *channel = peer->channels; channel; channel = channel->next) {
        peer->leftover_overhead += 2 * sizeof *channel; /* with its tag's own */
        for (const struct message *message = channel->messages; message; message = message->next)
            peer->leftover_bytes += cost_of(message);
    }
    if (peer->leftover_bytes == 0)
        return;
    mcax->leftover_bytes += peer->leftover_bytes + peer->leftover_overhead;
    DL_APPEND2(mcax->departed[peer->heard_goodbye], peer, departed_prev, departed_next);
    for (struct peer *oldest;
         mcax->leftover_bytes > mcax->config.leftover_budget && (oldest = next_to_drop(mcax, peer));)
        drop_all(oldest);
}
