/*
 * Sending and receiving packets through a mailbox's ring.
 *
 * A packet takes one slot, which is one cache line and carries its own sequence number, so the receiver finds a new
 * packet by polling that line alone. Data that does not fit in the slot goes into the bulk buffer. The sender reads the
 * receiver's `consumed` only when its cached copy shows no room.
 */
#include "smcuda.h"

#include <string.h>
#include <sys/mman.h>

/*
 * ring_drain stops after DRAIN_BYTES, so that other peers and threads get a turn. Each packet counts as its size plus
 * PACKET_COST.
 */
enum { DRAIN_BYTES = 256 << 10, PACKET_COST = DRAIN_BYTES / 128 };
/*
 * The receiver's cache has the lines that the sender will write next, and regaining one takes as long as sending one.
 * So the sender prefetches them for writing: the slot SLOTS_AHEAD ahead, and the next bulk data after a packet of at
 * most MOST_BYTES_AHEAD.
 */
enum { SLOTS_AHEAD = 8, MOST_BYTES_AHEAD = 8 * CACHE_LINE };

/* A ring that is hardly used takes one page. After this many packets it gets the rest in one call, not a fault each. */
enum { PACKETS_BEFORE_PREFAULT = 8 };

/* Whether a slot and `room` bytes of the bulk buffer are free, going by the cached copy of `consumed`. */
static bool has_room(const struct endpoint *endpoint, uint32_t room)
{
    return endpoint->sent - endpoint->known_consumed < SLOTS && endpoint->bulk_head + room <= endpoint->bulk_end;
}

void ring_clear_blocked(struct endpoint *endpoint)
{
    if (endpoint->is_blocked)
        DL_DELETE(endpoint->module->blocked, endpoint);
    endpoint->is_blocked = false;
}

/*
 * The slow path after has_room has failed: reads `consumed` again. If there is still no room, it puts the endpoint on
 * the `blocked` list, so that smcuda_arm asks the receiver for a wake-up.
 */
static __attribute__((noinline)) bool find_room(struct endpoint *endpoint, uint32_t room)
{
    uint32_t consumed = atomic_load_explicit(&endpoint->out->consumed, memory_order_acquire);
    if (consumed != endpoint->known_consumed)
        ring_clear_blocked(endpoint);
    endpoint->known_consumed = consumed;
    if (room > 0)
        bulk_find_room(endpoint, room);
    if (has_room(endpoint, room))
        return true;

    if (!endpoint->is_blocked) {
        endpoint->is_blocked = true;
        DL_APPEND(endpoint->module->blocked, endpoint);
        /* The receiver may be sleeping through packets that are not urgent. Wake it, so that it makes room. */
        if (!atomic_load(&endpoint->out->is_polled))
            doorbell_announce_packets(endpoint, true);
    }
    return false;
}

