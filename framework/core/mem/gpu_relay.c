/* The initiator's side of the relay: it cuts a transfer into slices, and takes each through its request and copy. */
#include "core/mem/gpu_relay_buffer.h"

#include "core/mem/gpu_import.h"
#include "core/mem/transfer.h"
#include "core/peer/send_queue.h"

#include <stdlib.h>

/*
 * A buffer is divided into UNITS equal units, and a slice takes adjacent ones. So four slices of a large transfer are
 * under way at once, which keeps both processes copying, and many small transfers need not wait for each other.
 */
enum { UNITS = 64, MAX_SLICE_UNITS = UNITS / 4 };
/* A span lies in the buffer as it does in the local memory, modulo this, so that the GPU can copy it in wide words. */
enum { ALIGNMENT = 16 };

/* The state of one relayed transfer. Its `index` and `offset` say where the next slice begins. */
struct relay {
    struct transfer *transfer;
    struct relay_buffer *buffer;
    struct relay_slice *slices;
    mcax_status_t status;      /* the first failure, as the transfer will end with it */
    struct relay *prev, *next; /* in the buffer's `waiting`. `prev` is NULL once it starts no more slices */
};

enum slice_stage {
    SLICE_COPYING, /* between the local memory and the buffer; or that copy is about to start */
    SLICE_QUEUED,  /* its request waits in the send queue */
    SLICE_SENT,    /* the owner may use its units, until the answer comes */
};

/* It is the `owned` of an internal operation, whose id the answer names. */
struct relay_slice {
    struct op *op;
    struct relay *relay; /* NULL if that was halted, and has left the slice to wait for its answer alone */
    struct relay_buffer *buffer;
    struct relay_slice *prev, *next;
    enum slice_stage stage;
    bool is_put;
    uint64_t source; /* the grant or the send */
    uint64_t units, bytes;
    mcax_btl_attachment_t mapping; /* of the buffer, for the local copy */
    size_t count;
    mcax_span_t spans[]; /* `count` for the local copy, and then as many for the request */
};

static void feed_buffer(struct op *op);

/* ---- Choosing it ---- */

bool relay_is_possible(const struct peer *peer)
{
    const mcax_t *mcax = peer->mcax;
    return gpu_ops(mcax) && !mcax->config.require_direct && mcax->config.relay_buffer_size > 0 && peer->info.is_local &&
           !peer->is_self && gpu_import_is_needed(peer) && btl_may_expose(peer, 1, true);
}

/*
 * An import can fail for many reasons, and most would make that of the relay buffer fail too. The exception is that
 * CUDA IPC fails between PID namespaces, and then at least one of the two processes cannot see the other's pid.
 */
enum relay_offer relay_make_offer(const struct peer *peer, const mcax_gpu_memory_t *memory, bool has_rkey)
{
    if (!relay_is_possible(peer))
        return RELAY_NOT_OFFERED;
    if (!has_rkey)
        return memory->unshareable ? RELAY_OFFERED : RELAY_NOT_OFFERED;
    return peer->info.pid == 0 ? RELAY_OFFERED : RELAY_OFFERED_ACROSS_NAMESPACES;
}

bool relay_accepts_offer(const struct peer *peer, unsigned offer)
{
    const bool applies = offer == RELAY_OFFERED || (offer == RELAY_OFFERED_ACROSS_NAMESPACES && peer->info.pid == 0);
    return applies && relay_is_possible(peer) && gpu_ops(peer->mcax)->allocate_shareable &&
           gpu_ops(peer->mcax)->free_shareable;
}

void relay_log(const struct peer *peer, const char *reason, bool has_rkey)
{
    bool *has_warned = &mem_of(peer->mcax)->relay.has_warned;
    mcax_log(peer->mcax->instance, *has_warned ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s: GPU memory is staged through a GPU buffer, which takes a second copy and the owner's help: %s%s",
             peer_name(peer).text, reason,
             has_rkey ? ". The peer is in another PID namespace, where that can fail; let the two processes share one"
                      : "");
    *has_warned = true;
}

/* ---- Declines ---- */

/* A local queue whose latest relayed transfer with a peer was declined. Another GPU's success says nothing about it. */
struct declined_queue {
    const mcax_gpu_queue_t *queue;
    struct declined_queue *next;
};

static struct declined_queue *find_declined(const struct transfer *transfer)
{
    struct declined_queue *declined;
    LL_SEARCH_SCALAR(peer_mem(transfer->op->peer)->relay.declined, declined, queue, transfer->request.gpu);
    return declined;
}

