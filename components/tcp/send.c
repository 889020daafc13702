/*
 * Sending. A small packet is appended to the primary's output, which is written when the core calls `flush`. So packets
 * that are sent together leave in one system call. One of medium size is written at once, from where it lies, and only
 * what the socket does not take is copied. A large one goes to the stripes.
 */
#include "tcp.h"

#include <errno.h>
#include <string.h>

enum {
    MAX_HELD_PACKET = 8 << 10, /* copying this much costs a tenth of a system call */
    MAX_OUTPUT = 64 << 10,     /* the output is written once it has this much, and is full if that cannot be done */
    MAX_HELD_ENDPOINTS = 8,    /* since each of them keeps a buffer */
    MIN_STRIPED_SIZE = 16 << 10,
    MIN_SLICE_SIZE = 256 << 10,
    /* How much may wait for the stripes. Copies get less, so that they are still in the cache when they are sent. */
    MAX_WAITING_COPIES = 512 << 10,
    SLICES_PER_STRIPE = 2,
    /*
     * A revocation copies what is waiting, under the lock. So once all peers together have this much, each gets only
     * one small packet at a time.
     */
    MAX_WAITING_IN_ALL = 32 << 20,
};

/* ---- The primary ---- */

static size_t output_size(const struct endpoint *endpoint)
{
    return endpoint->output ? endpoint->output->end - endpoint->output->start : 0;
}

static void stop_holding(struct endpoint *endpoint)
{
    if (!endpoint->held_prev)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE2(endpoint->module->held, endpoint, held_prev, held_next);
    endpoint->held_prev = NULL;
    endpoint->module->held_count--;
}

void output_drop(struct endpoint *endpoint)
{
    stop_holding(endpoint);
    buffer_release(endpoint->module, endpoint->output);
    endpoint->output = NULL;
}

/* Takes the result of a call that was to write `wanted` bytes to the primary, and returns how many it has written. */
static size_t settle_write(struct endpoint *endpoint, ssize_t result, size_t wanted)
{
    count(endpoint->module, COUNT_SEND_CALLS, 1);
    if (result == (ssize_t)wanted)
        return wanted;
    if (result < 0 && errno == EAGAIN) {
        endpoint->primary.can_write = false;
        poll_watch_primary(endpoint);
        return 0;
    }
    if (result < 0 && !is_transient(errno))
        endpoint->pending_error = errno;
    poll_soon(endpoint); /* only EAGAIN promises an edge */
    mcax_btl_need_progress(endpoint->peer);
    return result > 0 ? (size_t)result : 0;
}

static bool can_write(const struct endpoint *endpoint)
{
    return endpoint->primary.can_write && !endpoint->pending_error && !endpoint->has_failed;
}

static void consume_output(struct endpoint *endpoint, size_t size)
{
    if (size < output_size(endpoint))
        endpoint->output->start += size;
    else
        output_drop(endpoint);
}

bool output_write(struct endpoint *endpoint)
{
    const struct buffer *output = endpoint->output;
    stop_holding(endpoint);
    if (!output || !can_write(endpoint))
        return false;
    const size_t size = output_size(endpoint);
    const size_t written =
        settle_write(endpoint, send_bytes(endpoint->primary.fd, output->bytes + output->start, size), size);
    consume_output(endpoint, written);
    return written > 0;
}

void tcp_flush(void *opaque)
{
    struct module *module = opaque;
    while (module->held)
        output_write(module->held);
}

/* Appends these parts to the output, but for their first `skipped` bytes. */
static void append_output(struct endpoint *endpoint, const struct iovec *parts, size_t part_count, size_t skipped)
{
    for (const struct iovec *part = parts; part < parts + part_count; part++) {
        const size_t offset = smaller(skipped, part->iov_len), size = part->iov_len - offset;
        skipped -= offset;
        if (size == 0 || !buffer_make_room(endpoint, &endpoint->output, size))
            continue;
        memcpy(endpoint->output->bytes + endpoint->output->end, (char *)part->iov_base + offset, size);
        endpoint->output->end += size;
    }
}

static void hold_output(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (output_size(endpoint) >= MAX_OUTPUT) {
        output_write(endpoint);
        return;
    }
    if (!endpoint->held_prev && can_write(endpoint)) {
        if (module->held_count == MAX_HELD_ENDPOINTS)
            output_write(module->held);
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it takes the list's first item for one in no list */
        DL_APPEND2(module->held, endpoint, held_prev, held_next);
        module->held_count++;
    }
    mcax_btl_need_flush(endpoint->peer);
}

static void send_inline(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data, size_t size)
{
    struct frame frame = {(uint32_t)size, FRAME_INLINE, *header};
    struct iovec parts[] = {{NULL, output_size(endpoint)}, {&frame, sizeof frame}, {(void *)data, size}};
    if (size <= MAX_HELD_PACKET || !can_write(endpoint)) {
        append_output(endpoint, parts + 1, 2, 0);
        hold_output(endpoint);
        return;
    }

    const size_t ahead = parts->iov_len;
    if (endpoint->output)
        parts->iov_base = endpoint->output->bytes + endpoint->output->start;
    const size_t written =
        settle_write(endpoint, send_pieces(endpoint->primary.fd, parts, 3), ahead + sizeof frame + size);
    consume_output(endpoint, written);
    if (!endpoint->pending_error)
        append_output(endpoint, parts + 1, 2, written - smaller(written, ahead));
}

/* ---- The stripes ---- */

