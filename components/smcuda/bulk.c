/*
 * The sender's allocation of space in the bulk buffer, which is circular and holds the data that does not fit in a
 * slot.
 *
 * Only the first `bulk_size` bytes are used. That size doubles each time the sender fills it within FAST_LAP_MS, up to
 * twice the L2 cache: a line that has left the receiver's cache by the time it is written again costs half as much to
 * write. An idle buffer gives its memory back to the kernel.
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

static void set_bulk_size(struct endpoint *endpoint, uint32_t size)
{
    endpoint->module->bulk_bytes += (size_t)size - endpoint->bulk_size;
    mcax_count_locked(&endpoint->module->counters[COUNT_BUFFER_BYTES], (int64_t)size - endpoint->bulk_size);
    endpoint->bulk_size = size;
}

static void start_using_bulk(struct endpoint *endpoint)
{
    size_t least = PIECES_AT_LEAST * endpoint->module->config->piece_size;
    set_bulk_size(endpoint, least > FIRST_BULK_SIZE ? least / CACHE_LINE * CACHE_LINE : FIRST_BULK_SIZE);
    endpoint->lap_began_ms = now_ms();
    mcax_btl_tidy_later(endpoint->peer);
}

/*
 * Called at the end of each lap. Doubles the buffer if the lap was fast and the limits allow; returns whether it did.
 */
static bool try_grow_bulk(struct endpoint *endpoint)
{
    const struct module *module = endpoint->module;
    size_t doubled = 2 * (size_t)endpoint->bulk_size;
    int64_t began = endpoint->lap_began_ms;
    endpoint->lap_began_ms = now_ms();
    if (endpoint->lap_began_ms - began > FAST_LAP_MS || doubled > MAX_BULK_SIZE ||
        endpoint->bulk_size >= 2 * mcax_caches().private_size ||
        module->bulk_bytes + endpoint->bulk_size > module->config->buffer_budget)
        return false;
    set_bulk_size(endpoint, doubled);
    return true;
}

/*
 * The tail is where the oldest unconsumed data starts. After wrapping around, the head stays at least a cache line
 * behind it, so head == tail always means that the buffer is empty.
 */
void bulk_find_room(struct endpoint *endpoint, uint32_t room)
{
    if (endpoint->bulk_size == 0)
        start_using_bulk(endpoint);
    uint32_t consumed = endpoint->known_consumed, head = endpoint->bulk_head;
    uint32_t tail = consumed == endpoint->sent ? head : endpoint->bulk_starts[consumed % SLOTS];
    if (tail > head) {
        endpoint->bulk_end = tail - CACHE_LINE;
    } else if (head + room <= endpoint->bulk_size || try_grow_bulk(endpoint) || room >= tail) {
        endpoint->bulk_end = endpoint->bulk_size;
    } else {
        endpoint->bulk_head = 0;
        endpoint->bulk_end = tail - CACHE_LINE;
    }
}

void bulk_reset(struct endpoint *endpoint)
{
    set_bulk_size(endpoint, 0);
    endpoint->bulk_head = endpoint->bulk_end = 0;
}

bool bulk_trim_idle(struct endpoint *endpoint)
{
    if (endpoint->bulk_size == 0)
        return false;
    bool is_idle = endpoint->sent == endpoint->sent_at_trim;
    endpoint->sent_at_trim = endpoint->sent;
    if (is_idle && !endpoint->is_blocked && atomic_load(&endpoint->out->consumed) == endpoint->sent) {
        endpoint->known_consumed = endpoint->sent;
        madvise(endpoint->out->bulk, endpoint->bulk_size, MADV_REMOVE);
        bulk_reset(endpoint);
    } else if (is_idle) {
        doorbell_notify(endpoint, true); /* the receiver may be sleeping through packets that it has not consumed */
    }
    return endpoint->bulk_size > 0;
}