/* Copies at most INLINE_SIZE bytes. Two overlapping copies of a fixed size cost less than a call of memcpy. */
static inline void copy_inline(char *to, const char *from, size_t size)
{
    if (size >= 16) {
        memcpy(to, from, 16);
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else {
        for (size_t i = 0; i < size; i++)
            to[i] = from[i];
    }
}

/* On x86-64, __builtin_prefetch prefetches for reading unless the whole build targets newer processors. */
static void prefetch_for_writing(const void *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* The bytes of the bulk buffer that a packet takes: whole cache lines, or none if its data fits in the slot. */
static uint32_t room_for(size_t size)
{
    return size > INLINE_SIZE ? ((uint32_t)size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE : 0;
}

void *smcuda_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    uint32_t room = room_for(size);
    if (!has_room(endpoint, room) && !find_room(endpoint, room))
        return NULL;
    return room > 0 && bulk_copy_is_plain(endpoint, size) ? endpoint->out->bulk + endpoint->bulk_head
                                                          : endpoint->module->scratch;
}

static __attribute__((noinline)) mcax_status_t notify_receiver(struct endpoint *endpoint,
                                                               const mcax_btl_header_t *header)
{
    doorbell_announce_packets(endpoint, mcax_btl_is_urgent(header));
    if (endpoint->sent == PACKETS_BEFORE_PREFAULT)
        madvise(endpoint->out, SLOTS_OFFSET + sizeof endpoint->out->slots, MADV_POPULATE_WRITE);
    return MCAX_OK;
}

/*
 * Writes the slot's header and sequence number, which makes the packet visible. The receiver may be polling the slot,
 * and each of its loads takes the cache line away, so keep all stores to the slot close together.
 */
static inline mcax_status_t publish_slot(struct endpoint *endpoint, struct slot *slot, const mcax_btl_header_t *header,
                                         size_t size)
{
    struct mailbox *out = endpoint->out;
    const uint32_t sequence = endpoint->sent + 1;
    endpoint->sent = sequence;
    slot->size = (uint32_t)size;
    /*
     * Copy the header in 8-byte loads: the caller just stored it that way, and a wider load would miss store
     * forwarding.
     */
    for (size_t i = 0; i < sizeof header->words / sizeof *header->words; i++)
        slot->header.words[i] = ((const volatile uint64_t *)header->words)[i];
    atomic_store_explicit(&slot->sequence, sequence, memory_order_release);
    prefetch_for_writing(&out->slots[(sequence + SLOTS_AHEAD) % SLOTS]);

    /* Pairs with the membarrier in demote_rings: the receiver sees this packet, or this load sees the demotion. */
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&out->is_polled, memory_order_relaxed) ? MCAX_OK : notify_receiver(endpoint, header);
}

/* The general case of smcuda_send: the data goes into the bulk buffer, or the ring seems to be full. */
static __attribute__((noinline)) mcax_status_t
send_slow_path(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data, size_t size)
{
    struct mailbox *out = endpoint->out;
    uint32_t room = room_for(size);
    if (!has_room(endpoint, room) && !find_room(endpoint, room))
        return MCAX_BUSY;

    struct slot *slot = &out->slots[endpoint->sent % SLOTS];
    uint32_t place = endpoint->bulk_head;
    endpoint->bulk_starts[endpoint->sent % SLOTS] = place;
    endpoint->bulk_head = place + room;
    if (room > 0) {
        bulk_copy(endpoint, out->bulk + place, data, size);
        slot->bulk_offset = place;
    } else {
        copy_inline(slot->bytes, data, size);
    }
    mcax_status_t status = publish_slot(endpoint, slot, header, size);
    const uint32_t next = place + room;
    for (uint32_t at = next; room <= MOST_BYTES_AHEAD && at < next + room && at < endpoint->bulk_end; at += CACHE_LINE)
        prefetch_for_writing(out->bulk + at);
    return status;
}

/* The fast path, for data that fits in the slot. It makes only tail calls, so that it needs no stack frame. */
mcax_status_t smcuda_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    if (size > INLINE_SIZE || endpoint->sent - endpoint->known_consumed >= SLOTS)
        return send_slow_path(endpoint, header, data, size);
    struct slot *slot = &endpoint->out->slots[endpoint->sent % SLOTS];
    endpoint->bulk_starts[endpoint->sent % SLOTS] = endpoint->bulk_head;
    copy_inline(slot->bytes, data, size);
    return publish_slot(endpoint, slot, header, size);
}

/* ---- Receiving ---- */

/* Wakes a sender that sleeps for want of room. It returns `result`, so that the caller can make a tail call. */
static __attribute__((noinline)) ptrdiff_t wake_blocked_sender(struct endpoint *endpoint, ptrdiff_t result)
{
    if (atomic_exchange(&endpoint->in->wants_room, false))
        doorbell_notify(endpoint, true);
    return result;
}

