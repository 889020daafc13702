/* Reading frames from the primary, and delivering their packets in order. Nothing that a peer sends is trusted. */
#include "tcp.h"

#include <errno.h>
#include <string.h>

/* One call reads a whole packet of medium size, or a few thousand small ones. That bounds the time under the lock. */
enum { READ_SIZE = MAX_INLINE_SIZE + sizeof(struct frame) };

/* ---- Striped packets ---- */

static bool is_valid_striping(const struct bulk *bulk, struct striping striping)
{
    if (!bulk || striping.stripes == 0 || (striping.stripes & ~bulk->own_stripes) != 0)
        return false;
    const size_t each = slice_size(striping), all_but_last = (size_t)__builtin_popcount(striping.stripes) - 1;
    return each <= MAX_SLICE_SIZE && each * all_but_last < striping.size;
}

/* The packet goes straight to its destination if the core names one, and otherwise into a buffer. */
static void begin_striped(struct endpoint *endpoint, const struct frame *frame, const char *body)
{
    struct striping striping = {0};
    if (frame->size >= sizeof striping && frame->size - sizeof striping <= MCAX_BTL_MAX_LEAD)
        memcpy(&striping, body, sizeof striping);
    if (!is_valid_striping(endpoint->bulk, striping) || !mcax_btl_note_arrival(endpoint->peer)) {
        endpoint_fail_protocol(endpoint);
        return;
    }

    /* The two ends of a piece can lie in ranges that are cut differently, so this end may have more pieces. */
    struct iovec *pieces = endpoint->module->placed_pieces;
    const mcax_btl_pieces_t asked = {body + sizeof striping, frame->size - sizeof striping, pieces, MAX_PLACED_PIECES,
                                     .size = striping.size};
    mcax_btl_pieces_t data = asked;
    struct buffer *buffer = NULL;
    const bool is_placed = frame->kind == FRAME_GATHERED && mcax_btl_place(endpoint->peer, &frame->header, &data);
    if (!is_placed) {
        buffer = buffer_take(endpoint, asked.lead_size + asked.size);
        if (!buffer)
            return;
        *pieces = (struct iovec){mempcpy(buffer->bytes, asked.lead, asked.lead_size), asked.size};
        data = asked;
        data.count = 1;
    }

    struct striped_packet *packet = packet_start(endpoint, false, striping, &data);
    if (!packet) {
        buffer_release(endpoint->module, buffer);
        return;
    }
    packet->header = frame->header;
    packet->buffer = buffer;
    packet->is_placed = is_placed;
    count(endpoint->module, COUNT_PLACED_BYTES, is_placed ? (int64_t)data.size : 0);
}

/* ---- Frames ---- */

/* Handles the frames that are complete, up to and including a striped one. */
static void handle_frames(struct endpoint *endpoint)
{
    struct buffer *input = endpoint->input;
    struct frame frame;
    while (input->end - input->start >= sizeof frame && input_is_open(endpoint)) {
        const char *body = input->bytes + input->start + sizeof frame;
        memcpy(&frame, body - sizeof frame, sizeof frame);
        if (frame.size > MAX_SEND_SIZE || frame.kind > FRAME_GATHERED) {
            endpoint_fail_protocol(endpoint);
            break;
        }
        if (input->end - input->start - sizeof frame < frame.size) {
            mcax_btl_note_arrival(endpoint->peer);
            break;
        }
        input->start += sizeof frame + frame.size;
        if (frame.kind == FRAME_INLINE)
            mcax_btl_deliver(endpoint->peer, &frame.header, body, frame.size);
        else
            begin_striped(endpoint, &frame, body);
    }
    if (input->start == input->end) {
        buffer_release(endpoint->module, input);
        endpoint->input = NULL;
    }
}

bool input_read(struct endpoint *endpoint)
{
    if (!buffer_make_room(endpoint, &endpoint->input, READ_SIZE))
        return true;
    struct buffer *input = endpoint->input;
    const ssize_t got = receive_bytes(endpoint->primary.fd, input->bytes + input->end, READ_SIZE);
    if (got <= 0) {
        const int error = got == 0 ? END_OF_STREAM : errno;
        endpoint->primary.can_read = error != EAGAIN;
        if (input->start == input->end) {
            buffer_release(endpoint->module, input);
            endpoint->input = NULL;
        }
        if (error != EAGAIN && !is_transient(error))
            endpoint_fail_call(endpoint, endpoint->pending_error ? endpoint->pending_error : error);
        return error != EAGAIN;
    }

    /* A short read has emptied the socket, so whatever comes later makes a new edge. */
    endpoint->primary.can_read = got == READ_SIZE || endpoint->primary.has_ended;
    input->end += (size_t)got;
    handle_frames(endpoint);
    return true;
}

void input_finish_striped(struct endpoint *endpoint)
{
    struct striped_packet *packet = endpoint->bulk->incoming;
    mcax_btl_deliver(endpoint->peer, &packet->header, packet->is_placed ? NULL : packet->buffer->bytes, packet->size);
    packet_finish(endpoint, packet);
    if (endpoint->input)
        handle_frames(endpoint);
}
