/*
 * One-sided operations that take time: a transfer where the btl has one, else packets for the owner to serve.
 * An operation stays until every answer that it is owed has come, so no late packet can be taken for another's.
 */
#include "core/gpu.h"
#include "core/remote.h"
#include "core/transfer.h"

#include <stdlib.h>

static void end(struct op *op, mcax_status_t status, const char *error)
{
    mcax_remote_t *remote = op->access.remote;
    if (likely(status == MCAX_OK))
        op_succeed(op);
    else
        op_fail(op, status, "%s", error ? error : remote_reason(remote, status));
    remote->ops--;
    if (unlikely(remote->status != MCAX_OK || remote->is_detached))
        remote_settle(remote);
}

static void cancel_request(struct op *op)
{
    if (op->transfer)
        transfer_cancel(op->transfer);
    else if (!op->access.has_begun)
        end(op, MCAX_CANCELLED, NULL);
}

static void abandon_request(struct op *op)
{
    if (!op->transfer)
        end(op, MCAX_PEER_LOST, NULL);
}

static const struct op_type request_type = {.cancel = cancel_request, .abandon = abandon_request};

/* ---- In packets ---- */

static bool emit_request(struct op *op, enum packet_type type, bool is_last, uint64_t offset, const void *data,
                         size_t size)
{
    const struct packet packet = {type, is_last, op->id, op->access.remote->hold, offset};
    if (!(type == PACKET_PUT ? outbox_lend(op, packet, data, size)
                             : outbox_emit(op->peer, op->lane, packet, data, size)))
        return false;
    op->access.has_begun = true;
    op->access.answers_due += is_last || type == PACKET_GET;
    if (is_last)
        op_dequeue(op);
    return true;
}

static struct side local_side(const struct op *op)
{
    return (struct side){op->data, false, op->size >= 2 * mcax_caches().private_size};
}

/* A put that is bound to fail ends early. */
static bool emit_put_until(struct op *op, struct cursor after, size_t taken, enum packet_type type, uint64_t argument,
                           const void *data, size_t size)
{
    bool is_last = cursor_is_at_end(&after) || op->access.remote->status != MCAX_OK;
    if (!emit_request(op, type, is_last, argument, data, size))
        return false;
    op->access.next = after;
    if (unlikely(op->gpu) && is_last)
        stage_close_window(op->mcax, op->gpu);
    else if (unlikely(op->gpu))
        stage_consume(op->gpu, taken);
    return true;
}

/* `staged` is NULL, or the next `most` bytes. */
static bool emit_packed_put(struct op *op, const char *staged, size_t most)
{
    struct cursor next = op->access.next, listed = next;
    size_t count, bytes = cursor_measure(next, smaller(outbox_room(op->peer), most + sizeof(struct piece)),
                                         sizeof(struct piece), &count);
    size_t list_size = count * sizeof(struct piece);
    char *data = outbox_reserve(op->peer, op->lane, list_size + bytes);
    if (!data)
        return false;
    for (size_t i = 0, left = bytes; i < count; i++) {
        const struct piece piece = {listed.span->remote + listed.offset, smaller(cursor_left_in_span(&listed), left)};
        memcpy(data + i * sizeof piece, &piece, sizeof piece);
        cursor_step(&listed, piece.size);
        left -= piece.size;
    }
    if (staged)
        memcpy(data + list_size, staged, bytes);
    else
        cursor_gather(&next, local_side(op), data + list_size, bytes);
    return emit_put_until(op, listed, bytes, PACKET_PUTV, count, data, list_size + bytes);
}

/* The owner answers an empty last packet too, and only then is the operation free. */
static bool emit_failed_put(struct op *op)
{
    return emit_request(op, PACKET_PUTV, true, 0, NULL, 0);
}

static bool emit_put(struct op *op)
{
    const struct cursor next = op->access.next;
    size_t most = op->peer->connection.max_send_size;
    const char *staged = unlikely(op->gpu) ? stage_peek(op->mcax, op->gpu, next, local_side(op), &most) : NULL;
    if (unlikely(op->gpu) && !staged) {
        op_spoil(op, MCAX_SYSTEM, mcax_last_error());
        op->emit = emit_failed_put;
        return true;
    }
    if (cursor_is_worth_packing(&next, outbox_room(op->peer)))
        return emit_packed_put(op, staged, most);
    struct cursor after = next;
    size_t size = smaller(cursor_left_in_span(&next), most);
    cursor_step(&after, size);
    return emit_put_until(op, after, size, PACKET_PUT, next.span->remote + next.offset,
                          staged ? staged : cursor_address(&next, local_side(op)), size);
}

