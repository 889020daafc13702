/*
 * The core's copies by the accelerator: zero-copy transfers through a mapping, with one end or both on a GPU.
 *
 * A copy of a few spans between GPUs, or with pinned host memory, is queued at once, since the driver does that without
 * waiting. Any other is started by a job, because the driver may wait for the GPU meanwhile. The job also pins
 * mcax_alloc memory. Either way the copy is one piece of work, whose event is then polled. Only a copy with pageable
 * host memory, or with more spans than one piece of work takes, is cut into slices. Each of those is a job that blocks
 * until it has ended, and the copy can be halted between them.
 */
#include "core/mem/gpu_channel.h"
#include "core/mem/gpu_pin.h"
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/transfer.h"
#include "core/progress/job.h"

enum { PAGEABLE_SLICE_BYTES = 4 << 20, PAGEABLE_SLICE_SPANS = 256 };

/* ---- The two ends ---- */

static bool has_host_end(const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request)
{
    return !request->gpu || !attachment->gpu;
}

static const char *host_address(const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request, size_t index)
{
    const mcax_span_t *span = &request->spans[index];
    return request->gpu ? (char *)attachment->mapped + span->remote : request->base + span->local;
}

/* An import belongs to its queue. That is the local buffer's wherever the btl can import for it. */
static mcax_gpu_queue_t *queue_of(const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request)
{
    return attachment->gpu ? attachment->gpu : request->gpu;
}

/* Whether each of the first `count` spans has its host end, if any, in pinned memory. Only a job may set `may_pin`. */
static bool is_pinned(mcax_t *mcax, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                      size_t count, bool may_pin)
{
    mcax_gpu_queue_t *queue = queue_of(attachment, request);
    struct pinnable *mapping = NULL;
    for (size_t i = 0; has_host_end(attachment, request) && i < count; i++) {
        const char *start = host_address(attachment, request, i);
        if (!mapping || !pinnable_contains(mapping, start)) {
            mapping = pinnable_find(mcax, start);
            if (!mapping || !(may_pin ? pinnable_pin(mcax, mapping, queue) : pinnable_is_pinned(mcax, mapping, queue)))
                return false;
        }
        if (!pinnable_contains(mapping, start + request->spans[i].size - 1))
            return false;
    }
    return true;
}

/* Pins the host end, if any, of a transfer with repeats. Each base's pieces must lie in one mapping. */
static bool pin_repeats(const struct transfer *transfer)
{
    mcax_t *mcax = transfer->op->mcax;
    const mcax_transfer_t *request = &transfer->request;
    const mcax_gpu_repeats_t *repeats = transfer->repeats;
    if (!has_host_end(transfer->attachment, request))
        return true;
    uintptr_t first = UINTPTR_MAX, last = 0;
    for (size_t i = 0; i < request->count; i++) {
        const uintptr_t start = (uintptr_t)host_address(transfer->attachment, request, i);
        first = smaller(first, start);
        last = larger(last, start + request->spans[i].size - 1);
    }
    for (const mcax_stride_t *stride = repeats->strides; stride < repeats->strides + repeats->stride_count; stride++)
        last += (stride->count - 1) * (request->gpu ? stride->remote : stride->local);
    for (const mcax_gpu_base_t *base = repeats->bases; base < repeats->bases + repeats->base_count; base++) {
        const uint64_t shift = request->gpu ? base->remote : base->local;
        struct pinnable *mapping = pinnable_find(mcax, (const char *)(first + shift));
        if (!mapping || !pinnable_contains(mapping, (const char *)(last + shift)) ||
            !pinnable_pin(mcax, mapping, transfer->watch.queue))
            return false;
    }
    return true;
}

mcax_gpu_queue_t *gpu_copy_queue_if_async(mcax_t *mcax, const mcax_btl_attachment_t *attachment,
                                          const mcax_transfer_t *request)
{
    return is_pinned(mcax, attachment, request, 1, false) ? queue_of(attachment, request) : NULL;
}

/* ---- Work for the accelerator ---- */

/* Describes the whole transfer. */
static mcax_gpu_work_t describe_work(const struct transfer *transfer)
{
    const mcax_transfer_t *request = &transfer->request;
    return (mcax_gpu_work_t){.copy = {request->base, transfer->attachment->mapped, request->gpu,
                                      transfer->attachment->gpu, request->spans, request->count,
                                      .is_put = request->is_put},
                             .channel = (unsigned)transfer->watch.stream,
                             .repeats = transfer->repeats};
}

/* Submits as many of the remaining spans as one piece of work may have. Unless those are the last, it waits for them.
 */
