/*
 * The owner's side of the relay: serving one request. Its spans may lie on several GPUs, so it goes in steps, each of
 * which imports the relay buffer for one queue and copies the spans that follow each other there.
 *
 * The memory is held only during a copy. An import can be slow, and a revocation or an abort does not wait for it.
 */
#include "core/mem/gpu_relay.h"

#include "core/mem/gpu.h"
#include "core/mem/gpu_import.h"
#include "core/mem/zcopy.h"
#include "core/peer/send_queue.h"
#include "core/peer/state.h"

#include <stdlib.h>

/* This bounds the memory that one peer's requests take. An initiator sends at most 64 for each of its GPUs. */
enum { MAX_SERVED = 1024 };

/* It is the `owned` of an internal operation. */
struct served_slice {
    struct op *op;
    const struct relay_source *source;
    uint64_t id;    /* the grant or the send */
    uint32_t slice; /* the initiator's id, for the answer */
    bool is_put;
    uint64_t buffer_size;

    bool is_importing;
    mcax_btl_attachment_t buffer; /* during a copy */
    void *held;                   /* the region or the send, during a copy */
    size_t next;                  /* the first span that no step has taken */

    mcax_status_t status;
    struct reason reason;
    const char *rkey; /* behind the spans */
    size_t rkey_size, count;
    mcax_span_t spans[]; /* as in the request, until a step rewrites its own for the copy */
};

static void begin_step(struct op *op);

/* ---- Ending ---- */

static void finish_service(struct op *op)
{
    peer_mem(op->peer)->relay.served--;
    op_finish(op);
}

static bool emit_answer(struct op *op)
{
    const struct served_slice *served = op->owned;
    const struct packet answer = {PACKET_RELAY_ANSWER, (uint16_t)-served->status, .op = served->slice};
    const size_t size = served->status == MCAX_OK || served->status == MCAX_REVOKED ? 0 : strlen(served->reason.text);
    if (!btl_send(op->peer, op->lane, answer, served->reason.text, size))
        return false;
    finish_service(op);
    return true;
}

/* Nothing touches the relay buffer any more. */
static void answer(struct served_slice *served, mcax_status_t status, const char *reason)
{
    served->status = status;
    reason_set(&served->reason, "%s", reason ? reason : "");
    if (peer_is_lost(served->op->peer))
        finish_service(served->op);
    else
        sendq_push_interleaved(served->op, emit_answer);
}

/* An import or a copy has been told to stop by now, and its callback ends the operation. */
static void abandon_service(struct op *op)
{
    const struct served_slice *served = op->owned;
    if (!op->transfer && !served->is_importing)
        finish_service(op);
}

/* ---- One step ---- */

static void on_copy_ended(struct op *op, mcax_status_t status, const char *error)
{
    struct served_slice *served = op->owned;
    btl_detach(op->peer, &served->buffer);
    served->source->release(served->held);
    if (status != MCAX_OK)
        answer(served, MCAX_SYSTEM, error);
    else if (served->next == served->count || peer_is_lost(op->peer))
        answer(served, MCAX_OK, NULL);
    else
        op_defer(op, begin_step);
}

static void on_copy_declined(struct op *op, struct zcopy_decline unused)
{
    (void)unused;
    on_copy_ended(op, MCAX_NO_RESOURCE, "no memory is left for a copy");
}

static char *locate(const struct served_slice *served, void *memory, size_t index, mcax_gpu_queue_t **queue)
{
    const mcax_span_t *span = &served->spans[index];
    return served->source->locate(memory, served->is_put, span->remote, span->size, queue);
}

/*
 * The memory for the next step, and its queue. NULL if it has gone. Nothing holds it between copies, and during a slow
 * import a send can end and its id can pass to another. So the span that the step begins with is checked again.
 */
static void *find_again(const struct served_slice *served, mcax_gpu_queue_t **queue)
{
    struct peer *peer = served->op->peer;
    void *memory = peer_is_lost(peer) ? NULL : served->source->find(peer, served->id);
    return memory && locate(served, memory, served->next, queue) ? memory : NULL;
}

/* Takes the next spans that lie on one queue, and turns them round: this side's memory is the copy's local end. */
static mcax_transfer_t describe_copy(struct served_slice *served)
{
    mcax_transfer_t request = {.is_put = !served->is_put, .spans = &served->spans[served->next]};
    mcax_gpu_queue_t *queue;
    request.base = locate(served, served->held, served->next, &request.gpu);
    for (; served->next < served->count; served->next++, request.count++) {
        const char *address = locate(served, served->held, served->next, &queue);
        if (!address || queue != request.gpu)
            break;
        mcax_span_t *span = &served->spans[served->next];
        *span = (mcax_span_t){(uintptr_t)address - (uintptr_t)request.base, span->local, span->size};
        request.bytes += span->size;
    }
    return request;
}

