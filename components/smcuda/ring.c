/*
 * Packets. Each takes one slot, which is one cache line and carries its own sequence number; data that does not fit
 * there takes the next stretch of the bulk buffer. The sender reads `consumed` only when it seems to be out of room.
 */
#include "smcuda.h"

#include <string.h>

/* A drain ends after this much, so that other peers and other threads get their turn. */
enum { DRAIN_BYTES = 256 << 10, PACKET_COST = DRAIN_BYTES / 128 };
/* Taking a line back from the receiver is as slow as sending one, so that begins this early. */
enum { SLOTS_AHEAD = 8, MOST_BYTES_AHEAD = 8 * LINE };

static bool has_room(const struct endpoint *endpoint, uint32_t room)
{
    return endpoint->sent - endpoint->known_consumed < SLOTS && endpoint->bulk_head + room <= endpoint->bulk_end;
}

void ring_forget_refusal(struct endpoint *endpoint)
{
    if (endpoint->is_refused)
        DL_DELETE(endpoint->module->refused, endpoint);
    endpoint->is_refused = false;
}

static __attribute__((noinline)) bool find_room(struct endpoint *endpoint, uint32_t room)
{
    uint32_t consumed = atomic_load_explicit(&endpoint->out->consumed, memory_order_acquire);
    if (consumed != endpoint->known_consumed)
        ring_forget_refusal(endpoint);
    endpoint->known_consumed = consumed;
    if (room > 0)
        bulk_find_room(endpoint, room);
    if (has_room(endpoint, room))
        return true;

    if (!endpoint->is_refused) {
        endpoint->is_refused = true;
        DL_APPEND(endpoint->module->refused, endpoint);
        /* A receiver that sleeps through packets that are not urgent has to make room now. */
        if (!atomic_load(&endpoint->out->is_hot))
            doorbell_ring(endpoint, true);
    }
    return false;
}

/* Two overlapping moves of a fixed size cost less than a call. */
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

/* The compiler's own is a read on x86-64, unless the whole build is for newer processors. */
static void prefetch_for_writing(const void *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

static uint32_t room_for(size_t size)
{
    return size > INLINE_SIZE ? ((uint32_t)size + LINE - 1) / LINE * LINE : 0;
}

void *smcuda_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    uint32_t room = room_for(size);
    if (!has_room(endpoint, room) && !find_room(endpoint, room))
        return NULL;
    return room > 0 && fill_is_plain(endpoint, size) ? endpoint->out->bulk + endpoint->bulk_head
                                                     : endpoint->module->staged;
}

static __attribute__((noinline)) mcax_status_t ring_for(struct endpoint *endpoint, const mcax_btl_header_t *header)
{
    doorbell_ring(endpoint, mcax_btl_is_urgent(header));
    return MCAX_OK;
}

/* The receiver may be polling the slot, so all of its stores come together. Words, since the header was just written
 * so. */
static inline mcax_status_t publish(struct endpoint *endpoint, struct slot *slot, const mcax_btl_header_t *header,
                                    size_t size)
{
    struct mailbox *out = endpoint->out;
    const uint32_t sequence = endpoint->sent + 1;
    endpoint->sent = sequence;
    slot->size = (uint32_t)size;
    for (size_t i = 0; i < sizeof header->words / sizeof *header->words; i++)
        slot->header.words[i] = ((const volatile uint64_t *)header->words)[i];
    ORDER_BEFORE_PEER(endpoint);
    atomic_store_explicit(&slot->sequence, sequence, memory_order_release);
    prefetch_for_writing(&out->slots[(sequence + SLOTS_AHEAD) % SLOTS]);

    atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier after cooling */
    return atomic_load_explicit(&out->is_hot, memory_order_relaxed) ? MCAX_OK : ring_for(endpoint, header);
}

static __attribute__((noinline)) mcax_status_t send_any(struct endpoint *endpoint, const mcax_btl_header_t *header,
                                                        const void *data, size_t size)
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
        fill(endpoint, out->bulk + place, data, size);
        slot->bulk_offset = place;
    } else {
        copy_inline(slot->bytes, data, size);
    }
    mcax_status_t status = publish(endpoint, slot, header, size);
    const uint32_t next = place + room;
    for (uint32_t at = next; room <= MOST_BYTES_AHEAD && at < next + room && at < endpoint->bulk_end; at += LINE)
        prefetch_for_writing(out->bulk + at);
    return status;
}