static void submit_spans(struct transfer *transfer)
{
    const mcax_t *mcax = transfer->op->mcax;
    mcax_gpu_work_t work = describe_work(transfer);
    work.is_host_pinned = has_host_end(transfer->attachment, &transfer->request);
    work.copy.spans += transfer->index;
    work.copy.count = smaller(work.copy.count - transfer->index, MCAX_GPU_MAX_SPANS);
    transfer->index += work.copy.count;
    mcax_status_t status = gpu_submit(mcax, &work, &transfer->watch.event);
    if (status == MCAX_OK && transfer_has_spans_left(transfer)) {
        status = gpu_ops(mcax)->wait(gpu_module(mcax), transfer->watch.event);
        transfer->watch.event = NULL;
    }
    if (status == MCAX_OK)
        return;
    transfer->watch.event = NULL;
    transfer_set_result(transfer, status, mcax_last_error());
}

/* Sets the spans of `copy` to the next slice, and advances. If the slice is part of one span, `part` stores that. */
static uint64_t cut_slice(struct transfer *transfer, mcax_gpu_copy_t *copy, mcax_span_t *part)
{
    const mcax_transfer_t *request = &transfer->request;
    const mcax_span_t *first = &request->spans[transfer->index];
    if (first->size > PAGEABLE_SLICE_BYTES) {
        *part = (mcax_span_t){first->local + transfer->offset, first->remote + transfer->offset,
                              smaller(first->size - transfer->offset, PAGEABLE_SLICE_BYTES)};
        copy->spans = part;
        copy->count = 1;
        transfer->offset = (transfer->offset + part->size) % first->size;
        transfer->index += transfer->offset == 0;
        return part->size;
    }
    const size_t most = smaller(request->count - transfer->index, PAGEABLE_SLICE_SPANS);
    uint64_t bytes = 0;
    copy->spans = first;
    for (copy->count = 0; copy->count < most && bytes + first[copy->count].size <= PAGEABLE_SLICE_BYTES; copy->count++)
        bytes += first[copy->count].size;
    transfer->index += copy->count;
    return bytes;
}

static void copy_pageable_slice(struct transfer *transfer)
{
    mcax_t *mcax = transfer->op->mcax;
    mcax_gpu_work_t work = describe_work(transfer);
    mcax_span_t part;
    const uint64_t bytes = cut_slice(transfer, &work.copy, &part);
    if (!transfer->is_behind_stream)
        work.channel = PAGEABLE_CHANNEL;
    mcax_gpu_event_t *event;
    mcax_status_t status = gpu_submit(mcax, &work, &event);
    if (status == MCAX_OK)
        status = gpu_ops(mcax)->wait(gpu_module(mcax), event);
    if (status == MCAX_OK)
        mcax_count(&mcax->counters[COUNT_GPU_PAGEABLE_BYTES], (int64_t)bytes);
    else
        transfer_set_result(transfer, status, mcax_last_error());
}

/* ---- Ending ---- */

static void end_copy(struct transfer *transfer)
{
    gpu_channel_remove_copy(transfer->channel, &transfer->request);
    core_copy_end(transfer);
}

static void on_copy_ended(struct gpu_watch *watch, mcax_status_t status, const char *error)
{
    struct transfer *transfer = container_of(watch, struct transfer, watch);
    transfer_set_result(transfer, status, error);
    end_copy(transfer);
}

/* Work that the accelerator has taken must end before the transfer does, even if that was halted. */
static void await_work(struct transfer *transfer)
{
    if (transfer->watch.event)
        gpu_watch_start(transfer->op->mcax, &transfer->watch);
    else
        end_copy(transfer);
}

/* ---- Submitting ---- */

/*
 * A copy behind a stream is submitted even if it was halted. Its channel already waits for that stream, and would
 * otherwise pass for idle.
 */
static bool may_go_on(struct transfer *transfer)
{
    return mcax_btl_proceed(&transfer->request) || (transfer->is_behind_stream && !transfer->is_pageable);
}

static void run_job(mcax_job_t *job)
{
    struct transfer *transfer = container_of(job, struct transfer, job);
    const mcax_transfer_t *request = &transfer->request;
    if (!may_go_on(transfer))
        return;
    if (!transfer->is_pageable && transfer->index == 0)
        transfer->is_pageable =
            transfer->repeats ? !pin_repeats(transfer)
                              : !is_pinned(transfer->op->mcax, transfer->attachment, request, request->count, true);
    if (transfer->is_pageable && transfer->repeats)
        transfer_set_result(transfer, MCAX_UNSUPPORTED, NULL);
    else if (transfer->is_pageable)
        copy_pageable_slice(transfer);
    else
        submit_spans(transfer);
}

static bool start_job(struct transfer *transfer)
{
    const mcax_status_t status = job_submit_for_gpu(transfer->op->mcax, &transfer->job);
    if (status != MCAX_OK)
        transfer_set_result(transfer, status, mcax_last_error());
    return status == MCAX_OK;
}

