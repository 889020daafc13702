/*
 * Copies a packet's data into the bulk buffer, with plain or with non-temporal stores.
 *
 * Between cores that share a cache, plain stores are fastest. Between chiplets or sockets, a plain store must first
 * regain the line from the receiver's cache, which costs several times as much as going through memory. The sender
 * cannot ask which case holds, and the scheduler can change it at any time, so it measures. It times one packet in
 * PACKETS_PER_SAMPLE, and chooses the mode anew at the end of each window of samples.
 */
#include "smcuda.h"

#include <string.h>

enum { MIN_NON_TEMPORAL = 4 << 10, PACKETS_PER_SAMPLE = 32, SAMPLES_PER_WINDOW = 2 };
/*
 * A window lasts for at least one lap of the buffer. The first plain window after non-temporal ones looks too cheap,
 * since it writes lines that the receiver never had to give up, so plain mode is judged only after PLAIN_WINDOWS.
 * Non-temporal mode ends after NON_TEMPORAL_WINDOWS at the latest, so that plain mode is measured again.
 */
enum { PLAIN_WINDOWS = 2, NON_TEMPORAL_WINDOWS = 64 };

/*
 * Non-temporal stores make the receiver read from memory, a cost that the sender's timing does not show. So they are
 * chosen only if plain stores are more than 2.5 times as slow. A mode that was never measured has cost 0, which makes
 * the sender try non-temporal mode once.
 */
static bool non_temporal_pays(const struct copy_tuner *tuner)
{
    return 2 * tuner->costs[false] > 5 * tuner->costs[true];
}

static void end_sample_window(struct copy_tuner *tuner)
{
    tuner->costs[tuner->is_non_temporal] = tuner->best;
    tuner->windows++;
    bool changes_mode = tuner->is_non_temporal ? tuner->windows == NON_TEMPORAL_WINDOWS || !non_temporal_pays(tuner)
                                               : tuner->windows >= PLAIN_WINDOWS && non_temporal_pays(tuner);
    *tuner = (struct copy_tuner){tuner->is_non_temporal != changes_mode, .windows = changes_mode ? 0 : tuner->windows,
                                 .costs = {tuner->costs[0], tuner->costs[1]}};
}

static void copy_in_mode(char *place, const void *data, size_t size, bool is_non_temporal)
{
    if (is_non_temporal) {
        mcax_stream(place, data, size, (const char *)data + size);
        mcax_stream_end();
    } else if (data != place) {
        memcpy(place, data, size);
    }
}

/*
 * Copies and times one packet. The data goes by way of `scratch`, so that the timed copy reads from this core's cache
 * and measures only the stores.
 */
static void copy_and_time(struct endpoint *endpoint, char *place, const void *data, size_t size)
{
    struct copy_tuner *tuner = &endpoint->tuner;
    copy_in_mode(endpoint->module->scratch, data, size, false);
    int64_t began = now_ns();
    copy_in_mode(place, endpoint->module->scratch, size, tuner->is_non_temporal);
    uint64_t cost = (uint64_t)(now_ns() - began) * 1000 / size + 1;
    tuner->best = tuner->best == 0 || cost < tuner->best ? cost : tuner->best;
    if (tuner->packets >= PACKETS_PER_SAMPLE * SAMPLES_PER_WINDOW && tuner->bytes >= endpoint->bulk_size)
        end_sample_window(tuner);
}

static bool is_tuned(const struct endpoint *endpoint, size_t size)
{
    return size >= MIN_NON_TEMPORAL && endpoint->module->config->tune_stores;
}

bool bulk_copy_is_plain(const struct endpoint *endpoint, size_t size)
{
    return !is_tuned(endpoint, size) ||
           (!endpoint->tuner.is_non_temporal && (endpoint->tuner.packets + 1) % PACKETS_PER_SAMPLE != 0);
}

void bulk_copy(struct endpoint *endpoint, char *place, const void *data, size_t size)
{
    struct copy_tuner *tuner = &endpoint->tuner;
    if (!is_tuned(endpoint, size)) {
        copy_in_mode(place, data, size, false);
        return;
    }
    tuner->bytes += size;
    if (++tuner->packets % PACKETS_PER_SAMPLE == 0)
        copy_and_time(endpoint, place, data, size);
    else
        copy_in_mode(place, data, size, tuner->is_non_temporal && data != place);
}