/* Returns the status by which zcopy.c knows a decline. The protocol then stages the whole transfer through the host. */
static mcax_status_t decline(const struct transfer *transfer, const char *reason)
{
    struct peer *peer = transfer->op->peer;
    struct declined_queue *declined = find_declined(transfer) ? NULL : malloc(sizeof *declined);
    if (declined) {
        declined->queue = transfer->request.gpu;
        LL_PREPEND(peer_mem(peer)->relay.declined, declined);
    }
    atomic_store_explicit(&peer_mem(peer)->relay.has_declined, true, memory_order_relaxed);
    gpu_log_staging(peer, reason);
    return MCAX_UNSUPPORTED;
}

static void forget_decline(const struct transfer *transfer)
{
    struct peer_mem *mem = peer_mem(transfer->op->peer);
    struct declined_queue *declined = find_declined(transfer);
    if (declined)
        LL_DELETE(mem->relay.declined, declined);
    free(declined);
    atomic_store_explicit(&mem->relay.has_declined, mem->relay.declined != NULL, memory_order_relaxed);
}

void relay_on_peer_gone(struct peer *peer)
{
    struct declined_queue *declined, *next;
    LL_FOREACH_SAFE(peer_mem(peer)->relay.declined, declined, next)
        free(declined);
    peer_mem(peer)->relay.declined = NULL;
}

/* ---- Ending ---- */

static bool is_halted(const struct relay *relay)
{
    return atomic_load(&relay->transfer->phase) < TRANSFER_WAITING;
}

static void stop_slicing(struct relay *relay)
{
    if (!relay->prev)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(relay->buffer->waiting, relay);
    relay->prev = NULL;
    if (relay->buffer->waiting)
        op_defer(relay->buffer->op, feed_buffer);
}

static void free_slice(struct relay_slice *slice)
{
    struct relay_buffer *buffer = slice->buffer;
    if (slice->relay)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(slice->relay->slices, slice);
    else
        buffer->stray_puts -= slice->is_put;
    buffer->busy_units &= ~slice->units;
    buffer->users--;
    if (buffer->waiting)
        op_defer(buffer->op, feed_buffer);
    op_finish(slice->op);
}

/*
 * A transfer that has only failed still waits for its answers. It may be repeated through the host, and a late slice of
 * a put could then overwrite newer bytes.
 */
static void drop_slices(struct relay *relay)
{
    struct relay_slice *slice, *next;
    DL_FOREACH_SAFE(relay->slices, slice, next) {
        if (slice->stage == SLICE_QUEUED) {
            free_slice(slice);
        } else if (slice->stage == SLICE_SENT && is_halted(relay)) {
            DL_DELETE(relay->slices, slice);
            slice->relay = NULL;
            relay->buffer->stray_puts += slice->is_put;
        }
    }
}

/* Ends the transfer if nothing is left to wait for. Not inside a btl's call. */
static void settle_relay(struct op *op)
{
    struct transfer *transfer = op->transfer;
    struct relay *relay = transfer->relay;
    if (relay->status == MCAX_OK && is_halted(relay) && (relay->prev || relay->slices))
        relay->status = MCAX_CANCELLED;
    if (relay->status != MCAX_OK) {
        stop_slicing(relay);
        drop_slices(relay);
    }
    if (relay->prev || relay->slices)
        return;
    if (relay->status == MCAX_OK) {
        context_count(op->mcax, COUNT_RELAYED_BYTES, (int64_t)transfer->request.bytes);
        forget_decline(transfer);
    }
    transfer_set_result(transfer, relay->status, relay->status == MCAX_REVOKED ? REVOKED_ERROR : NULL);
    transfer->relay = NULL;
    relay->buffer->users--;
    free(relay);
    transfer_end_soon(transfer);
}

void relay_on_halt(struct transfer *transfer)
{
    op_defer(transfer->op, settle_relay);
}

/* MCAX_REVOKED ends the transfer, and any other failure declines it. */
static void fail_relay(struct relay *relay, mcax_status_t status, const char *reason)
{
    if (relay->status == MCAX_OK && is_halted(relay))
        relay->status = MCAX_CANCELLED;
    else if (relay->status == MCAX_OK)
        relay->status = status == MCAX_REVOKED ? status : decline(relay->transfer, reason);
    stop_slicing(relay);
    op_defer(relay->transfer->op, settle_relay);
}

/* Safe inside a btl's call. */
static void end_slice(struct relay_slice *slice, mcax_status_t status, const char *reason)
{
    struct relay *relay = slice->relay;
    free_slice(slice);
    if (relay && status != MCAX_OK)
        fail_relay(relay, status, reason);
    else if (relay)
        op_defer(relay->transfer->op, settle_relay);
}

/* Its transfer has been halted. The buffer is never used again, so the units need not wait for the peer. */
static void abandon_slice(struct op *op)
{
    if (!op->transfer)
        end_slice(op->owned, MCAX_PEER_LOST, "");
}

static const struct op_type slice_type = {.abandon = abandon_slice, .is_part_of_relay = true};