/* The usual packet needs no call, and so no frame. */
mcax_status_t smcuda_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    if (size > INLINE_SIZE || endpoint->sent - endpoint->known_consumed >= SLOTS)
        return send_any(endpoint, header, data, size);
    struct slot *slot = &endpoint->out->slots[endpoint->sent % SLOTS];
    endpoint->bulk_starts[endpoint->sent % SLOTS] = endpoint->bulk_head;
    copy_inline(slot->bytes, data, size);
    return publish(endpoint, slot, header, size);
}

/* ---- Receiving ---- */

static __attribute__((noinline)) ptrdiff_t offer_room(struct endpoint *endpoint, ptrdiff_t result)
{
    if (atomic_exchange(&endpoint->in->wants_room, false))
        doorbell_ring(endpoint, true);
    return result;
}

static inline ptrdiff_t consume_taken(struct endpoint *endpoint, struct mailbox *in, uint32_t received, uint32_t size)
{
    endpoint->received = received + 1;
    atomic_store_explicit(&in->consumed, received + 1, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier in smcuda_arm, which a hot ring has */
    return atomic_load_explicit(&in->wants_room, memory_order_relaxed) ? offer_room(endpoint, size) : size;
}

static __attribute__((noinline)) ptrdiff_t take_bulk(struct endpoint *endpoint, void *data, uint32_t offset,
                                                     uint32_t size)
{
    if (size > MAX_PIECE_SIZE || offset > MAX_BULK_SIZE - size)
        return MCAX_BTL_OTHER_PACKET;
    memcpy(data, endpoint->in->bulk + offset, size);
    return consume_taken(endpoint, endpoint->in, endpoint->received, size);
}

/* A cold ring is left to the doorbell, through which alone it can earn its heat. */
ptrdiff_t smcuda_take(void *opaque, uint64_t first, uint64_t second, void *data, size_t capacity)
{
    struct endpoint *endpoint = opaque;
    struct mailbox *in = endpoint->in;
    const uint32_t received = endpoint->received;
    const struct slot *slot = &in->slots[received % SLOTS];
    if (!endpoint->is_hot)
        return MCAX_BTL_OTHER_PACKET;
    if (!ring_has_packet(endpoint))
        return MCAX_BTL_NO_PACKET;
    ORDER_AFTER_PEER(endpoint);
    const uint32_t size = slot->size;
    const uint64_t *words = slot->header.words;
    /* The third word is the size of the whole message, so it exceeds `size` in the first packet of a fragmented one. */
    if (words[0] != first || words[1] != second || words[2] != size || size > capacity)
        return MCAX_BTL_OTHER_PACKET;
    if (size > INLINE_SIZE)
        return take_bulk(endpoint, data, slot->bulk_offset, size);
    copy_inline(data, slot->bytes, size);
    return consume_taken(endpoint, in, received, size);
}

void ring_drain(struct endpoint *endpoint)
{
    struct mailbox *in = endpoint->in;
    bool is_enough = false;
    for (size_t spent = 0; !is_enough && spent < DRAIN_BYTES && ring_has_packet(endpoint);) {
        const struct slot *slot = &in->slots[endpoint->received % SLOTS];
        ORDER_AFTER_PEER(endpoint);
        if (spent > 0) /* a run of packets */
            __builtin_prefetch(&in->slots[(endpoint->received + 2) % SLOTS]);
        uint32_t size = slot->size, offset = size > INLINE_SIZE ? slot->bulk_offset : 0;
        if (size <= MAX_PIECE_SIZE && offset <= MAX_BULK_SIZE - size) {
            is_enough = mcax_btl_deliver(endpoint->peer, &slot->header,
                                         size > INLINE_SIZE ? in->bulk + offset : slot->bytes, size);
        } else {
            mcax_fail(MCAX_SYSTEM, "the shared memory between the two processes has been overwritten");
            mcax_btl_failed(endpoint->peer);
        }
        atomic_store_explicit(&in->consumed, ++endpoint->received, memory_order_release);
        spent += size + PACKET_COST;
    }

    if (endpoint->has_barrier)
        atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier in smcuda_arm */
    else
        atomic_exchange(&in->consumed, endpoint->received);
    if (atomic_load(&in->wants_room) && atomic_exchange(&in->wants_room, false))
        doorbell_ring(endpoint, true);
}
