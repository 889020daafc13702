/*
 * Room in the bulk buffer, as its sender sees it. The part in use grows while the stream is fast, up to twice the L2
 * cache: a line that has left the receiver's cache by the time it is written again costs half as much. An idle
 * buffer gives its memory back.
 */
#include "smcuda.h"

#include <sys/mman.h>
#include <time.h>

enum { FIRST_BULK_SIZE = 64 << 10, PIECES_AT_LEAST = 4, FAST_LAP_MS = 100 };

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void resize(struct endpoint *endpoint, uint32_t size)
{
    mcax_count_locked(&endpoint->module->counters[COUNT_BUFFER_BYTES], (int64_t)size - endpoint->bulk_size);
    endpoint->bulk_size = size;
}

static void begin_use(struct endpoint *endpoint)
{
    size_t least = PIECES_AT_LEAST * endpoint->module->config->piece_size;
    resize(endpoint, least > FIRST_BULK_SIZE ? least / LINE * LINE : FIRST_BULK_SIZE);
    endpoint->lap_began_ms = now_ms();
    mcax_btl_tidy_later(endpoint->peer);
}

static bool grow(struct endpoint *endpoint)
{
    const struct module *module = endpoint->module;
    size_t doubled = 2 * (size_t)endpoint->bulk_size;
    int64_t began = endpoint->lap_began_ms;
    endpoint->lap_began_ms = now_ms();
    if (endpoint->lap_began_ms - began > FAST_LAP_MS || doubled > MAX_BULK_SIZE ||
        endpoint->bulk_size >= 2 * mcax_caches().private_size ||
        module->counters[COUNT_BUFFER_BYTES] + endpoint->bulk_size > module->config->buffer_budget)
        return false;
    resize(endpoint, doubled);
    return true;
}

/* The head never catches up with the tail, so where they meet nothing is in use. */
void bulk_find_room(struct endpoint *endpoint, uint32_t room)
{
    if (endpoint->bulk_size == 0)
        begin_use(endpoint);
    uint32_t consumed = endpoint->known_consumed, head = endpoint->bulk_head;
    uint32_t tail = consumed == endpoint->sent ? head : endpoint->bulk_starts[consumed % SLOTS];
    if (tail > head) {
        endpoint->bulk_end = tail - LINE;
    } else if (head + room <= endpoint->bulk_size || grow(endpoint) || room >= tail) {
        endpoint->bulk_end = endpoint->bulk_size;
    } else {
        endpoint->bulk_head = 0;
        endpoint->bulk_end = tail - LINE;
    }
}

void bulk_forget(struct endpoint *endpoint)
{
    resize(endpoint, 0);
    endpoint->bulk_head = endpoint->bulk_end = 0;
}

bool bulk_tidy(struct endpoint *endpoint)
{
    if (endpoint->bulk_size == 0)
        return false;
    bool is_idle = endpoint->sent == endpoint->sent_at_tidy;
    endpoint->sent_at_tidy = endpoint->sent;
    if (is_idle && !endpoint->is_refused && atomic_load(&endpoint->out->consumed) == endpoint->sent) {
        endpoint->known_consumed = endpoint->sent;
        madvise(endpoint->out->bulk, endpoint->bulk_size, MADV_REMOVE);
        bulk_forget(endpoint);
    } else if (is_idle) {
        doorbell_ring(endpoint, true);
    }
    return endpoint->bulk_size > 0;
}
