/*
 * Packets. Each takes one slot, which is one cache line and carries its own sequence number; data that does not fit
 * there takes the next stretch of the bulk buffer. The sender reads `consumed` only when it seems to be out of room.
 */
#include "smcuda.h"

#include <string.h>

/* A drain ends after this much, so that other peers and other threads get their turn. */
enum { DRAIN_BYTES = 256 << 10, PACKET_COST = DRAIN_BYTES / 128 };
/* Taking a line back from the receiver is as slow as sending one, so that begins this early. */
enum { SLOTS_AHEAD = 8 };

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
static void copy_inline(char *to, const char *from, size_t size)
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
    return room > 0 ? endpoint->out->bulk + endpoint->bulk_head : endpoint->module->small_packet;
}

mcax_status_t smcuda_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    struct mailbox *out = endpoint->out;
    uint32_t room = room_for(size);
    if (!has_room(endpoint, room) && !find_room(endpoint, room))
        return MCAX_BUSY;

    /* The receiver may be polling the slot, so all of its stores come together. */
    struct slot *slot = &out->slots[endpoint->sent % SLOTS];
    uint32_t place = endpoint->bulk_head;
    endpoint->bulk_starts[endpoint->sent % SLOTS] = place;
    endpoint->bulk_head = place + room;
    uint32_t sequence = ++endpoint->sent;
    if (room > 0) {
        if (data != out->bulk + place)
            memcpy(out->bulk + place, data, size);
        slot->bulk_offset = place;
    } else {
        copy_inline(slot->bytes, data, size);
    }
    slot->size = (uint32_t)size;
    slot->header = *header;
    atomic_store_explicit(&slot->sequence, sequence, memory_order_release);

    atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier after cooling */
    if (!atomic_load_explicit(&out->is_hot, memory_order_relaxed))
        doorbell_ring(endpoint, mcax_btl_is_urgent(header));
    prefetch_for_writing(&out->slots[(sequence + SLOTS_AHEAD) % SLOTS]);
    return MCAX_OK;
}

void ring_drain(struct endpoint *endpoint)
{
    struct mailbox *in = endpoint->in;
    bool is_enough = false;
    for (size_t spent = 0; !is_enough && spent < DRAIN_BYTES && ring_has_packet(endpoint);) {
        const struct slot *slot = &in->slots[endpoint->received % SLOTS];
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