static bool may_go_on(const struct relay_slice *slice)
{
    return slice->relay->status == MCAX_OK && !is_halted(slice->relay);
}

/* ---- The request ---- */

static bool emit_request(struct op *op)
{
    struct relay_slice *slice = op->owned;
    const struct relay_buffer *buffer = slice->buffer;
    const struct relay_request request = {(uint32_t)slice->count, (uint32_t)buffer->rkey_size};
    const size_t spans_size = slice->count * sizeof(mcax_span_t);
    const size_t size = sizeof request + spans_size + buffer->rkey_size;
    char *data = btl_reserve(op->peer, op->lane, size);
    if (!data)
        return false;
    char *spans = mempcpy(data, &request, sizeof request);
    memcpy(mempcpy(spans, slice->spans + slice->count, spans_size), buffer->rkey, buffer->rkey_size);

    const uint8_t type = slice->relay->transfer->op->type->is_one_sided ? PACKET_RELAY : PACKET_RELAY_MESSAGE;
    if (!btl_send(op->peer, op->lane, (struct packet){type, slice->is_put, op->id, slice->source, buffer->size}, data,
                  size))
        return false;
    slice->stage = SLICE_SENT;
    op_dequeue(op);
    return true;
}

static void queue_request(struct relay_slice *slice)
{
    slice->stage = SLICE_QUEUED;
    sendq_push_interleaved(slice->op, emit_request);
}

/* ---- The local copy ---- */

static void on_copy_ended(struct op *op, mcax_status_t status, const char *error)
{
    struct relay_slice *slice = op->owned;
    if (status != MCAX_OK || !slice->is_put)
        end_slice(slice, status, error ? error : mcax_status_name(status));
    else if (may_go_on(slice))
        queue_request(slice);
    else
        end_slice(slice, MCAX_CANCELLED, "");
}

static void on_copy_declined(struct op *op, struct zcopy_decline unused)
{
    (void)unused;
    end_slice(op->owned, MCAX_NO_RESOURCE, "no memory is left for a copy with the relay buffer");
}

static void start_copy(struct op *op)
{
    static const struct zcopy_callbacks callbacks = {on_copy_ended, on_copy_declined};
    struct relay_slice *slice = op->owned;
    if (!may_go_on(slice)) {
        end_slice(slice, MCAX_CANCELLED, "");
        return;
    }
    const mcax_transfer_t request = {slice->is_put,         slice->relay->transfer->request.base,
                                     slice->spans,          slice->count,
                                     .bytes = slice->bytes, .gpu = slice->buffer->queue};
    zcopy_start(op, PATH_GPU_COPY, &slice->mapping, &request, &callbacks);
}

static void queue_copy(struct relay_slice *slice)
{
    slice->stage = SLICE_COPYING;
    op_defer(slice->op, start_copy);
}

/* ---- The answer ---- */

