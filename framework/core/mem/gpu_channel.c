/* Each queue's table of channels, and the choices among them. */
#include "core/mem/gpu_channel.h"

#include <stdlib.h>

/* A copy up to this size takes tens of microseconds even over PCIe, which is about what starting one costs. */
enum { MAX_SHORT_BYTES = 1 << 20 };

enum { SHORT_CHANNELS = 2, LONG_CHANNELS = 3 };
enum {
    FIRST_SHORT = PAGEABLE_CHANNEL + 1,
    FIRST_LONG = FIRST_SHORT + SHORT_CHANNELS,
    FIRST_WAITING = FIRST_LONG + LONG_CHANNELS,
};
_Static_assert(FIRST_WAITING + MCAX_GPU_WAITING_CHANNELS == MCAX_GPU_CHANNELS, "every channel has a use");

struct gpu_channels {
    mcax_gpu_queue_t *queue;
    struct gpu_channel channels[MCAX_GPU_CHANNELS];
    struct gpu_channels *next;
};

/* NULL when out of memory. */
static struct gpu_channel *channels_of(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct gpu_channels *table;
    LL_SEARCH_SCALAR(mem_of(mcax)->channels, table, queue, queue);
    if (table)
        return table->channels;
    table = calloc(1, sizeof *table);
    if (!table)
        return NULL;
    table->queue = queue;
    for (unsigned i = 0; i < MCAX_GPU_CHANNELS; i++)
        table->channels[i].index = i;
    LL_PREPEND(mem_of(mcax)->channels, table);
    return table->channels;
}

struct gpu_channel *gpu_channel_for_staging(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct gpu_channel *channels = channels_of(mcax, queue);
    return channels ? &channels[MCAX_GPU_STAGING_CHANNEL] : NULL;
}

struct gpu_channel *gpu_channel_for_pageable(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct gpu_channel *channels = channels_of(mcax, queue);
    return channels ? &channels[PAGEABLE_CHANNEL] : NULL;
}

static struct gpu_channel *lighter(struct gpu_channel *one, struct gpu_channel *other)
{
    return one && one->bytes <= other->bytes ? one : other;
}

/* A peer never takes all `count` channels, and joins another peer's only if it has none. */
static struct gpu_channel *choose_among(struct gpu_channel *first, size_t count, const struct peer *peer)
{
    struct gpu_channel *lightest = first, *lightest_own = NULL;
    size_t owned = 0;
    for (struct gpu_channel *channel = first; channel < first + count; channel++) {
        lightest = lighter(lightest, channel);
        if (channel->copies > 0 && channel->peer == peer) {
            lightest_own = lighter(lightest_own, channel);
            owned++;
        }
    }
    if (lightest->copies > 0 || owned == count - 1)
        return lightest_own ? lightest_own : lightest;
    lightest->peer = peer;
    return lightest;
}

struct gpu_channel *gpu_channel_choose(mcax_t *mcax, mcax_gpu_queue_t *queue, const struct peer *peer, uint64_t bytes)
{
    struct gpu_channel *channels = channels_of(mcax, queue);
    if (!channels)
        return NULL;
    return bytes <= MAX_SHORT_BYTES ? choose_among(channels + FIRST_SHORT, SHORT_CHANNELS, peer)
                                    : choose_among(channels + FIRST_LONG, LONG_CHANNELS, peer);
}

/* Waiting for an earlier mark of the same stream costs nothing, since the later mark ends after it anyway. */
static bool may_join(const struct gpu_channel *channel, uint64_t stream, uint64_t serial, uint64_t bytes)
{
    return channel->stream == stream && channel->serial <= serial &&
           (bytes > MAX_SHORT_BYTES || channel->long_copies == 0);
}

struct gpu_channel *gpu_channel_choose_behind(mcax_t *mcax, mcax_gpu_queue_t *queue, uint64_t stream, uint64_t serial,
                                              uint64_t bytes)
{
    struct gpu_channel *channels = channels_of(mcax, queue), *chosen = NULL;
    for (size_t i = FIRST_WAITING; channels && i < MCAX_GPU_CHANNELS; i++)
        if (channels[i].copies > 0 ? may_join(&channels[i], stream, serial, bytes) : !chosen)
            chosen = &channels[i];
    if (chosen) {
        chosen->stream = stream;
        chosen->serial = serial;
    }
    return chosen;
}

void gpu_channel_add_copy(struct gpu_channel *channel, const mcax_transfer_t *copy)
{
    channel->copies++;
    channel->long_copies += copy->bytes > MAX_SHORT_BYTES;
    channel->bytes += copy->bytes;
    channel->spans += copy->count;
}

void gpu_channel_remove_copy(struct gpu_channel *channel, const mcax_transfer_t *copy)
{
    channel->copies--;
    channel->long_copies -= copy->bytes > MAX_SHORT_BYTES;
    channel->bytes -= copy->bytes;
    channel->spans -= copy->count;
}

void gpu_channels_destroy(mcax_t *mcax)
{
    struct gpu_channels *table, *next;
    LL_FOREACH_SAFE(mem_of(mcax)->channels, table, next)
        free(table);
}
