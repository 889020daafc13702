/*
 * Transfers in chunks, through a mapping or with CMA. A large one is posted as a job, so that the owner can take chunks
 * too if it is waiting anyway; it completes only once the owner has finished those, or can touch nothing any more.
 */
#include "smcuda.h"

#include <stdlib.h>

enum {
    PACKED_BYTES = 1 << 10,   /* the kernel takes longer to find a block this small than to copy it twice */
    AT_ONCE_BYTES = 32 << 10, /* up to here, a copy is short enough to make under the lock */
    AT_ONCE_SPANS = 16,
    MIN_CHUNK_BYTES = 64 << 10,
    MAX_CHUNK_BYTES = 256 << 10,
    CHUNKS_WANTED = 8,
    CHUNKS_WORTH_SHARING = 3,
};

/* Its task has it while that is deferred; else the lock covers it. */
struct move {
    mcax_task_t task;
    struct endpoint *endpoint;
    const struct attachment *attachment;
    mcax_transfer_t *transfer;
    int error;

    uint32_t next, count; /* of chunks; while it is shared, the job has the true `next` */
    uint32_t own_claims, helper_claims, faulted_in;
    bool may_share, is_shared;
    struct mark marks[]; /* `count` + 1 of them, made by the first run */
};

static uint64_t chunk_bytes(const mcax_transfer_t *transfer)
{
    uint64_t bytes = transfer->bytes / CHUNKS_WANTED / 4096 * 4096;
    return bytes < MIN_CHUNK_BYTES ? MIN_CHUNK_BYTES : bytes > MAX_CHUNK_BYTES ? MAX_CHUNK_BYTES : bytes;
}

static void cut_into_chunks(struct move *move)
{
    const mcax_transfer_t *transfer = move->transfer;
    const uint64_t limit = chunk_bytes(transfer);
    struct mark at = {0};
    for (; at.index < transfer->count; move->count++) {
        move->marks[move->count] = at;
        uint64_t room = limit;
        for (size_t spans = 0; spans < CHUNK_SPANS && room > 0 && at.index < transfer->count; spans++) {
            uint64_t left = transfer->spans[at.index].size - at.offset;
            at = left <= room ? (struct mark){at.index + 1, 0} : (struct mark){at.index, at.offset + room};
            room -= left <= room ? left : room;
        }
    }
    move->marks[move->count] = at;
}

