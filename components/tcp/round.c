/* Rounds: the socket calls on an endpoint's stripes, which a task makes outside the context's lock. */
#include "tcp.h"

#include <errno.h>
#include <limits.h>

static struct bulk *bulk_of(mcax_task_t *task)
{
    return (struct bulk *)((char *)task - offsetof(struct bulk, round.task));
}

/* ---- Without the context's lock ---- */

static void advance_slice(struct slice *slice, size_t size)
{
    slice->left -= size;
    for (; slice->count > 0 && size >= slice->pieces->iov_len; slice->count--)
        size -= slice->pieces++->iov_len;
    if (size > 0)
        *slice->pieces = (struct iovec){(char *)slice->pieces->iov_base + size, slice->pieces->iov_len - size};
}

/* The kernel copies one piece after another, and would wait for each one's page walk. Started here, those overlap. */
static void prefetch_pieces(const struct iovec *pieces, size_t piece_count)
{
    for (size_t i = 1; i < piece_count; i++) {
        __builtin_prefetch(pieces[i].iov_base, 0, 2);
        __builtin_prefetch((char *)pieces[i].iov_base + 64, 0, 2);
    }
}

void socket_call_make(struct socket_call *call)
{
    struct slice *slice = call->slice;
    if (slice->count == 0) /* it was recalled after a failure */
        return;
    const int fd = call->stripe->socket.fd;
    const size_t piece_count = smaller(slice->count, IOV_MAX);
    if (call->is_send)
        prefetch_pieces(slice->pieces, piece_count);
    const ssize_t moved =
        call->is_send ? send_pieces(fd, slice->pieces, piece_count) : receive_pieces(fd, slice->pieces, piece_count);
    if (moved > 0)
        advance_slice(slice, (size_t)moved);
    else
        call->error = moved == 0 ? END_OF_STREAM : errno;
}

static bool run_round(mcax_task_t *task)
{
    struct bulk *bulk = bulk_of(task);
    struct round *round = &bulk->round;
    pthread_mutex_lock(&round->mutex);
    thread_pool_run(&bulk->endpoint->module->threads, round->calls, round->count);
    round->has_run = true;
    pthread_mutex_unlock(&round->mutex);
    return false;
}

/* ---- With it ---- */

static void settle_send(struct endpoint *endpoint, const struct socket_call *call)
{
    struct stripe *stripe = call->stripe;
    struct slice *slice = call->slice;
    stripe->socket.can_write |= call->error != EAGAIN;
    count(endpoint->module, COUNT_SEND_CALLS, 1);
    if (call->error != 0 && call->error != EAGAIN && !is_transient(call->error))
        endpoint->pending_error = call->error;
    if (slice->left > 0)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(stripe->outgoing, slice);
    if (--slice->packet->unfinished == 0)
        packet_finish(endpoint, slice->packet);
}

static void settle_receive(struct endpoint *endpoint, const struct socket_call *call)
{
    call->stripe->socket.can_read |= call->error != EAGAIN;
    if (call->error == 0)
        mcax_btl_note_arrival(endpoint->peer);
    else if (call->error == EFAULT)
        packet_on_fault(endpoint, call->slice);
    else if (call->error != EAGAIN && !is_transient(call->error))
        endpoint_fail_call(endpoint, call->error);
    if (call->slice->left > 0)
        return;
    call->stripe->incoming = NULL;
    call->slice->packet->unfinished--;
}

/*
 * The core runs no task of a peer that it has lost. But after mcax_disconnect the peer is still owed the packets that
 * were sent before, so such a round is made here, under the lock.
 */
static void finish_round(mcax_task_t *task)
{
    struct bulk *bulk = bulk_of(task);
    struct endpoint *endpoint = bulk->endpoint;
    struct round *round = &bulk->round;
    round->is_queued = false;
    if (endpoint->has_failed)
        return;
    if (!round->has_run)
        run_round(task);
    for (const struct socket_call *call = round->calls; call < round->calls + round->count; call++)
        (call->is_send ? settle_send : settle_receive)(endpoint, call);
    if (bulk->incoming && bulk->incoming->unfinished == 0 && !endpoint->has_failed)
        input_finish_striped(endpoint);

    poll_after_round(endpoint);
}

void round_init(struct round *round)
{
    round->task = (mcax_task_t){.run = run_round, .finish = finish_round};
    pthread_mutex_init(&round->mutex, NULL);
}

/* A socket's flag is cleared before its call, and not after, or an edge that came meanwhile would be lost. */
bool round_start(struct bulk *bulk)
{
    struct round *round = &bulk->round;
    if (round->is_queued || (!bulk->outgoing && !bulk->incoming))
        return false;
    round->count = 0;
    for (struct stripe *stripe = bulk->stripes; stripe < bulk->stripes + MAX_STRIPES; stripe++) {
        if (stripe->outgoing && stripe->socket.can_write && !bulk->endpoint->pending_error) {
            round->calls[round->count++] = (struct socket_call){stripe, stripe->outgoing, .is_send = true};
            stripe->socket.can_write = false;
        }
        if (stripe->incoming && stripe->socket.can_read) {
            round->calls[round->count++] = (struct socket_call){stripe, stripe->incoming, .is_send = false};
            stripe->socket.can_read = false;
        }
    }
    if (round->count == 0)
        return false;
    round->is_queued = true;
    round->has_run = false;
    mcax_btl_defer(bulk->endpoint->peer, &round->task);
    return true;
}
