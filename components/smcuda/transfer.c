/*
 * The initiator's side of a put or get, through a mapping or with CMA.
 *
 * A small transfer is copied at once, under the lock. A larger one is cut into chunks, which a task copies one at a
 * time. If there are enough chunks and the target is waiting anyway, the task also posts them as a job in the mailbox,
 * and the target helps to copy them (job.c, helper.c). Such a transfer completes only when the helper can no longer
 * access its memory. If the helper stalls, the task takes its chunk back and copies that too.
 */
#include "smcuda.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>

enum {
    /* Spans that average this or less go in packets: CMA takes longer to pin such a span than two copies take. */
    MAX_PACKED_SPAN = 1 << 10,
    /* A transfer within both of these limits is short enough to copy under the lock. */
    IMMEDIATE_BYTES = 32 << 10,
    IMMEDIATE_SPANS = 16,
    /* A chunk is 1/CHUNKS_WANTED of the transfer, within these bounds. */
    MIN_CHUNK_BYTES = 64 << 10,
    MAX_CHUNK_BYTES = 256 << 10,
    CHUNKS_WANTED = 8,
    MIN_JOB_CHUNKS = 3,
    /* So many small transfers within this time are a stream. */
    STREAM_COPIES = 16,
    STREAM_TIME = 400 * MICROSECOND,
    /* How long a sender may take from posting a message to waiting for it. */
    TIME_TO_START_WAITING = 20 * MICROSECOND,
    /* A helper that takes this long over its last chunk, many times what the copy needs, has stalled. */
    HELPER_PATIENCE = 500 * MICROSECOND,
    /* A chunk cannot be taken back while the kernel copies it. The task polls for the end of that up to this long. */
    HELPER_POLLING = 10 * MILLISECOND,
};

enum job_phase {
    JOB_POSSIBLE, /* the transfer may still be posted as a job */
    JOB_POSTED,
    JOB_CLOSED, /* only the helper's last chunk is outstanding */
    JOB_NONE,   /* it does not use the endpoint's job, and never will again */
};

/* A transfer in progress. Its task owns it from mcax_btl_defer until `finish`; at other times the lock protects it. */
struct chunked_transfer {
    mcax_task_t task;
    struct endpoint *endpoint;
    mcax_transfer_t *transfer;
    struct target_memory target;
    int error;           /* 0, or the errno value of the chunk that failed */
    uint32_t count;      /* of chunks; 0 until the first `run` */
    uint32_t next, end;  /* the chunks that are left to copy, apart from those of a job */
    uint32_t faulted_in; /* chunks whose pages are prefaulted */
    bool is_declined;    /* the first `run` has left it to packets */
    enum job_phase phase;
    int64_t closed_at;                 /* when the job was closed */
    mcax_span_t *spans_for_helper;     /* NULL, or a copy of the spans with the target's addresses as `remote` */
    struct span_position boundaries[]; /* `count` + 1 positions, which the first `run` computes */
};

static uint64_t chunk_bytes(const mcax_transfer_t *transfer)
{
    uint64_t bytes = transfer->bytes / CHUNKS_WANTED / 4096 * 4096;
    return bytes < MIN_CHUNK_BYTES ? MIN_CHUNK_BYTES : bytes > MAX_CHUNK_BYTES ? MAX_CHUNK_BYTES : bytes;
}

static void cut_into_chunks(struct chunked_transfer *chunked)
{
    const mcax_transfer_t *transfer = chunked->transfer;
    const uint64_t limit = chunk_bytes(transfer);
    struct span_position at = {0};
    for (; at.index < transfer->count; chunked->count++) {
        chunked->boundaries[chunked->count] = at;
        uint64_t room = limit;
        for (size_t spans = 0; spans < CHUNK_SPANS && room > 0 && at.index < transfer->count; spans++) {
            uint64_t left = transfer->spans[at.index].size - at.offset;
            at = left <= room ? (struct span_position){at.index + 1, 0}
                              : (struct span_position){at.index, at.offset + room};
            room -= left <= room ? left : room;
        }
    }
    chunked->boundaries[chunked->count] = at;
    chunked->end = chunked->count;
}

static struct chunk chunk_at(const struct chunked_transfer *chunked, uint32_t index)
{
    const struct span_position *boundaries = &chunked->boundaries[index];
    return (struct chunk){chunked->transfer->spans + boundaries[0].index, boundaries[0], boundaries[1]};
}