/* The text comes from the peer, and may end up on a terminal. */
static void read_refusal(struct reason *reason, const char *text, size_t size)
{
    reason_set(reason, "the owner cannot copy with the relay buffer: %.*s", (int)smaller(size, sizeof reason->text),
               size > 0 ? text : "");
    for (char *at = reason->text; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
}

bool relay_on_answer(struct peer *peer, struct packet packet, const void *reason, size_t size)
{
    struct op *op = peer_find_op(peer, packet.op, &slice_type);
    struct relay_slice *slice = op ? op->owned : NULL;
    if (!slice || slice->stage != SLICE_SENT)
        return false;
    if (packet.detail == 0 && slice->relay && !slice->is_put) {
        queue_copy(slice);
    } else if (packet.detail == 0 || -packet.detail == MCAX_REVOKED) {
        end_slice(slice, -packet.detail, "");
    } else {
        struct reason refusal;
        read_refusal(&refusal, reason, size);
        if (-packet.detail == MCAX_UNREACHABLE)
            relay_buffer_fail(slice->buffer, MCAX_SYSTEM, refusal.text);
        end_slice(slice, MCAX_SYSTEM, refusal.text);
    }
    return true;
}

/* ---- Cutting slices ---- */

static size_t unit_size(const struct relay_buffer *buffer)
{
    return buffer->size / UNITS / ALIGNMENT * ALIGNMENT;
}

/* The grant or the send that a span is in; see relay_attachment. */
static uint64_t source_of(const struct transfer *transfer, size_t index)
{
    return *(const uint64_t *)(transfer->attachments ? transfer->attachments[index] : transfer->attachment)->handle;
}

/* What the next slice takes of a transfer's spans. */
struct cut {
    size_t count;
    uint64_t room;        /* in the buffer, with the gaps between the spans */
    size_t index, offset; /* where the slice after it begins */
};

/* If `slice` is not NULL, this also writes its spans, for a place that begins at `start` in the buffer. */
static struct cut cut_slice(const struct relay *relay, struct relay_slice *slice, uint64_t start)
{
    const struct transfer *transfer = relay->transfer;
    const mcax_transfer_t *request = &transfer->request;
    const uint64_t most = MAX_SLICE_UNITS * unit_size(relay->buffer), source = source_of(transfer, transfer->index);
    const size_t max_spans = relay_buffer_max_spans(relay->buffer);
    struct cut cut = {.index = transfer->index, .offset = transfer->offset};
    while (cut.index < request->count && cut.count < max_spans && source_of(transfer, cut.index) == source) {
        const mcax_span_t *span = &request->spans[cut.index];
        const uint64_t local = span->local + cut.offset;
        const uint64_t at = cut.room + ((uintptr_t)request->base + local - cut.room) % ALIGNMENT;
        if (at >= most)
            break;
        const uint64_t size = smaller(span->size - cut.offset, most - at);
        if (slice) {
            slice->spans[cut.count] = (mcax_span_t){local, start + at, size};
            slice->spans[slice->count + cut.count] = (mcax_span_t){start + at, span->remote + cut.offset, size};
            slice->bytes += size;
        }
        cut.count++;
        cut.room = at + size;
        cut.offset = (cut.offset + size) % span->size;
        cut.index += cut.offset == 0;
    }
    return cut;
}

/* Returns false if the buffer has no room for the next slice now. */
static bool start_slice(struct relay *relay)
{
    struct transfer *transfer = relay->transfer;
    struct relay_buffer *buffer = relay->buffer;
    const struct cut cut = cut_slice(relay, NULL, 0);
    const size_t unit = unit_size(buffer), unit_count = (cut.room + unit - 1) / unit;
    const uint64_t units = ((uint64_t)1 << unit_count) - 1;
    size_t first = 0;
    while (first + unit_count <= UNITS && (buffer->busy_units & units << first))
        first++;
    if (first + unit_count > UNITS)
        return false;

    struct relay_slice *slice = malloc(sizeof *slice + 2 * cut.count * sizeof *slice->spans);
    struct op *op = slice ? op_create(buffer->mcax, &slice_type) : NULL;
    if (!op || !mcax_btl_proceed(&transfer->request)) {
        if (op)
            op_finish(op);
        free(slice);
        fail_relay(relay, MCAX_NO_RESOURCE, "no memory is left to describe a slice for the relay buffer");
        return true;
    }
    *slice = (struct relay_slice){.op = peer_adopt_op(buffer->op->peer, op),
                                  .relay = relay,
                                  .buffer = buffer,
                                  .is_put = transfer->request.is_put,
                                  .source = source_of(transfer, transfer->index),
                                  .units = units << first,
                                  .mapping = {.mapped = buffer->base, .gpu = buffer->queue},
                                  .count = cut.count};
    op->owned = slice;
    op->size = 0;
    cut_slice(relay, slice, first * unit);
    DL_APPEND(relay->slices, slice);
    buffer->busy_units |= slice->units;
    buffer->users++;
    buffer->is_recent = true;
    transfer->index = cut.index;
    transfer->offset = cut.offset;
    if (cut.index == transfer->request.count)
        stop_slicing(relay);
    (slice->is_put ? queue_copy : queue_request)(slice);
    return true;
}

/*
 * Gives the free units to the transfers that wait, in their order. The owner's copies can end in any order, so none
 * starts while a slice of a halted put could still overwrite its bytes.
 */
static void feed_buffer(struct op *op)
{
    struct relay_buffer *buffer = *relay_buffer_of(op);
    while (buffer->stage == BUFFER_FAILED && buffer->waiting)
        fail_relay(buffer->waiting, buffer->status, buffer->reason.text);
    if (buffer->stage != BUFFER_READY || buffer->stray_puts > 0 || peer_is_lost(op->peer))
        return;
    while (buffer->waiting && start_slice(buffer->waiting))
        continue;
}

void relay_start(struct transfer *transfer)
{
    struct op *op = transfer->op;
    if (peer_is_lost(op->peer)) {
        transfer_set_result(transfer, MCAX_PEER_LOST, peer_reason(op->peer));
        transfer_end_soon(transfer);
        return;
    }
    struct relay *relay = malloc(sizeof *relay);
    struct relay_buffer *buffer = relay ? relay_buffer_acquire(op->peer, transfer->request.gpu, feed_buffer) : NULL;
    if (!buffer) {
        const char *reason = relay ? mcax_last_error() : "no memory is left to describe a relayed transfer";
        transfer_set_result(transfer, decline(transfer, reason), NULL);
        transfer_end_soon(transfer);
        free(relay);
        return;
    }
    *relay = (struct relay){.transfer = transfer, .buffer = buffer};
    transfer->relay = relay;
    DL_APPEND(buffer->waiting, relay);
    op_defer(buffer->op, feed_buffer);
    op_note_long(op);
}