/* Takes the next few stripes in turn: as many as `size` is worth, of those in `usable`. */
static struct striping choose_striping(struct bulk *bulk, uint32_t usable, size_t size)
{
    struct striping striping = {.size = (uint32_t)size};
    size_t wanted = size < MIN_SLICE_SIZE ? 1 : size / MIN_SLICE_SIZE;
    for (; wanted > 0 && striping.stripes != usable; bulk->next_stripe = (bulk->next_stripe + 1) % MAX_STRIPES) {
        const uint32_t stripe = usable & 1U << bulk->next_stripe;
        striping.stripes |= stripe;
        wanted -= stripe != 0;
    }
    return striping;
}

/* Returns NULL if the endpoint has failed. */
static struct striped_packet *send_striped(struct endpoint *endpoint, const mcax_btl_header_t *header,
                                           const mcax_btl_pieces_t *data)
{
    struct striping striping = choose_striping(endpoint->bulk, endpoint_use_stripes(endpoint), data->size);
    struct striped_packet *packet = packet_start(endpoint, true, striping, data);
    if (!packet)
        return NULL;
    struct frame frame = {(uint32_t)(sizeof striping + data->lead_size), data->owner ? FRAME_GATHERED : FRAME_STRIPED,
                          *header};
    const struct iovec parts[] = {
        {&frame, sizeof frame}, {&striping, sizeof striping}, {(void *)data->lead, data->lead_size}};
    append_output(endpoint, parts, 3, 0);
    hold_output(endpoint);
    count(endpoint->module, COUNT_STRIPED_BYTES, (int64_t)data->size);
    round_start(endpoint->bulk);
    return packet;
}

/* What the core has assembled in the buffer from `reserve` needs no further copy. */
static void send_striped_copy(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data, size_t size)
{
    struct module *module = endpoint->module;
    struct buffer *buffer = module->reserved;
    if (buffer && data == buffer->bytes)
        module->reserved = NULL;
    else if ((buffer = buffer_take(endpoint, size)) != NULL)
        memcpy(buffer->bytes, data, size);
    else
        return;

    struct iovec whole = {buffer->bytes, size};
    struct striped_packet *packet =
        send_striped(endpoint, header, &(mcax_btl_pieces_t){.pieces = &whole, .count = 1, .size = size});
    if (packet)
        packet->buffer = buffer;
    else
        buffer_release(module, buffer);
}

/* ---- The operations ---- */

/* After an error there is never room again, and the core soon hears of the failure. */
static bool is_primary_full(const struct endpoint *endpoint)
{
    return output_size(endpoint) >= MAX_OUTPUT || endpoint->pending_error || endpoint->has_failed;
}

/*
 * A packet of medium size is quickest on the primary. But if those come faster than one connection carries them, they
 * have to be copied anyway, and go to the stripes until these have caught up.
 */
static bool goes_on_stripes(struct endpoint *endpoint, size_t size)
{
    if (size < MIN_STRIPED_SIZE)
        return false;
    const bool is_behind = !endpoint->primary.can_write || (endpoint->bulk && endpoint->bulk->outgoing);
    return (size > MAX_INLINE_SIZE || is_behind) && endpoint_use_stripes(endpoint) != 0;
}

static bool stripes_have_room(struct bulk *bulk, size_t window)
{
    bulk->has_refused |= bulk->outgoing_bytes >= window;
    return bulk->outgoing_bytes < window;
}

static bool has_room(const struct endpoint *endpoint, bool is_striped)
{
    return !is_primary_full(endpoint) && (!is_striped || stripes_have_room(endpoint->bulk, MAX_WAITING_COPIES));
}

mcax_status_t tcp_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    const bool is_striped = goes_on_stripes(endpoint, size);
    if (!has_room(endpoint, is_striped))
        return MCAX_BUSY;
    if (is_striped)
        send_striped_copy(endpoint, header, data, size);
    else
        send_inline(endpoint, header, data, size);
    count(endpoint->module, COUNT_PACKETS, 1);
    return endpoint->has_failed || endpoint->pending_error ? MCAX_BUSY : MCAX_OK;
}

void *tcp_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    struct module *module = endpoint->module;
    if (!has_room(endpoint, goes_on_stripes(endpoint, size)))
        return NULL;
    if (!module->reserved)
        module->reserved = buffer_take(endpoint, module->config.max_send_size);
    return module->reserved ? module->reserved->bytes : NULL;
}

mcax_status_t tcp_can_gather(void *opaque, size_t *most)
{
    struct endpoint *endpoint = opaque;
    const size_t stripes = (size_t)__builtin_popcount(endpoint_use_stripes(endpoint));
    if (stripes == 0)
        return MCAX_UNSUPPORTED;
    const bool is_crowded = endpoint->module->outgoing_bytes >= MAX_WAITING_IN_ALL;
    *most = is_crowded ? MIN_SLICE_SIZE : stripes * USUAL_SLICE_SIZE;
    const size_t window = is_crowded ? 1 : SLICES_PER_STRIPE * *most;
    return !is_primary_full(endpoint) && stripes_have_room(endpoint->bulk, window) ? MCAX_OK : MCAX_BUSY;
}

mcax_status_t tcp_gather(void *opaque, unsigned lane, const mcax_btl_header_t *header, const mcax_btl_pieces_t *data,
                         void *loan)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    struct striped_packet *packet = send_striped(endpoint, header, data);
    if (!packet)
        return MCAX_BUSY;
    packet->loan = loan;
    count(endpoint->module, COUNT_PACKETS, 1);
    count(endpoint->module, COUNT_GATHERED_BYTES, (int64_t)data->size);
    return MCAX_OK;
}
