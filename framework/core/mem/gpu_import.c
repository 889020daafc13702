/* An import's steps: the btl's import, then peer access if the memory is on another GPU, and then the callback. */
#include "core/mem/gpu_import.h"

#include "core/mem/gpu.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/state.h"

#include <stdlib.h>

/* It is the `owned` of an internal operation, which takes it from step to step. */
struct gpu_import {
    mcax_btl_import_t request; /* what the btl sees */
    struct op *op;
    gpu_import_fn *on_end; /* NULL once it is cancelled */
    void *arg;
    bool is_guess;    /* `request.queue` is only the latest buffer's, so after a failure the btl may choose */
    bool is_with_btl; /* the btl owes a result, and has not been told to hurry */
    bool is_attached;
    mcax_ordered_job_t peer_access;
    mcax_status_t status;
    struct reason error;
    _Alignas(uint64_t) char rkey[];
};

/* A frame that waits behind the btl's ordered jobs. */
struct close_fence {
    mcax_ordered_job_t job;
    struct peer *peer;
    enum frame_type type;
    uint64_t word;
    struct close_fence *prev, *next;
};

bool gpu_import_is_needed(const struct peer *peer)
{
    return peer->is_self || btl_has_import_gpu(peer);
}

bool gpu_import_serves(const mcax_t *mcax, const mcax_btl_attachment_t *attachment, const mcax_gpu_queue_t *queue)
{
    const mcax_accelerator_ops_t *ops = gpu_ops(mcax);
    if (!queue || !attachment->gpu || attachment->gpu == queue || !ops->device_of || !ops->reach)
        return true;
    const mcax_gpu_uuid_t has = ops->device_of(gpu_module(mcax), attachment->gpu);
    const mcax_gpu_uuid_t wanted = ops->device_of(gpu_module(mcax), queue);
    return memcmp(&has, &wanted, sizeof has) == 0;
}

/* ---- Confirming closes ---- */

static void send_confirmation(struct peer *peer, enum frame_type type, uint64_t word)
{
    if (!peer_is_lost(peer))
        control_send(peer, type, &word, sizeof word);
}

static void on_fence_passed(mcax_ordered_job_t *job)
{
    struct close_fence *fence = container_of(job, struct close_fence, job);
    send_confirmation(fence->peer, fence->type, fence->word);
    free(fence);
}

/* A cancelled import may yet open something, and have it closed again by a job that is not queued yet. */
static void queue_parked_fences(struct peer *peer)
{
    struct peer_mem *mem = peer_mem(peer);
    while (mem->parked_fences && mem->cancelled_imports == 0) {
        struct close_fence *fence = mem->parked_fences;
        DL_DELETE(mem->parked_fences, fence);
        mcax_btl_offload_ordered(&peer->handle, &fence->job);
    }
}

void gpu_import_confirm_closes(struct peer *peer, enum frame_type type, uint64_t word)
{
    if (peer_is_lost(peer) || (peer->transport.ordered_jobs == 0 && peer_mem(peer)->cancelled_imports == 0)) {
        send_confirmation(peer, type, word);
        return;
    }
    struct close_fence *fence = malloc(sizeof *fence);
    if (!fence) {
        peer_fail_no_memory(peer);
        return;
    }
    *fence = (struct close_fence){.job.finish = on_fence_passed, .peer = peer, .type = type, .word = word};
    DL_APPEND(peer_mem(peer)->parked_fences, fence);
    queue_parked_fences(peer);
}

/* ---- The steps ---- */

static void ask_btl(struct gpu_import *import);

static void set_result(struct gpu_import *import, mcax_status_t status)
{
    import->status = status;
    if (status != MCAX_OK)
        reason_set(&import->error, "%s", mcax_last_error());
}

