/* A large packet's life: cutting it into slices, taking the application's memory back from it, and its end. */
#include "tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A position in a list of pieces. */
struct source {
    const struct iovec *piece;
    size_t offset;
};

/* Fills the slice's own list with the next `left` bytes of the source. */
static void cut_slice(struct slice *slice, struct source *source)
{
    for (size_t wanted = slice->left; wanted > 0;) {
        const size_t size = smaller(source->piece->iov_len - source->offset, wanted);
        slice->pieces[slice->count++] = (struct iovec){(char *)source->piece->iov_base + source->offset, size};
        wanted -= size;
        source->offset += size;
        if (source->offset == source->piece->iov_len)
            *source = (struct source){source->piece + 1, 0};
    }
}

struct striped_packet *packet_start(struct endpoint *endpoint, bool is_send, struct striping striping,
                                    const mcax_btl_pieces_t *data)
{
    /* Each cut between two slices can split one piece. */
    struct striped_packet *packet = malloc(sizeof *packet + (data->count + MAX_STRIPES) * sizeof *packet->pieces);
    if (!packet) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a packet");
        endpoint_fail(endpoint);
        return NULL;
    }
    *packet = (struct striped_packet){.size = data->lead_size + data->size, .owner = data->owner};

    struct bulk *bulk = endpoint->bulk;
    struct source source = {data->pieces, 0};
    struct iovec *next_piece = packet->pieces;
    size_t left = data->size;
    for (uint32_t stripes = striping.stripes; stripes != 0; stripes &= stripes - 1) {
        struct stripe *stripe = &bulk->stripes[__builtin_ctz(stripes)];
        struct slice *slice = &packet->slices[packet->slice_count++];
        *slice = (struct slice){packet, next_piece, .left = smaller(left, slice_size(striping))};
        cut_slice(slice, &source);
        next_piece += slice->count;
        left -= slice->left;
        if (is_send)
            DL_APPEND(stripe->outgoing, slice);
        else
            stripe->incoming = slice;
    }
    packet->unfinished = packet->slice_count;

    if (is_send) {
        DL_APPEND(bulk->outgoing, packet);
        bulk->outgoing_bytes += packet->size;
        endpoint->module->outgoing_bytes += packet->size;
    } else {
        bulk->incoming = packet;
    }
    return packet;
}

static void end_loan(struct striped_packet *packet, bool will_be_sent)
{
    if (packet->loan)
        (will_be_sent ? mcax_btl_return : mcax_btl_return_unsent)(packet->loan);
    packet->loan = NULL;
    packet->owner = NULL;
}

void packet_finish(struct endpoint *endpoint, struct striped_packet *packet)
{
    struct bulk *bulk = endpoint->bulk;
    if (packet == bulk->incoming) {
        bulk->incoming = NULL;
    } else {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(bulk->outgoing, packet);
        bulk->outgoing_bytes -= packet->size;
        endpoint->module->outgoing_bytes -= packet->size;
    }
    end_loan(packet, packet->unfinished == 0);
    buffer_release(endpoint->module, packet->buffer);
    free(packet);
}

/* ---- Recalling. The caller holds the round's mutex ---- */

static size_t bytes_left(const struct striped_packet *packet)
{
    size_t left = 0;
    for (size_t i = 0; i < packet->slice_count; i++)
        left += packet->slices[i].left;
    return left;
}

/*
 * The pieces may lie in a file that has shrunk since they were queued, so the kernel copies them, unless a seccomp
 * filter forbids that. Returns false if some of them are missing.
 */
static bool copy_unsent(const struct slice *slice, char *to)
{
    const ssize_t copied =
        process_vm_writev(getpid(), slice->pieces, slice->count, &(struct iovec){to, slice->left}, 1, 0);
    if (copied >= 0 || errno == EFAULT)
        return copied == (ssize_t)slice->left;
    for (size_t i = 0; i < slice->count; i++)
        to = mempcpy(to, slice->pieces[i].iov_base, slice->pieces[i].iov_len);
    return true;
}

/* Returns false as copy_unsent does. */
static bool move_slices_to_buffer(struct striped_packet *packet, bool is_send)
{
    char *to = packet->buffer->bytes;
    for (struct slice *slice = packet->slices; slice < packet->slices + packet->slice_count; slice++) {
        if (slice->left == 0)
            continue;
        if (is_send && !copy_unsent(slice, to))
            return false;
        *slice->pieces = (struct iovec){to, slice->left};
        slice->count = 1;
        to += slice->left;
    }
    return true;
}

/*
 * The frame has promised the rest of the packet, so that must still be sent or read, or the stripes would fall out of
 * step. On a broken connection it no longer matters.
 */
static void recall_packet(struct endpoint *endpoint, struct striped_packet *packet, bool is_send)
{
    const size_t left = bytes_left(packet);
    const bool is_broken = endpoint->has_failed || (is_send && endpoint->pending_error);
    if (left > 0 && !is_broken)
        packet->buffer = buffer_take(endpoint, left);
    const bool is_moved = packet->buffer && move_slices_to_buffer(packet, is_send);
    if (packet->buffer && !is_moved)
        endpoint_fail_call(endpoint, EFAULT);
    if (is_moved) {
        count(endpoint->module, COUNT_RECALLED_BYTES, (int64_t)left);
    } else {
        for (size_t i = 0; i < packet->slice_count; i++)
            packet->slices[i].count = 0; /* a round that is queued then leaves it alone */
    }
    end_loan(packet, left == 0 || is_moved);
}

/*
 * The socket keeps the bytes that it could not store, so the rest of the packet can still be read into a buffer. One
 * that has a buffer by now was recalled after the call, or has faulted in another slice too. No round is running.
 */
void packet_on_fault(struct endpoint *endpoint, const struct slice *slice)
{
    struct striped_packet *packet = slice->packet;
    if (!packet->owner)
        return;
    const mcax_btl_pieces_t rest = {
        .pieces = slice->pieces, .count = slice->count, .size = slice->left, .owner = packet->owner};
    if (mcax_btl_note_place_fault(endpoint->peer, &packet->header, &rest))
        recall_packet(endpoint, packet, false);
    else
        endpoint_fail_call(endpoint, EFAULT);
}

static bool is_affected(const struct striped_packet *packet, const void *owner)
{
    return packet && packet->owner && (!owner || packet->owner == owner);
}

/*
 * The mutex is taken only if the memory is in use. The wait for it is one round at most, none of whose calls blocks,
 * and no further round can start, since the caller has the context's lock.
 */
void tcp_recall(void *opaque, const void *owner, bool is_over)
{
    struct endpoint *endpoint = opaque;
    struct bulk *bulk = endpoint->bulk;
    endpoint->has_failed |= is_over;
    if (!bulk)
        return;
    struct striped_packet *packet = bulk->outgoing;
    while (packet && !is_affected(packet, owner))
        packet = packet->next;
    if (!packet && !is_affected(bulk->incoming, owner))
        return;

    pthread_mutex_lock(&bulk->round.mutex);
    for (; packet; packet = packet->next)
        if (is_affected(packet, owner))
            recall_packet(endpoint, packet, true);
    if (is_affected(bulk->incoming, owner))
        recall_packet(endpoint, bulk->incoming, false);
    pthread_mutex_unlock(&bulk->round.mutex);
}