static bool emit_get(struct op *op)
{
    struct cursor *next = &op->access.next;
    size_t left = next->end - next->span;
    size_t count = smaller(left, op->peer->connection.max_send_size / sizeof(mcax_span_t));
    if (!emit_request(op, PACKET_GET, count == left, next->span - op->access.spans, next->span,
                      count * sizeof(mcax_span_t)))
        return false;
    next->span += count;
    return true;
}

static bool emit_atomic(struct op *op)
{
    return emit_request(op, PACKET_ATOMIC, true, op->size, &op->access.atomic, sizeof op->access.atomic);
}

static void end_answered(struct op *op)
{
    if (unlikely(op->gpu))
        gpu_finish_writing(op);
    end(op, op->access.status, NULL);
}

static void count_answer(struct op *op)
{
    const mcax_remote_t *remote = op->access.remote;
    if (--op->access.answers_due > 0 || op->queue)
        return;
    if (likely(remote->status == MCAX_OK && !remote->is_detached)) /* so settling it will not call the btl */
        end_answered(op);
    else
        op_soon(op, end_answered);
}

static struct op *find_asker(struct peer *peer, uint32_t id)
{
    struct op *op = op_find(peer, id, &request_type);
    return op && op->access.answers_due > 0 ? op : NULL;
}

bool request_on_got(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = find_asker(peer, packet.op);
    if (!op || !op->access.spans || op->access.is_put ||
        packet.a >= (uint64_t)(op->access.next.end - op->access.spans) || packet.b >= op->access.spans[packet.a].size)
        return false;
    struct cursor place = {op->access.spans + packet.a, op->access.next.end, packet.b};
    if (!(op->gpu
              ? stage_scatter(op->mcax, op->gpu->memory.queue, &op->gpu->has_failed, place, local_side(op), data, size)
              : cursor_scatter(&place, local_side(op), data, size)))
        return false;
    if (packet.detail)
        count_answer(op);
    return true;
}

bool request_on_done(struct peer *peer, struct packet packet)
{
    struct op *op = find_asker(peer, packet.op);
    if (!op)
        return false;
    if (packet.detail != 0)
        op->access.status = -packet.detail == MCAX_REVOKED ? MCAX_REVOKED : MCAX_SYSTEM;
    else if (!op->access.spans && op->data)
        memcpy(op->data, &packet.a, sizeof packet.a);
    count_answer(op);
    return true;
}

/* Most are one packet, which can leave at once. */
static void send_packets(struct op *op, bool (*emit)(struct op *op))
{
    struct peer *peer = op->peer;
    bool is_first = !peer->ordered && !peer->streams && !peer->heard_goodbye && peer->takes_packets;
    op->emit = emit;
    op_enqueue(&peer->streams, op);
    if (!is_first || !emit(op) || op->queue)
        peer_touch(peer);
}

static void move_in_packets(struct op *op)
{
    const mcax_remote_t *remote = op->access.remote;
    if (unlikely(op->gpu || remote->gpu) && !remote_may_stage(remote)) {
        end(op, MCAX_UNSUPPORTED,
            "require_direct refuses to stage the GPU buffer through the host; the region has to be GPU memory too, or "
            "from mcax_alloc");
        return;
    }
    if (unlikely(op->gpu) && !remote->gpu)
        gpu_log_staging(op->mcax, op->peer, "the region is host memory that this process cannot map");
    send_packets(op, op->access.is_put ? emit_put : emit_get);
}

/* ---- Directly ---- */

static void transfer_ended(struct op *op, mcax_status_t status, const char *error)
{
    mcax_remote_t *remote = op->access.remote;
    remote->transfers--;
    if (status == MCAX_UNREACHABLE) {
        remote->is_direct = false;
        remote->path = remote->packet_path;
    }
    if (status == MCAX_UNREACHABLE || status == MCAX_UNSUPPORTED)
        move_in_packets(op);
    else
        end(op, status, error);
}

/* ---- Starting ---- */

/* The spans of one call, with no empty one and with neighbours merged. */
struct plan {
    const mcax_span_t *spans;
    mcax_span_t *copy; /* NULL where `spans` is the caller's */
    size_t count;
    uint64_t bytes;
};

static bool is_continued(mcax_span_t span, mcax_span_t next)
{
    return span.local + span.size == next.local && span.remote + span.size == next.remote;
}

/* Takes the list as it is, if that is a plan already. */
static bool borrow_plan(struct plan *plan, const mcax_span_t *spans, size_t count)
{
    *plan = (struct plan){.spans = spans, .count = count};
    for (size_t i = 0; i < count; i++) {
        if (spans[i].size == 0 || (i > 0 && is_continued(spans[i - 1], spans[i])))
            return false;
        plan->bytes += spans[i].size;
    }
    return true;
}