static int copy_chunk(struct endpoint *endpoint, const struct chunk *chunk, const mcax_transfer_t *transfer,
                      const struct target_memory *target)
{
    if (!target->rkey->mapped)
        return cma_copy_chunk(endpoint, chunk, transfer, target);
    mcax_count(&endpoint->module->counters[COUNT_MAPPED_BYTES], (int64_t)mapped_copy_chunk(chunk, transfer, target));
    return 0;
}

/*
 * EFAULT may mean that memory on either side is gone or lacks a right. It may also mean that the target's memory is
 * sound, but of a kind that the kernel does not pin. The core's guarded packets tell the two apart.
 */
static mcax_status_t status_of_copy(struct endpoint *endpoint, mcax_transfer_t *transfer, int error)
{
    if (error == EFAULT)
        mcax_btl_note_fault(transfer);
    return cma_status_from_errno(endpoint, error);
}

/* ---- The target's help ---- */

static bool is_target_waiting(const struct endpoint *endpoint)
{
    return atomic_load_explicit(&endpoint->peer_doorbell->is_waiting, memory_order_relaxed);
}

/* The helper knows nothing of attachments, so spans in several ranges are given to it by address. */
static bool describe_work(struct chunked_transfer *chunked, struct job_work *work)
{
    const mcax_transfer_t *transfer = chunked->transfer;
    *work = (struct job_work){(uintptr_t)chunked->boundaries, (uintptr_t)transfer->spans, (uintptr_t)transfer->base,
                              chunked->target.rkey->address, transfer->is_put};
    if (!chunked->target.attachments)
        return true;
    mcax_span_t *spans = chunked->spans_for_helper = reallocarray(NULL, transfer->count, sizeof *spans);
    for (size_t i = chunked->boundaries[chunked->next].index; spans && i < transfer->count; i++) {
        spans[i] = transfer->spans[i];
        spans[i].remote += rkey_of_span(&chunked->target, i)->address;
    }
    work->spans = (uintptr_t)spans;
    work->target_base = 0;
    return spans != NULL;
}

static void leave_job(struct chunked_transfer *chunked)
{
    job_release(chunked->endpoint);
    chunked->phase = JOB_NONE;
}

/* This is tried before each chunk, so a target that begins to wait while the transfer runs helps with the rest. */
static void post_job_if_useful(struct chunked_transfer *chunked)
{
    struct endpoint *endpoint = chunked->endpoint;
    if (chunked->end - chunked->next < MIN_JOB_CHUNKS || !is_target_waiting(endpoint) ||
        !atomic_load(&endpoint->out->can_cma) || !job_take(endpoint))
        return;
    struct job_work work;
    if (!describe_work(chunked, &work)) {
        leave_job(chunked);
        return;
    }
    job_post(endpoint, work, chunked->next, chunked->end);
    chunked->phase = JOB_POSTED;
}

static void close_job(struct chunked_transfer *chunked)
{
    chunked->next = job_close(chunked->endpoint);
    chunked->closed_at = now_ns();
    chunked->phase = JOB_CLOSED;
}

/*
 * Acts on the outcome of a closed job. A chunk that the helper has left is copied here, so any error in it is met in
 * this process. That is not worth doing for a transfer that has stopped short.
 */
static void settle_job(struct chunked_transfer *chunked, enum job_outcome outcome)
{
    if (outcome == JOB_PENDING)
        return;
    if (outcome == JOB_CHUNK_LEFT && chunked->next == chunked->end) {
        chunked->next = chunked->endpoint->job.helper_chunk;
        chunked->end = chunked->next + 1;
    }
    leave_job(chunked);
}

/* Looks once at a closed job. Returns false if it is no longer worth polling for. */
static bool poll_helper(struct chunked_transfer *chunked)
{
    int64_t waited = now_ns() - chunked->closed_at;
    settle_job(chunked, waited < HELPER_PATIENCE ? job_check(chunked->endpoint) : job_recall(chunked->endpoint));
    if (chunked->phase == JOB_CLOSED && waited >= HELPER_PATIENCE)
        sched_yield(); /* the helper may be waiting for this very core */
    return chunked->phase != JOB_CLOSED || waited < HELPER_POLLING;
}

/* ---- The task ---- */

/*
 * Prefaults every chunk before `end`. That includes the chunks that the helper copied: otherwise a later transfer of
 * the same memory would take their page faults.
 */
static void fault_in_until(struct chunked_transfer *chunked, uint32_t end)
{
    for (; chunked->target.rkey->mapped && chunked->faulted_in < end; chunked->faulted_in++) {
        const struct chunk chunk = chunk_at(chunked, chunked->faulted_in);
        for (size_t i = 0, count = chunk_span_count(&chunk); i < count; i++) {
            const struct unpacked_rkey *rkey = rkey_of_span(&chunked->target, chunk.begin.index + i);
            mcax_span_t span = chunk_span(&chunk, i);
            segment_fault_in(rkey->segment, rkey->mapped + span.remote, span.size);
        }
    }
}

