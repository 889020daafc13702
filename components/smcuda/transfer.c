/*
 * The initiator's side of a put or get, through a mapping or with CMA.
 *
 * A small transfer is copied at once, under the lock. A larger one is cut into chunks, which a task copies one at a
 * time. If there are enough chunks, the task also posts them as a job in the mailbox, and the target helps to copy them
 * if it is waiting anyway (helper.c). Such a transfer completes only when the helper has finished every chunk that it
 * claimed, or can no longer access this process's memory.
 */
#include "smcuda.h"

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
};

/* A transfer in progress. Its task owns it from mcax_btl_defer until `finish`; at other times the lock protects it. */
struct chunked_transfer {
    mcax_task_t task;
    struct endpoint *endpoint;
    const struct unpacked_rkey *rkey;
    mcax_transfer_t *transfer;
    int error;                          /* 0, or the errno value of the chunk that failed */
    uint32_t next;                      /* the next chunk to copy; while the job is posted, the job's first chunk */
    uint32_t count;                     /* of chunks; 0 until the first `run` */
    uint32_t own_claims, helper_claims; /* chunks that each side has claimed from the job */
    uint32_t faulted_in;                /* chunks whose pages are prefaulted */
    bool may_post, is_posted;           /* it may still be posted as a job; it is posted now */
    bool has_invited;                   /* the target has been told of the job */
    bool is_declined;                   /* the first `run` has left it to packets */
    struct span_position boundaries[];  /* `count` + 1 positions, which the first `run` computes */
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
}

static int transfer_chunk(struct endpoint *endpoint, const struct unpacked_rkey *rkey, const mcax_transfer_t *transfer,
                          struct span_position begin, struct span_position end)
{
    const struct chunk chunk = {transfer->spans + begin.index, begin, end};
    if (!rkey->mapped) {
        const struct cma_addresses addresses = {(uintptr_t)transfer->base, rkey->address, transfer->is_put, false};
        return cma_copy_chunk(endpoint, &addresses, &chunk, COUNT_CMA_BYTES);
    }
    uint64_t bytes = mapped_copy_chunk(&chunk, transfer, rkey->mapped);
    mcax_count(&endpoint->module->counters[COUNT_MAPPED_BYTES], (int64_t)bytes);
    return 0;
}

/* ---- The job ---- */

static bool has_chunk(uint64_t claim)
{
    return (uint32_t)claim < claim >> 32;
}

bool job_is_open(struct job *job)
{
    return has_chunk(atomic_load(&job->claim));
}

bool job_claim(struct job *job, uint32_t *index)
{
    uint64_t claim = atomic_load(&job->claim);
    while (has_chunk(claim) && !atomic_compare_exchange_weak(&job->claim, &claim, claim + 1))
        continue;
    *index = (uint32_t)claim;
    return has_chunk(claim);
}

/* Posts the remaining chunks as a job, if there are enough, the peer can use CMA, and no other job is posted. */
static void post_job(struct chunked_transfer *chunked)
{
    struct endpoint *endpoint = chunked->endpoint;
    struct chunked_transfer *no_transfer = NULL;
    if (chunked->count - chunked->next < MIN_JOB_CHUNKS || !atomic_load(&endpoint->out->can_cma) ||
        !atomic_compare_exchange_strong(&endpoint->job_transfer, &no_transfer, chunked))
        return;

    struct job *job = &endpoint->out->job;
    job->boundaries = (uintptr_t)chunked->boundaries;
    job->spans = (uintptr_t)chunked->transfer->spans;
    job->initiator_base = (uintptr_t)chunked->transfer->base;
    job->target_base = chunked->rkey->address;
    job->is_put = chunked->transfer->is_put;
    atomic_store_explicit(&job->helped, 0, memory_order_relaxed);
    atomic_store_explicit(&job->failed, 0, memory_order_relaxed);
    atomic_store(&job->claim, (uint64_t)chunked->count << 32 | chunked->next);
    chunked->is_posted = true;
    chunked->may_post = false;
}

static bool is_target_waiting(const struct endpoint *endpoint)
{
    return atomic_load_explicit(&endpoint->peer_doorbell->is_waiting, memory_order_relaxed);
}

/* This is tried before each chunk, so a target that begins to wait while the transfer runs helps with the rest. */
static void invite_helper(struct chunked_transfer *chunked)
{
    chunked->has_invited = is_target_waiting(chunked->endpoint);
    if (chunked->has_invited)
        doorbell_notify(chunked->endpoint, false);
}

/* ---- The task ---- */

/*
 * Prefaults every chunk before `end`. That includes the chunks that the helper copied: otherwise a later transfer of
 * the same memory would take their page faults.
 */