static void end_import(struct op *op)
{
    struct gpu_import *import = op->owned;
    struct peer *peer = op->peer;
    const bool is_cancelled = !import->on_end;
    if (import->is_attached && (import->status != MCAX_OK || is_cancelled))
        btl_detach(peer, &import->request.attachment);
    if (import->status != MCAX_OK && import->is_guess && !is_cancelled) {
        import->is_guess = false;
        import->request.queue = NULL;
        ask_btl(import);
        return;
    }

    if (!is_cancelled)
        import->on_end(import->arg, import->status == MCAX_OK ? &import->request.attachment : NULL,
                       import->status == MCAX_OK ? NULL : import->error.text);
    op_finish(op);
    peer_mem(peer)->imports--;
    peer_mem(peer)->cancelled_imports -= is_cancelled;
    queue_parked_fences(peer);
    if (peer_is_lost(peer)) /* its teardown waits for the last import */
        peer_schedule(peer);
}

static void enable_peer_access(mcax_ordered_job_t *job)
{
    struct gpu_import *import = container_of(job, struct gpu_import, peer_access);
    const mcax_t *mcax = import->op->mcax;
    mcax_btl_import_t *request = &import->request;
    set_result(import, gpu_ops(mcax)->reach(gpu_module(mcax), request->queue, request->attachment.gpu,
                                            request->attachment.mapped, request->size));
    request->attachment.gpu = request->queue;
}

static void on_peer_access_ended(mcax_ordered_job_t *job)
{
    op_defer(container_of(job, struct gpu_import, peer_access)->op, end_import);
}

/* Peer access changes the application's CUDA contexts, so it is not enabled on a guess. */
void mcax_btl_imported(mcax_btl_import_t *import, mcax_status_t status)
{
    struct gpu_import *whole = container_of(import, struct gpu_import, request);
    struct op *op = whole->op;
    set_result(whole, status);
    whole->is_with_btl = false;
    whole->is_attached = status == MCAX_OK;
    if (status != MCAX_OK || whole->is_guess || gpu_import_serves(op->mcax, &import->attachment, import->queue)) {
        op_defer(op, end_import);
        return;
    }
    whole->peer_access = (mcax_ordered_job_t){.run = enable_peer_access, .finish = on_peer_access_ended};
    mcax_btl_offload_ordered(&op->peer->handle, &whole->peer_access);
}

static void ask_btl(struct gpu_import *import)
{
    struct peer *peer = import->op->peer;
    import->request.attachment = (mcax_btl_attachment_t){0};
    import->request.btl_state = NULL;
    import->is_with_btl = true;
    const mcax_status_t status = peer_is_lost(peer)           ? mcax_fail(MCAX_PEER_LOST, "%s", peer_reason(peer))
                                 : gpu_import_is_needed(peer) ? btl_import_gpu(peer, &import->request)
                                                              : mcax_fail(MCAX_UNSUPPORTED, OTHER_GPU_REASON);
    if (status != MCAX_BUSY)
        mcax_btl_imported(&import->request, status);
}

static void hurry_btl(struct op *op)
{
    struct gpu_import *import = op->owned;
    if (!import->is_with_btl)
        return;
    import->is_with_btl = false;
    btl_cancel_import(op->peer, &import->request);
}

struct gpu_import *gpu_import_start(struct peer *peer, const struct gpu_import_request *request)
{
    static const struct op_type import_type = {.abandon = hurry_btl};
    struct gpu_import *import = malloc(sizeof *import + request->rkey_size);
    struct op *op = import ? peer_adopt_op(peer, op_create(peer->mcax, &import_type)) : NULL;
    if (!op) {
        free(import);
        return NULL;
    }
    mcax_gpu_queue_t *queue = request->queue ? request->queue : mem_of(peer->mcax)->gpu.latest_queue;
    *import = (struct gpu_import){
        .request = {.ticket = import->rkey, .ticket_size = request->rkey_size, .size = request->size, .queue = queue},
        .op = op,
        .on_end = request->on_end,
        .arg = request->arg,
        .is_guess = queue != request->queue};
    copy_bytes(import->rkey, request->rkey, request->rkey_size);
    op->owned = import;
    peer_mem(peer)->imports++;
    ask_btl(import);
    return import;
}

void gpu_import_cancel(struct gpu_import *import)
{
    import->on_end = NULL;
    peer_mem(import->op->peer)->cancelled_imports++;
    hurry_btl(import->op);
}