static bool copy_plan(struct plan *plan, const mcax_span_t *spans, size_t count)
{
    *plan = (struct plan){0};
    plan->spans = plan->copy = count > 1 ? reallocarray(NULL, count, sizeof *spans) : NULL;
    if (count > 1 && !plan->copy)
        return false;

    mcax_span_t *last = NULL;
    for (size_t i = 0; i < count && plan->copy; i++) {
        const mcax_span_t span = spans[i];
        if (span.size == 0)
            continue;
        plan->bytes += span.size;
        if (last && is_continued(*last, span)) {
            last->size += span.size;
        } else {
            last = &plan->copy[plan->count++];
            *last = span;
        }
    }
    return true;
}

/* NULL with *status set. */
static struct op *start_request(struct call *call, mcax_remote_t *remote, mcax_status_t *status)
{
    if (remote->status != MCAX_OK) {
        *status = mcax_fail(remote->status, "%s", remote_reason(remote, remote->status));
        return NULL;
    }
    struct op *op = call_start(call, &request_type, remote->peer);
    *status = op ? MCAX_OK : MCAX_NO_RESOURCE;
    if (op) {
        op->access = (struct access_state){.remote = remote};
        remote->ops++;
    }
    return op;
}

static bool prefers_packets(const struct op *op, const mcax_btl_attachment_t *attachment)
{
    return attachment->prefers_packets && op->size <= attachment->packet_limit && !op->gpu &&
           __atomic_load_n(attachment->prefers_packets, __ATOMIC_RELAXED);
}

static void begin(struct op *op)
{
    mcax_remote_t *remote = op->access.remote;
    const struct cursor all = op->access.next;
    if (unlikely(remote->status != MCAX_OK)) { /* while it was held */
        end(op, remote->status, NULL);
    } else if (!op->access.spans) {
        send_packets(op, emit_atomic);
    } else if (cursor_is_at_end(&all)) {
        end(op, MCAX_OK, NULL);
    } else if (remote->is_direct && !prefers_packets(op, &remote->attachment)) {
        remote->transfers++;
        const mcax_transfer_t request = {op->access.is_put, op->data, all.span, all.end - all.span, .bytes = op->size};
        transfer_start(op, &remote->attachment, &request, transfer_ended);
    } else {
        move_in_packets(op);
    }
}

static void begin_or_hold(struct op *op)
{
    if (unlikely(gate_is_shut(op->done)))
        gate_hold(op, begin);
    else
        begin(op);
}

mcax_status_t request_move(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                           mcax_completion_t *done)
{
    struct gpu_buffer *gpu = NULL;
    mcax_status_t status =
        unlikely(remote->has_accelerator) ? gpu_buffer_for_spans(remote->mcax, base, spans, count, &gpu) : MCAX_OK;
    if (unlikely(status != MCAX_OK))
        return call_refuse(done, status);
    struct plan plan;
    bool may_borrow = !done || count == 1; /* the call outlasts the operation, or that holds the one span itself */
    if (!(may_borrow && borrow_plan(&plan, spans, count)) && !copy_plan(&plan, spans, count)) {
        free(gpu);
        return call_refuse(done, mcax_fail_errno("cannot copy a list of %zu spans", count));
    }

    struct call call;
    call_begin(&call, remote->mcax, engine_enter(remote->mcax), done);
    struct op *op = start_request(&call, remote, &status);
    if (!op) {
        free(gpu);
        free(plan.copy);
        return call_end(&call, status);
    }
    op->owned = plan.copy;
    op->data = base;
    op->access.is_put = is_put;
    if (plan.count == 1)
        op->access.only_span = *plan.spans;
    op->access.spans = plan.count > 1 ? plan.spans : &op->access.only_span;
    op->access.next = (struct cursor){op->access.spans, op->access.spans + plan.count, 0};

    op->size = plan.bytes;
    op->gpu = gpu;
    begin_or_hold(op);
    return call_end(&call, MCAX_OK);
}

mcax_status_t request_atomic(mcax_remote_t *remote, uint64_t offset, struct atomic atomic, uint64_t *old,
                             mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, remote->mcax, engine_enter(remote->mcax), done);
    if (unlikely(remote->gpu) && remote->status == MCAX_OK)
        return call_end(&call,
                        mcax_fail(MCAX_UNSUPPORTED, "the region is GPU memory; atomics need a region of host memory"));
    mcax_status_t status;
    struct op *op = start_request(&call, remote, &status);
    if (op) {
        op->data = (char *)old;
        op->size = offset;
        op->access.atomic = atomic;
        begin_or_hold(op);
    }
    return call_end(&call, status);
}