static void fault_in_until(struct chunked_transfer *chunked, uint32_t end)
{
    const struct unpacked_rkey *rkey = chunked->rkey;
    for (; rkey->mapped && chunked->faulted_in < end; chunked->faulted_in++) {
        const struct span_position *boundaries = &chunked->boundaries[chunked->faulted_in];
        const struct chunk chunk = {chunked->transfer->spans + boundaries[0].index, boundaries[0], boundaries[1]};
        for (size_t i = 0, count = chunk_span_count(&chunk); i < count; i++) {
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
    if (!chunked->rkey->is_message || chunked->rkey->mapped || !chunked->endpoint->module->config->prefer_ring)
        return false;
    for (int64_t end = now_ns() + TIME_TO_START_WAITING; !is_target_waiting(chunked->endpoint);)
        if (now_ns() > end)
            return false;
    return true;
}

/* Copies one chunk. */
static bool transfer_run(mcax_task_t *task)
{
    struct chunked_transfer *chunked = container_of(task, struct chunked_transfer, task);
    struct job *job = &chunked->endpoint->out->job;
    chunked->is_declined = chunked->count == 0 && leaves_message_to_ring(chunked);
    if (chunked->is_declined || !mcax_btl_proceed(chunked->transfer))
        return false;
    if (chunked->count == 0)
        cut_into_chunks(chunked);
    if (chunked->may_post)
        post_job(chunked);
    if (chunked->is_posted && !chunked->has_invited)
        invite_helper(chunked);

    uint32_t index = chunked->next;
    if (!chunked->is_posted)
        chunked->next++;
    else if (job_claim(job, &index))
        chunked->own_claims++;
    else
        return false;
    fault_in_until(chunked, index + 1);
    chunked->error = transfer_chunk(chunked->endpoint, chunked->rkey, chunked->transfer, chunked->boundaries[index],
                                    chunked->boundaries[index + 1]);
    return chunked->error == 0 && (chunked->is_posted ? job_is_open(job) : chunked->next < chunked->count);
}

/* Reports the result to the core, and frees the transfer. `is_whole` means that no chunk was left out. */
static void complete_transfer(struct chunked_transfer *chunked, bool is_whole)
{
    mcax_status_t status =
        chunked->is_declined ? MCAX_UNSUPPORTED : cma_status_from_errno(chunked->endpoint, chunked->error);
    mcax_btl_complete(chunked->transfer, status == MCAX_OK && !is_whole ? MCAX_CANCELLED : status);
    free(chunked);
}

void transfer_check_helper(struct endpoint *endpoint)
{
    struct chunked_transfer *chunked = endpoint->awaiting_helper;
    if (!chunked)
        return;
    bool has_helped = atomic_load(&endpoint->out->job.helped) == chunked->helper_claims;
    if (!has_helped && !endpoint->is_aborted)
        return;

    uint32_t failed = atomic_load(&endpoint->out->job.failed);
    bool was_all_claimed = has_helped && chunked->next == chunked->count;
    endpoint->awaiting_helper = NULL;
    chunked->is_posted = false;
    atomic_store(&endpoint->job_transfer, NULL);
    if (was_all_claimed && chunked->error == 0 && failed > 0 && failed <= chunked->count) {
        /* The helper failed on one chunk. Copy that one here, so that any error is met in this process. */
        chunked->next = failed - 1;
        chunked->count = failed;
        mcax_btl_defer(endpoint->peer, &chunked->task);
    } else {
        complete_transfer(chunked, was_all_claimed);
    }
}

static void transfer_finish(mcax_task_t *task)
{
    struct chunked_transfer *chunked = container_of(task, struct chunked_transfer, task);
    if (!chunked->is_posted) {
        complete_transfer(chunked, chunked->count > 0 && chunked->next == chunked->count);
        return;
    }
    /*
     * Close the job. Either transfer_check_helper below sees the helper's final count, or the helper sees that the job
     * is closed and notifies the doorbell, which calls transfer_check_helper again.
     */
    uint32_t next = (uint32_t)atomic_exchange(&chunked->endpoint->out->job.claim, 0);
    chunked->helper_claims = next - chunked->next - chunked->own_claims;
    chunked->next = next;
    chunked->endpoint->awaiting_helper = chunked;
    transfer_check_helper(chunked->endpoint);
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

mcax_status_t smcuda_transfer(void *opaque, void *handle, mcax_transfer_t *transfer)
{
    struct endpoint *endpoint = opaque;
    const struct unpacked_rkey *rkey = handle;
    switch (choose_transfer_method(endpoint, rkey, transfer)) {
    case DECLINE:
        return MCAX_UNSUPPORTED;
    case DECLINE_FOR_GOOD:
        return MCAX_UNREACHABLE;
    case COPY_AT_ONCE:
        if (!rkey->mapped)
            wake_target_for_stream(endpoint);
        return cma_status_from_errno(endpoint, transfer_chunk(endpoint, rkey, transfer, (struct span_position){0},
                                                              (struct span_position){transfer->count, 0}));
    case COPY_IN_CHUNKS:
        break;
    }

    /* An upper bound: each chunk but the last has either the most bytes or the most spans. */
    uint64_t most_chunks = transfer->bytes / chunk_bytes(transfer) + transfer->count / CHUNK_SPANS + 1;
    struct chunked_transfer *chunked =
        most_chunks < UINT32_MAX ? malloc(sizeof *chunked + (most_chunks + 1) * sizeof *chunked->boundaries) : NULL;
    if (!chunked)
        return MCAX_UNSUPPORTED;
    *chunked = (struct chunked_transfer){{.run = transfer_run, .finish = transfer_finish},
                                         endpoint,
                                         rkey,
                                         transfer,
                                         .may_post = suits_cma(transfer) && endpoint->module->config->use_helper};
    mcax_btl_defer(endpoint->peer, &chunked->task);
    return MCAX_BUSY;
}