static void on_imported(void *arg, const mcax_btl_attachment_t *attachment, const char *error)
{
    static const struct zcopy_callbacks callbacks = {on_copy_ended, on_copy_declined};
    struct served_slice *served = arg;
    struct op *op = served->op;
    served->is_importing = false;
    if (!attachment) {
        answer(served, MCAX_UNREACHABLE, error);
        return;
    }
    served->buffer = *attachment;
    served->held = find_again(served, &(mcax_gpu_queue_t *){NULL});
    if (!served->held || !attachment->gpu || !attachment->mapped) {
        btl_detach(op->peer, attachment);
        answer(served, served->held ? MCAX_UNREACHABLE : MCAX_REVOKED, "the btl has not mapped it as GPU memory");
        return;
    }
    served->source->hold(served->held);
    const mcax_transfer_t request = describe_copy(served);
    zcopy_start(op, PATH_GPU_COPY, &served->buffer, &request, &callbacks);
}

static void begin_step(struct op *op)
{
    struct served_slice *served = op->owned;
    struct gpu_import_request request = {served->rkey, served->rkey_size, served->buffer_size, .on_end = on_imported,
                                         .arg = served};
    if (!find_again(served, &request.queue)) {
        answer(served, MCAX_REVOKED, NULL);
        return;
    }
    served->is_importing = gpu_import_start(op->peer, &request) != NULL;
    if (!served->is_importing)
        answer(served, MCAX_NO_RESOURCE, "no memory is left for an import");
}

/* ---- The request ---- */

/* Checks all that does not depend on the memory. The spans need not be aligned. */
static bool read_request(struct relay_request *request, const char *data, size_t size, uint64_t buffer_size)
{
    if (size < sizeof *request)
        return false;
    memcpy(request, data, sizeof *request);
    if (request->span_count == 0 || request->span_count > MAX_RELAY_SPANS || request->rkey_size > MCAX_BTL_MAX_TICKET ||
        size != sizeof *request + request->span_count * sizeof(mcax_span_t) + request->rkey_size)
        return false;
    for (size_t i = 0; i < request->span_count; i++) {
        mcax_span_t span;
        memcpy(&span, data + sizeof *request + i * sizeof span, sizeof span);
        if (span.size == 0 || !fits(span.local, span.size, buffer_size))
            return false;
    }
    return true;
}

/* An initiator checks the same before it sends, so a request that fails here breaks the protocol. */
static bool are_spans_allowed(const struct served_slice *served, void *memory)
{
    mcax_gpu_queue_t *queue;
    for (size_t i = 0; i < served->count; i++)
        if (!locate(served, memory, i, &queue))
            return false;
    return true;
}

bool relay_serve(struct peer *peer, struct packet packet, const void *data, size_t size,
                 const struct relay_source *source)
{
    static const struct op_type service_type = {.abandon = abandon_service, .is_part_of_relay = true};
    struct relay_request request;
    if (!read_request(&request, data, size, packet.b))
        return false;
    void *memory = source->find(peer, packet.a);
    if (!memory || peer_mem(peer)->relay.served == MAX_SERVED) {
        const mcax_status_t status = memory ? MCAX_NO_RESOURCE : MCAX_REVOKED;
        sendq_reply(peer, (struct packet){PACKET_RELAY_ANSWER, (uint16_t)-status, .op = packet.op});
        return true;
    }

    struct served_slice *served = malloc(sizeof *served + size - sizeof request);
    struct op *op = served ? peer_adopt_op(peer, op_create(peer->mcax, &service_type)) : NULL;
    if (!op) {
        free(served);
        peer_fail_no_memory(peer);
        return true;
    }
    *served = (struct served_slice){.op = op,
                                    .source = source,
                                    .id = packet.a,
                                    .slice = packet.op,
                                    .is_put = packet.detail != 0,
                                    .buffer_size = packet.b,
                                    .rkey = (const char *)&served->spans[request.span_count],
                                    .rkey_size = request.rkey_size,
                                    .count = request.span_count};
    memcpy(served->spans, (const char *)data + sizeof request, size - sizeof request);
    op->owned = served;
    op->size = 0;
    if (!are_spans_allowed(served, memory) || !relay_is_possible(peer)) {
        op_finish(op);
        return false;
    }
    peer_mem(peer)->relay.served++;
    op_note_long(op);
    op_defer(op, begin_step); /* importing calls the btl, which is the caller here */
    return true;
}

bool relay_on_evict(struct peer *peer, const struct frame *frame)
{
    const struct eviction *eviction = frame->body;
    if (frame->size != sizeof *eviction)
        return false;
    btl_evict(peer, eviction->address, eviction->size);
    gpu_import_confirm_closes(peer, FRAME_RELAY_EVICTED, eviction->grant);
    return true;
}