/* Frees the slot of a packet that was received inline, and returns `size`. */
static inline ptrdiff_t consume_slot(struct endpoint *endpoint, struct mailbox *in, uint32_t received, uint32_t size)
{
    endpoint->received = received + 1;
    atomic_store_explicit(&in->consumed, received + 1, memory_order_release);
    /*
     * Pairs with the membarrier in the sender's smcuda_arm: it sees `consumed`, or this load sees `wants_room`. A ring
     * is in the polled set only if both processes have membarrier.
     */
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&in->wants_room, memory_order_relaxed) ? wake_blocked_sender(endpoint, size) : size;
}

static __attribute__((noinline)) ptrdiff_t recv_inline_from_bulk(struct endpoint *endpoint, void *data, uint32_t offset,
                                                                 uint32_t size)
{
    if (size > MAX_PIECE_SIZE || offset > MAX_BULK_SIZE - size)
        return MCAX_BTL_OTHER_PACKET;
    memcpy(data, endpoint->in->bulk + offset, size);
    return consume_slot(endpoint, endpoint->in, endpoint->received, size);
}

/*
 * The inline receive works only for rings in the polled set. Other rings must go through the doorbell path, which
 * counts their traffic and promotes the busy ones.
 */
ptrdiff_t smcuda_recv_inline(void *opaque, uint64_t first, uint64_t second, void *data, size_t capacity)
{
    struct endpoint *endpoint = opaque;
    struct mailbox *in = endpoint->in;
    const uint32_t received = endpoint->received;
    const struct slot *slot = &in->slots[received % SLOTS];
    if (!endpoint->is_polled)
        return MCAX_BTL_OTHER_PACKET;
    if (!ring_has_packet(endpoint))
        return MCAX_BTL_NO_PACKET;
    const uint32_t size = slot->size;
    const uint64_t *words = slot->header.words;
    /* The third word is the size of the whole message, so it exceeds `size` in the first packet of a fragmented one. */
    if (words[0] != first || words[1] != second || words[2] != size || size > capacity)
        return MCAX_BTL_OTHER_PACKET;
    if (size > INLINE_SIZE)
        return recv_inline_from_bulk(endpoint, data, slot->bulk_offset, size);
    copy_inline(data, slot->bytes, size);
    return consume_slot(endpoint, in, received, size);
}

void ring_drain(struct endpoint *endpoint)
{
    struct mailbox *in = endpoint->in;
    bool is_enough = false;
    for (size_t spent = 0; !is_enough && spent < DRAIN_BYTES && ring_has_packet(endpoint);) {
        const struct slot *slot = &in->slots[endpoint->received % SLOTS];
        if (spent > 0) /* this is not the first packet, so more are likely to follow */
            __builtin_prefetch(&in->slots[(endpoint->received + 2) % SLOTS]);
        uint32_t size = slot->size, offset = size > INLINE_SIZE ? slot->bulk_offset : 0;
        if (size <= MAX_PIECE_SIZE && offset <= MAX_BULK_SIZE - size) {
            is_enough = mcax_btl_deliver(endpoint->peer, &slot->header,
                                         size > INLINE_SIZE ? in->bulk + offset : slot->bytes, size);
        } else {
            mcax_fail(MCAX_SYSTEM, "a packet in smcuda's ring has an impossible size or offset; one of the two "
                                   "processes has overwritten the shared memory");
            mcax_btl_failed(endpoint->peer);
        }
        atomic_store_explicit(&in->consumed, ++endpoint->received, memory_order_release);
        spent += size + PACKET_COST;
    }

    /*
     * Order the store of `consumed` before the load of `wants_room`, or a sender could sleep for ever. The membarrier
     * in the sender's smcuda_arm does that for a ring in the polled set; otherwise the exchange is a full fence.
     */
    if (endpoint->is_polled)
        atomic_signal_fence(memory_order_seq_cst);
    else
        atomic_exchange(&in->consumed, endpoint->received);
    if (atomic_load(&in->wants_room) && atomic_exchange(&in->wants_room, false))
        doorbell_notify(endpoint, true);
}
