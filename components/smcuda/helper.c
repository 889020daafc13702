/*
 * The target's half of a job: it copies some chunks of the peer's transfer with CMA, so that two cores share the work.
 * job.c has the initiator's half.
 *
 * The helper is an idle-time task, so only a thread that is waiting in mcax anyway copies chunks. The memory cannot go
 * away under it. The initiator sends no DETACH or FIN until every claimed chunk is copied or taken back. If the
 * initiator is lost, the core keeps the region or the send buffer exposed until the task has finished.
 */
#include "smcuda.h"

#include <errno.h>
#include <unistd.h>

/*
 * Reads the chunk's boundaries and spans from the initiator, and then copies it. Returns 0 or an errno value. Once the
 * job is overdue the initiator may have freed both arrays, so what was read from them is not used.
 */
static int copy_claimed_chunk(struct endpoint *endpoint, const struct job *job, uint32_t index)
{
    const struct job_work *work = &job->work;
    struct span_position boundaries[2];
    int error = cma_read(endpoint, boundaries, work->boundaries + index * sizeof *boundaries, sizeof boundaries);
    if (error != 0)
        return error;

    mcax_span_t spans[CHUNK_SPANS];
    const struct chunk chunk = {spans, boundaries[0], boundaries[1]};
    size_t count = chunk_span_count(&chunk);
    error = count <= CHUNK_SPANS
                ? cma_read(endpoint, spans, work->spans + boundaries[0].index * sizeof *spans, count * sizeof *spans)
                : EFAULT;
    if (error != 0)
        return error;
    return atomic_load(&job->is_overdue) ? EFAULT : cma_copy_job_chunk(endpoint, &chunk);
}

/* Whether the peer's job has a chunk left that this process may copy. The helper stops after its first failure. */
static bool can_help(struct endpoint *endpoint)
{
    return job_is_open(&endpoint->in->job) && !atomic_load(&endpoint->in->job.has_failed) && cma_works(endpoint) &&
           endpoint->module->config->use_helper;
}

static bool helper_run(mcax_task_t *task)
{
    struct endpoint *endpoint = container_of(task, struct endpoint, helper_task);
    struct job *job = &endpoint->in->job;
    uint32_t index;
    atomic_store(&job->copy_state, COPY_NOT_BEGUN);
    atomic_store(&job->helper_thread, gettid());
    endpoint->found_no_chunk = !can_help(endpoint) || !job_claim(job, &index);
    if (endpoint->found_no_chunk)
        return false;

    int error = copy_claimed_chunk(endpoint, job, index);
    if (error != 0)
        atomic_store(&job->has_failed, true);
    atomic_fetch_add(&job->helped, 1);
    /* The initiator polls for this report until the job is overdue. It sets that flag before it looks again. */
    if (atomic_load(&job->is_overdue))
        doorbell_notify(endpoint, true);
    /* EFAULT is the closed gate, or else the initiator, which repeats a failed chunk, deals with it. */
    if (error != EFAULT)
        cma_status_from_errno(endpoint, error);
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
