/*
 * The target's half of a job: it copies some chunks of the peer's transfer with CMA, so that two cores share the work.
 * transfer.c has the initiator's half.
 *
 * The helper is an idle-time task, so only a thread that is waiting in mcax anyway copies chunks. The memory cannot go
 * away under it. The initiator sends no DETACH or FIN until every claimed chunk is counted in `helped`. If the
 * initiator is lost, the core keeps the region or the send buffer exposed until the task has finished.
 */
#include "smcuda.h"

#include <errno.h>

/* Reads the chunk's boundaries and spans from the initiator, and then copies it. Returns 0 or an errno value. */
static int copy_claimed_chunk(struct endpoint *endpoint, const struct job *job, uint32_t index)
{
    struct span_position boundaries[2];
    int error = cma_read(endpoint, boundaries, job->boundaries + index * sizeof *boundaries, sizeof boundaries);
    if (error != 0)
        return error;

    mcax_span_t spans[CHUNK_SPANS];
    const struct chunk chunk = {spans, boundaries[0], boundaries[1]};
    size_t count = chunk_span_count(&chunk);
    error = count <= CHUNK_SPANS
                ? cma_read(endpoint, spans, job->spans + boundaries[0].index * sizeof *spans, count * sizeof *spans)
                : EFAULT;
    const struct cma_addresses addresses = {job->initiator_base, job->target_base, job->is_put, true};
    return error != 0 ? error : cma_copy_chunk(endpoint, &addresses, &chunk, COUNT_HELPED_BYTES);
}

/* Whether the peer's job has a chunk left that this process may copy. The helper stops after its first failure. */
static bool can_help(struct endpoint *endpoint)
{
    return job_is_open(&endpoint->in->job) && atomic_load(&endpoint->in->job.failed) == 0 && cma_works(endpoint) &&
           endpoint->module->config->use_helper;
}

static bool helper_run(mcax_task_t *task)
{
    struct endpoint *endpoint = container_of(task, struct endpoint, helper_task);
    struct job *job = &endpoint->in->job;
    uint32_t index;
    endpoint->found_no_chunk = !can_help(endpoint) || !job_claim(job, &index);
    if (endpoint->found_no_chunk)
        return false;

    ORDER_AFTER_PEER(endpoint);
    int error = copy_claimed_chunk(endpoint, job, index);
    ORDER_BEFORE_PEER(endpoint);
    if (error != 0)
        atomic_store(&job->failed, index + 1);
    /* The initiator repeats a failed chunk, so it will meet an EFAULT itself and report it. */
    if (error != 0 && error != EFAULT)
        cma_status_from_errno(endpoint, error);
    atomic_fetch_add(&job->helped, 1);
    if (!job_is_open(job))
        doorbell_notify(endpoint, true);
    return true;
}

static void helper_finish(mcax_task_t *task)
{
    struct endpoint *endpoint = container_of(task, struct endpoint, helper_task);
    endpoint->is_helping = false;
    /*
     * The peer may have posted its next job after `run` last looked, and that notification was ignored while
     * `is_helping` was set. If this flag is clear, the task ended because the peer is lost, and must not start again.
     */
    if (endpoint->found_no_chunk)
        helper_start_if_needed(endpoint);
}

void helper_start_if_needed(struct endpoint *endpoint)
{
    if (endpoint->is_helping || !can_help(endpoint))
        return;
    endpoint->is_helping = true;
    endpoint->found_no_chunk = false;
    endpoint->helper_task = (mcax_task_t){.run = helper_run, .finish = helper_finish, .is_favour = true};
    mcax_btl_defer(endpoint->peer, &endpoint->helper_task);
}