/*
 * A message is faster through the ring, where both sides copy at once, if its sender is waiting. The RTS can get here
 * just before that wait begins, so this allows a moment for it, which is little beside the copy.
 */
static bool leaves_message_to_ring(const struct chunked_transfer *chunked)
{
    const struct unpacked_rkey *rkey = chunked->target.rkey;
    if (!rkey->is_message || rkey->mapped || !chunked->endpoint->module->config->prefer_ring)
        return false;
    for (int64_t end = now_ns() + TIME_TO_START_WAITING; !is_target_waiting(chunked->endpoint);)
        if (now_ns() > end)
            return false;
    return true;
}

static bool has_chunks_left(const struct chunked_transfer *chunked)
{
    if (chunked->error != 0)
        return false;
    return chunked->phase == JOB_POSTED ? job_is_open(&chunked->endpoint->out->job) : chunked->next < chunked->end;
}

/* Copies one chunk, unless the transfer was halted. Returns whether there is another to copy. */
static bool copy_next_chunk(struct chunked_transfer *chunked)
{
    chunked->is_declined = chunked->count == 0 && leaves_message_to_ring(chunked);
    if (chunked->is_declined || !mcax_btl_proceed(chunked->transfer))
        return false;
    if (chunked->count == 0)
        cut_into_chunks(chunked);
    if (chunked->phase == JOB_POSSIBLE)
        post_job_if_useful(chunked);

    uint32_t index = chunked->next;
    if (chunked->phase != JOB_POSTED)
        chunked->next++;
    else if (!job_claim_own(chunked->endpoint, &index))
        return false;
    fault_in_until(chunked, index + 1);
    const struct chunk chunk = chunk_at(chunked, index);
    chunked->error = copy_chunk(chunked->endpoint, &chunk, chunked->transfer, &chunked->target);
    return has_chunks_left(chunked);
}

static bool transfer_run(mcax_task_t *task)
{
    struct chunked_transfer *chunked = container_of(task, struct chunked_transfer, task);
    if (chunked->phase != JOB_CLOSED && copy_next_chunk(chunked))
        return true;
    if (chunked->phase == JOB_POSTED)
        close_job(chunked);
    if (chunked->phase != JOB_CLOSED || !poll_helper(chunked))
        return false;
    return chunked->phase == JOB_CLOSED || has_chunks_left(chunked); /* still waiting, or a chunk was taken back */
}

/* Reports the result to the core, and frees the transfer. */
static void complete_transfer(struct chunked_transfer *chunked)
{
    mcax_status_t status =
        chunked->is_declined ? MCAX_UNSUPPORTED : status_of_copy(chunked->endpoint, chunked->transfer, chunked->error);
    bool is_whole = chunked->count > 0 && chunked->next == chunked->end;
    mcax_btl_complete(chunked->transfer, status == MCAX_OK && !is_whole ? MCAX_CANCELLED : status);
    free(chunked->spans_for_helper);
    free(chunked);
}

void transfer_check_helper(struct endpoint *endpoint)
{
    struct chunked_transfer *chunked = endpoint->awaiting_helper;
    if (!chunked)
        return;
    settle_job(chunked, endpoint->is_aborted ? JOB_CHUNK_LEFT : job_recall(endpoint));
    if (chunked->phase == JOB_CLOSED)
        return;
    endpoint->awaiting_helper = NULL;
    if (has_chunks_left(chunked) && !endpoint->is_aborted)
        mcax_btl_defer(endpoint->peer, &chunked->task);
    else
        complete_transfer(chunked);
}

/*
 * The job can still be outstanding if the peer is lost, or if its helper has lost its core inside the kernel. The
 * helper then rings the doorbell when it reports. In case it is stopped first, smcuda_trim_idle checks each second too.
 */
static void transfer_finish(mcax_task_t *task)
{
    struct chunked_transfer *chunked = container_of(task, struct chunked_transfer, task);
    struct endpoint *endpoint = chunked->endpoint;
    if (chunked->phase == JOB_POSTED)
        close_job(chunked);
    if (chunked->phase != JOB_CLOSED) {
        complete_transfer(chunked);
        return;
    }
    endpoint->awaiting_helper = chunked;
    mcax_btl_tidy_later(endpoint->peer);
    transfer_check_helper(endpoint);
}

