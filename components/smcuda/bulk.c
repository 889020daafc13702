/*
 * The sender's allocation of space in the bulk buffer, which is circular and holds the data that does not fit in a
 * slot.
 *
 * Only the first `bulk_size` bytes are used, and an idle buffer gives its memory back to the kernel. A larger buffer is
 * faster, up to twice the L2 cache: the sender can run further ahead, and a line that has left the receiver's cache by
 * the time it is written again costs half as much to write. But each new page costs a fault on both sides, as much as
 * many messages. So the size doubles only when the buffer is full, or has been used often enough to repay that.
 */
#include "smcuda.h"

#include <sys/mman.h>

enum { FIRST_BULK_SIZE = 64 << 10, PIECES_AT_LEAST = 4, FAST_LAP = 100 * MILLISECOND, FAST_LAPS_TO_GROW = 16 };

static void set_bulk_size(struct endpoint *endpoint, uint32_t size)
{
    endpoint->module->bulk_bytes += (size_t)size - endpoint->bulk_size;
    mcax_count_locked(&endpoint->module->counters[COUNT_BUFFER_BYTES], (int64_t)size - endpoint->bulk_size);
    endpoint->bulk_size = size;
    endpoint->fast_laps = 0;
}

static void start_using_bulk(struct endpoint *endpoint)
{
    size_t least = PIECES_AT_LEAST * endpoint->module->config->piece_size;
    set_bulk_size(endpoint, least > FIRST_BULK_SIZE ? least / CACHE_LINE * CACHE_LINE : FIRST_BULK_SIZE);
    endpoint->lap_began = now_ns();
    mcax_btl_tidy_later(endpoint->peer);
}

/* Called at the end of each lap. Doubles the buffer if that pays and the limits allow, and returns whether it did. */
static bool try_grow_bulk(struct endpoint *endpoint, bool is_full)
{
    const struct module *module = endpoint->module;
    const uint32_t size = endpoint->bulk_size;
    int64_t began = endpoint->lap_began;
    endpoint->lap_began = now_ns();
    endpoint->fast_laps = endpoint->lap_began - began <= FAST_LAP ? endpoint->fast_laps + 1 : 0;
    if (endpoint->fast_laps < (is_full ? 1 : FAST_LAPS_TO_GROW) || 2 * (size_t)size > MAX_BULK_SIZE ||
        size >= 2 * mcax_caches().private_size || module->bulk_bytes + size > module->config->buffer_budget)
        return false;
    /* One call is cheaper than a fault for each page, and lets the receiver map many pages in each of its faults. */
    madvise(endpoint->out->bulk + size, size, MADV_POPULATE_WRITE);
    set_bulk_size(endpoint, 2 * size);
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
    } else if (head + room <= endpoint->bulk_size || try_grow_bulk(endpoint, head - tail >= endpoint->bulk_size / 2) ||
               room >= tail) {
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
