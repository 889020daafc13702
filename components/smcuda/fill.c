/*
 * Copies into the bulk buffer. Between cores that share a cache, plain stores are fastest. Between chiplets or sockets,
 * taking each line back from the receiver costs several times a trip through memory. Nothing tells which is the case,
 * and the scheduler can change it, so the sender times a packet now and then.
 */
#include "smcuda.h"

#include <string.h>
#include <time.h>

enum { MIN_STREAMED = 4 << 10, PACKETS_PER_SAMPLE = 32, SAMPLES_PER_WINDOW = 2 };
/* A window is a lap of the buffer at least. The first plain one meets lines that the receiver never had to give up. */
enum { PLAIN_WINDOWS = 2, STREAMED_WINDOWS = 64 };

/* The sender does not see what reading from memory costs the receiver, hence the margin. */
static bool does_streaming_pay(const struct fill *state)
{
    return 2 * state->costs[false] > 5 * state->costs[true];
}

static void end_window(struct fill *state)
{
    state->costs[state->streams] = state->best;
    state->windows++;
    bool changes = state->streams ? state->windows == STREAMED_WINDOWS || !does_streaming_pay(state)
                                  : state->windows >= PLAIN_WINDOWS && does_streaming_pay(state);
    *state = (struct fill){state->streams != changes, .windows = changes ? 0 : state->windows,
                           .costs = {state->costs[0], state->costs[1]}};
}

static void copy(char *place, const void *data, size_t size, bool streams)
{
    if (streams) {
        mcax_stream(place, data, size, (const char *)data + size);
        mcax_stream_end();
    } else if (data != place) {
        memcpy(place, data, size);
    }
}

static uint64_t now_ps(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ((uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec) * 1000;
}

/* From our own cache, so that the source does not count. */
static void sample(struct endpoint *endpoint, char *place, const void *data, size_t size)
{
    struct fill *state = &endpoint->fill;
    copy(endpoint->module->staged, data, size, false);
    uint64_t began = now_ps();
    copy(place, endpoint->module->staged, size, state->streams);
    uint64_t cost = (now_ps() - began) / size + 1;
    state->best = state->best == 0 || cost < state->best ? cost : state->best;
    if (state->packets >= PACKETS_PER_SAMPLE * SAMPLES_PER_WINDOW && state->bytes >= endpoint->bulk_size)
        end_window(state);
}

bool fill_is_plain(const struct endpoint *endpoint, size_t size)
{
    return size < MIN_STREAMED || (!endpoint->fill.streams && (endpoint->fill.packets + 1) % PACKETS_PER_SAMPLE != 0);
}

void fill(struct endpoint *endpoint, char *place, const void *data, size_t size)
{
    struct fill *state = &endpoint->fill;
    if (size < MIN_STREAMED) {
        copy(place, data, size, false);
        return;
    }
    state->bytes += size;
    if (++state->packets % PACKETS_PER_SAMPLE == 0)
        sample(endpoint, place, data, size);
    else
        copy(place, data, size, state->streams && data != place);
}
