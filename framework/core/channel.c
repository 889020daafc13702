/* Channels, and the messages that wait in them. */
#include "core/match.h"

#include <stdlib.h>

struct channel *channel_find(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    const struct channel_key key = {peer, tag};
    struct channel *channel;
    HASH_FIND(hh, mcax->channels, &key, sizeof key, channel);
    return channel;
}

static struct channel *find_or_add(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    struct channel *channel = channel_find(mcax, peer, tag);
    if (channel)
        return channel;
    channel = malloc(sizeof *channel);
    if (!channel)
        return NULL;
    *channel = (struct channel){.key = {peer, tag}};
    HASH_ADD(hh, mcax->channels, key, sizeof channel->key, channel);
    if (HASH_WAS_ADDED(channel))
        return channel;
    free(channel);
    return NULL;
}

static void discard(mcax_t *mcax, struct channel *channel)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the table */
    HASH_DEL(mcax->channels, channel);
    free(channel);
}

struct channel *channel_open(mcax_t *mcax, struct peer *peer, uint64_t tag)
{
    struct channel *channel = find_or_add(mcax, peer, tag);
    if (!channel || !peer)
        return channel;
    if (!channel->any) {
        channel->any = find_or_add(mcax, NULL, tag);
        if (!channel->any) {
            discard(mcax, channel);
            return NULL;
        }
        channel->any->users++;
        DL_APPEND(peer->channels, channel);
        peer->references++;
    }
    struct channel *previous = peer->latest_channel;
    peer->latest_channel = channel;
    if (previous)
        channel_tidy(mcax, previous);
    return channel;
}

static bool is_needed(const struct channel *channel)
{
    return channel->posted || channel->messages || channel->matched || channel->users > 0 || channel->callback;
}

void channel_tidy(mcax_t *mcax, struct channel *channel)
{
    struct peer *peer = channel->key.peer;
    if ((peer && peer->latest_channel == channel) || is_needed(channel))
        return;
    if (peer) {
        channel->any->users--;
        if (!is_needed(channel->any))
            discard(mcax, channel->any);
        DL_DELETE(peer->channels, channel);
        peer_release(peer);
    }
    discard(mcax, channel);
}

void channels_destroy(mcax_t *mcax)
{
    struct channel *channel = mcax->channels;
    HASH_CLEAR(hh, mcax->channels);
    for (struct channel *next_channel; channel; channel = next_channel) {
        struct message *message, *next;
        if (channel->key.peer)
            DL_FOREACH_SAFE(channel->messages, message, next)
                message_destroy(message);
        next_channel = channel->hh.next;
        free(channel);
    }
}

struct message *message_create(uint64_t size, size_t tail_size)
{
    struct message *message = tail_size <= PTRDIFF_MAX ? malloc(sizeof *message + tail_size) : NULL;
    if (message)
        *message = (struct message){.size = size};
    return message;
}

void message_enqueue(struct channel *channel, struct message *message)
{
    mcax_t *mcax = channel->key.peer->mcax;
    message->channel = channel;
    message->notice.serial = ++mcax->serial;
    DL_APPEND(channel->messages, message);
    DL_APPEND2(channel->any->messages, message, any_prev, any_next);
    context_count(mcax, COUNT_QUEUED_MESSAGES, 1);
    callbacks_owe(message, false);
    engine_announce(mcax);
    engine_signal(mcax);
}

void message_dequeue(struct message *message)
{
    struct channel *channel = message->channel;
    callbacks_forget(message);
    DL_DELETE(channel->messages, message);
    DL_DELETE2(channel->any->messages, message, any_prev, any_next);
    context_count(channel->key.peer->mcax, COUNT_QUEUED_MESSAGES, -1);
    if (message->data == message->tail)
        credit_return(channel->key.peer, message->size);
    if (unlikely(channel->key.peer->leftover_bytes > 0))
        leftover_taken(channel->key.peer, message);
    message->channel = NULL;
}

void message_destroy(struct message *message)
{
    if (message->data != message->tail)
        free(message->data);
    free(message);
}