/*
 * Only a transfer that waits for the helper depends on the peer. Every other transfer has a task, which the core ends
 * because the peer is lost, and whose `finish` then completes it.
 */
void smcuda_abort_transfers(void *opaque)
{
    struct endpoint *endpoint = opaque;
    endpoint->is_aborted = true;
    transfer_check_helper(endpoint);
}

static bool suits_cma(const mcax_transfer_t *transfer)
{
    return transfer->bytes / transfer->count > MAX_PACKED_SPAN;
}

/*
 * Whether packets are faster than CMA, which takes as long to pin a page as to copy it. For tiny spans they are several
 * times as fast, so those go in packets even if the target's progress thread has to serve them. A large get of
 * scattered blocks gains less, and goes that way only if the target is waiting in mcax anyway.
 */
static bool suits_packets(const struct endpoint *endpoint, const mcax_transfer_t *transfer)
{
    if (!endpoint->module->config->prefer_ring)
        return false;
    if (!suits_cma(transfer))
        return true;
    return !transfer->is_put && transfer->bytes / transfer->count <= MIN_CHUNK_BYTES &&
           transfer->bytes >= mcax_caches().share && is_target_waiting(endpoint);
}

/*
 * Small transfers go through the ring while the target polls, which is several times faster than CMA. But CMA does not
 * wake a target that has fallen asleep in its wait. So this wakes it once they come fast enough to keep it polling.
 */
static void wake_target_for_stream(struct endpoint *endpoint)
{
    if (!endpoint->module->config->prefer_ring || !is_target_waiting(endpoint) ||
        ++endpoint->small_copies % STREAM_COPIES != 0)
        return;
    int64_t since = endpoint->small_copies_since;
    endpoint->small_copies_since = now_ns();
    if (endpoint->small_copies_since - since < STREAM_TIME)
        doorbell_notify(endpoint, false);
}

enum transfer_method { DECLINE, DECLINE_FOR_GOOD, COPY_AT_ONCE, COPY_IN_CHUNKS };

/* The core has chosen this btl's `transfer`. This decides how it is done, or that the core should choose again. */
static enum transfer_method choose_transfer_method(struct endpoint *endpoint, const struct unpacked_rkey *rkey,
                                                   const mcax_transfer_t *transfer)
{
    if (transfer->gpu)
        return DECLINE;
    if (!rkey->mapped && !cma_works(endpoint))
        return DECLINE_FOR_GOOD;
    if (transfer->bytes <= IMMEDIATE_BYTES && transfer->count <= IMMEDIATE_SPANS)
        return COPY_AT_ONCE;
    return rkey->mapped || !suits_packets(endpoint, transfer) ? COPY_IN_CHUNKS : DECLINE;
}

static mcax_status_t start_transfer(struct endpoint *endpoint, struct target_memory target, mcax_transfer_t *transfer)
{
    const struct chunk whole = {transfer->spans, .end = {transfer->count, 0}};
    switch (choose_transfer_method(endpoint, target.rkey, transfer)) {
    case DECLINE:
        return MCAX_UNSUPPORTED;
    case DECLINE_FOR_GOOD:
        return MCAX_UNREACHABLE;
    case COPY_AT_ONCE:
        if (!target.rkey->mapped)
            wake_target_for_stream(endpoint);
        return status_of_copy(endpoint, transfer, copy_chunk(endpoint, &whole, transfer, &target));
    case COPY_IN_CHUNKS:
        break;
    }

    /* An upper bound: each chunk but the last has either the most bytes or the most spans. */
    uint64_t most_chunks = transfer->bytes / chunk_bytes(transfer) + transfer->count / CHUNK_SPANS + 1;
    struct chunked_transfer *chunked =
        most_chunks < UINT32_MAX ? malloc(sizeof *chunked + (most_chunks + 1) * sizeof *chunked->boundaries) : NULL;
    if (!chunked)
        return MCAX_UNSUPPORTED;
    bool may_post = suits_cma(transfer) && endpoint->module->config->use_helper;
    *chunked = (struct chunked_transfer){{.run = transfer_run, .finish = transfer_finish},
                                         endpoint,
                                         transfer,
                                         target,
                                         .phase = may_post ? JOB_POSSIBLE : JOB_NONE};
    mcax_btl_defer(endpoint->peer, &chunked->task);
    return MCAX_BUSY;
}

mcax_status_t smcuda_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer)
{
    return start_transfer(endpoint, (struct target_memory){handle, NULL}, transfer);
}

mcax_status_t smcuda_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                     mcax_transfer_t *transfer)
{
    return start_transfer(endpoint, (struct target_memory){attachments[0]->handle, attachments}, transfer);
}