static int move_chunk(struct endpoint *endpoint, const struct attachment *attachment, const mcax_transfer_t *transfer,
                      struct mark begin, struct mark end)
{
    const struct chunk chunk = {transfer->spans + begin.index, begin, end};
    if (!attachment->mapped) {
        const struct route route = {(uintptr_t)transfer->base, attachment->address, transfer->is_put, false};
        return cma_move(endpoint, &route, &chunk, COUNT_CMA_BYTES);
    }
    uint64_t bytes = copy_chunk(&chunk, transfer, attachment->mapped);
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

static void share(struct move *move)
{
    struct endpoint *endpoint = move->endpoint;
    struct move *nobody = NULL;
    if (move->count - move->next < CHUNKS_WORTH_SHARING || !atomic_load(&endpoint->out->can_cma) ||
        !atomic_compare_exchange_strong(&endpoint->sharing, &nobody, move))
        return;

    struct job *job = &endpoint->out->job;
    job->marks = (uintptr_t)move->marks;
    job->spans = (uintptr_t)move->transfer->spans;
    job->base = (uintptr_t)move->transfer->base;
    job->memory = move->attachment->address;
    job->is_put = move->transfer->is_put;
    atomic_store_explicit(&job->helped, 0, memory_order_relaxed);
    atomic_store_explicit(&job->failed, 0, memory_order_relaxed);
    atomic_store(&job->claim, (uint64_t)move->count << 32 | move->next);
    move->is_shared = true;
    move->may_share = false;
    doorbell_ring(endpoint, false);
}

/* ---- The task ---- */

/* Covers the chunks that the owner took too, or each later transfer would meet their page faults instead. */
static void fault_in_until(struct move *move, uint32_t end)
{
    const struct attachment *attachment = move->attachment;
    for (; attachment->mapped && move->faulted_in < end; move->faulted_in++) {
        const struct mark *marks = &move->marks[move->faulted_in];
        const struct chunk chunk = {move->transfer->spans + marks[0].index, marks[0], marks[1]};
        for (size_t i = 0, count = chunk_span_count(&chunk); i < count; i++) {
            mcax_span_t span = chunk_span(&chunk, i);
            segment_fault_in(attachment->segment, attachment->mapped + span.remote, span.size);
        }
    }
}

static bool run(mcax_task_t *task)
{
    struct move *move = container_of(task, struct move, task);
    struct job *job = &move->endpoint->out->job;
    if (!mcax_btl_proceed(move->transfer))
        return false;
    if (move->count == 0)
        cut_into_chunks(move);
    if (move->may_share)
        share(move);

    uint32_t index = move->next;
    if (!move->is_shared)
        move->next++;
    else if (job_claim(job, &index))
        move->own_claims++;
    else
        return false;
    fault_in_until(move, index + 1);
    move->error =
        move_chunk(move->endpoint, move->attachment, move->transfer, move->marks[index], move->marks[index + 1]);
    return move->error == 0 && (move->is_shared ? job_is_open(job) : move->next < move->count);
}

static void complete(struct move *move, bool is_whole)
{
    mcax_status_t status = cma_verdict(move->endpoint, move->error);
    mcax_btl_complete(move->transfer, status == MCAX_OK && !is_whole ? MCAX_CANCELLED : status);
    free(move);
}

void transfer_check_helper(struct endpoint *endpoint)
{
    struct move *move = endpoint->awaiting;
    if (!move)
        return;
    bool has_helped = atomic_load(&endpoint->out->job.helped) == move->helper_claims;
    if (!has_helped && !endpoint->is_abandoned)
        return;

    uint32_t failed = atomic_load(&endpoint->out->job.failed);
    bool was_all_claimed = has_helped && move->next == move->count;
    endpoint->awaiting = NULL;
    move->is_shared = false;
    atomic_store(&endpoint->sharing, NULL);
    if (was_all_claimed && move->error == 0 && failed > 0 && failed <= move->count) {
        move->next = failed - 1;
        move->count = failed;
        mcax_btl_defer(endpoint->peer, &move->task);
    } else {
        complete(move, was_all_claimed);
    }
}

static void finish(mcax_task_t *task)
{
    struct move *move = container_of(task, struct move, task);
    if (!move->is_shared) {
        complete(move, move->count > 0 && move->next == move->count);
        return;
    }
    /* Either we see the helper's last count after this, or it sees the job closed and rings. */
    uint32_t next = (uint32_t)atomic_exchange(&move->endpoint->out->job.claim, 0);
    move->helper_claims = next - move->next - move->own_claims;
    move->next = next;
    move->endpoint->awaiting = move;
    transfer_check_helper(move->endpoint);
}

void smcuda_abandon(void *opaque)
{
    struct endpoint *endpoint = opaque;
    endpoint->is_abandoned = true;
    transfer_check_helper(endpoint);
}

/* Pinning scattered pages takes as long as copying them, so an owner that waits anyway does better to send them. */
static bool suits_packets(const struct endpoint *endpoint, const mcax_transfer_t *transfer)
{
    const struct doorbell *theirs = endpoint->their_doorbell;
    return !transfer->is_put && transfer->bytes / transfer->count <= MIN_CHUNK_BYTES &&
           transfer->bytes >= mcax_caches().share &&
           (atomic_load(&theirs->is_polling) || (atomic_load(&theirs->armed) & WAKE_LEVEL_MASK) == MCAX_WAKE_FOR_ALL);
}

mcax_status_t smcuda_transfer(void *opaque, void *handle, mcax_transfer_t *transfer)
{
    struct endpoint *endpoint = opaque;
    const struct attachment *attachment = handle;
    if (transfer->gpu)
        return MCAX_UNSUPPORTED;
    if (!attachment->mapped && !cma_works(endpoint))
        return MCAX_UNREACHABLE;
    if (transfer->bytes <= AT_ONCE_BYTES && transfer->count <= AT_ONCE_SPANS)
        return cma_verdict(
            endpoint, move_chunk(endpoint, attachment, transfer, (struct mark){0}, (struct mark){transfer->count, 0}));

    bool suits_cma = transfer->bytes / transfer->count > PACKED_BYTES;
    if (!attachment->mapped && (!suits_cma || suits_packets(endpoint, transfer)))
        return MCAX_UNSUPPORTED;

    /* Each chunk but the last is full of bytes or of spans. */
    uint64_t most_chunks = transfer->bytes / chunk_bytes(transfer) + transfer->count / CHUNK_SPANS + 1;
    struct move *move =
        most_chunks < UINT32_MAX ? malloc(sizeof *move + (most_chunks + 1) * sizeof *move->marks) : NULL;
    if (!move)
        return MCAX_UNSUPPORTED;
    *move = (struct move){{.run = run, .finish = finish}, endpoint, attachment, transfer, .may_share = suits_cma};
    mcax_btl_defer(endpoint->peer, &move->task);
    return MCAX_BUSY;
}