static bool is_quick(const struct transfer *transfer)
{
    const mcax_transfer_t *request = &transfer->request;
    return !transfer->is_pageable && !transfer->repeats && request->count <= MAX_QUICK_SPANS &&
           transfer->channel->spans <= MAX_QUICK_CHANNEL_SPANS &&
           is_pinned(transfer->op->mcax, transfer->attachment, request, request->count, false);
}

/* Returns whether a job has the transfer now. If not, it has been submitted, or has failed or been halted. */
static bool submit_or_start_job(struct transfer *transfer)
{
    if (!is_quick(transfer))
        return start_job(transfer);
    if (mcax_btl_proceed(&transfer->request))
        submit_spans(transfer);
    return false;
}

static bool follow_stream(struct transfer *transfer)
{
    if (!mcax_btl_proceed(&transfer->request))
        return false;
    const mcax_status_t status = stream_wait_follow(transfer->op, transfer->watch.queue, transfer->channel);
    if (status != MCAX_OK)
        transfer_set_result(transfer, status, mcax_last_error());
    transfer->has_followed = status == MCAX_OK;
    return transfer->has_followed;
}

/*
 * Copies behind a stream are submitted in turn, so that the wait for a later mark never gets ahead of a copy that needs
 * only an earlier one. Those with unpinned memory take turns so that they block only one helper thread.
 */
static bool takes_turns(const struct transfer *transfer)
{
    return transfer->is_behind_stream || transfer->channel->index == PAGEABLE_CHANNEL;
}

static void join_line(struct transfer *transfer)
{
    DL_APPEND2(transfer->channel->line, transfer, channel_prev, channel_next);
    transfer->is_in_line = true;
}

static void leave_line(struct transfer *transfer)
{
    DL_DELETE2(transfer->channel->line, transfer, channel_prev, channel_next);
    transfer->is_in_line = false;
}

/* The first in line may stay in the driver for as long as the application's kernels run. */
void gpu_copy_on_halt(struct transfer *transfer)
{
    if (transfer == transfer->channel->line)
        return;
    leave_line(transfer);
    end_copy(transfer);
}

/* Goes on until a job has the first in line, or none is left. */
static void advance_line(struct gpu_channel *channel)
{
    for (struct transfer *first; (first = channel->line) != NULL;) {
        if ((!first->is_behind_stream || follow_stream(first)) && submit_or_start_job(first))
            return;
        leave_line(first);
        await_work(first);
    }
}

static void finish_job(mcax_job_t *job)
{
    struct transfer *transfer = container_of(job, struct transfer, job);
    struct gpu_channel *channel = transfer->channel;
    const bool goes_on = transfer->status == MCAX_OK && transfer_has_spans_left(transfer) && may_go_on(transfer);
    if (!takes_turns(transfer)) {
        if (!goes_on || !start_job(transfer))
            await_work(transfer);
        return;
    }
    leave_line(transfer);
    if (goes_on)
        join_line(transfer);
    else
        await_work(transfer);
    advance_line(channel);
}

/* ---- Starting ---- */

/* Host memory that no block of mcax_alloc holds is known to be pageable. A block is pinned by its first job. */
static struct gpu_channel *choose_channel(struct transfer *transfer)
{
    mcax_t *mcax = transfer->op->mcax;
    const mcax_transfer_t *request = &transfer->request;
    transfer->is_pageable = has_host_end(transfer->attachment, request) &&
                            !pinnable_find(mcax, host_address(transfer->attachment, request, 0));
    if (!is_pinned(mcax, transfer->attachment, request, 1, false))
        return gpu_channel_for_pageable(mcax, transfer->watch.queue);
    return gpu_channel_choose(mcax, transfer->watch.queue, transfer->op->peer, request->bytes);
}

void gpu_copy_start(struct transfer *transfer, struct gpu_channel *behind_stream)
{
    transfer->watch = (struct gpu_watch){
        .on_end = on_copy_ended, .is_copy = true, .queue = queue_of(transfer->attachment, &transfer->request)};
    transfer->job = (mcax_job_t){.run = run_job, .finish = finish_job};
    transfer->is_behind_stream = behind_stream != NULL;
    struct gpu_channel *channel = transfer->channel = behind_stream ? behind_stream : choose_channel(transfer);
    if (!channel) {
        transfer_set_result(transfer, MCAX_NO_RESOURCE, "no memory is left to start a GPU copy");
        core_copy_end(transfer);
        return;
    }
    gpu_channel_add_copy(channel, &transfer->request);
    transfer->watch.stream = channel->index;

    if (takes_turns(transfer)) {
        join_line(transfer);
        if (channel->line == transfer)
            advance_line(channel);
    } else if (!submit_or_start_job(transfer)) {
        await_work(transfer);
    }
}
