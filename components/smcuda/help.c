/*
 * The owner's half of a job. It runs as a favour, so only a thread that is waiting anyway takes chunks. The peer keeps
 * its hold on our memory until the chunk is counted, and the core keeps that hold while a task runs.
 */
#include "smcuda.h"

#include <errno.h>

static int move_claimed_chunk(struct endpoint *endpoint, const struct job *job, uint32_t index)
{
    struct mark marks[2];
    int error = cma_read(endpoint, marks, job->marks + index * sizeof *marks, sizeof marks);
    if (error != 0)
        return error;

    mcax_span_t spans[CHUNK_SPANS];
    const struct chunk chunk = {spans, marks[0], marks[1]};
    size_t count = chunk_span_count(&chunk);
    error = count <= CHUNK_SPANS
                ? cma_read(endpoint, spans, job->spans + marks[0].index * sizeof *spans, count * sizeof *spans)
                : EFAULT;
    const struct route route = {job->base, job->memory, job->is_put, true};
    return error != 0 ? error : cma_move(endpoint, &route, &chunk, COUNT_HELPED_BYTES);
}

static bool is_asked(struct endpoint *endpoint)
{
    return job_is_open(&endpoint->in->job) && atomic_load(&endpoint->in->job.failed) == 0 && cma_works(endpoint);
}

static bool run(mcax_task_t *task)
{
    struct endpoint *endpoint = container_of(task, struct endpoint, help);
    struct job *job = &endpoint->in->job;
    uint32_t index;
    endpoint->has_run_dry = !is_asked(endpoint) || !job_claim(job, &index);
    if (endpoint->has_run_dry)
        return false;

    ORDER_AFTER_PEER(endpoint);
    int error = move_claimed_chunk(endpoint, job, index);
    ORDER_BEFORE_PEER(endpoint);
    if (error != 0)
        atomic_store(&job->failed, index + 1);
    if (error != 0 && error != EFAULT) /* that one is for the peer to meet again, and to report */
        cma_verdict(endpoint, error);
    atomic_fetch_add(&job->helped, 1);
    if (!job_is_open(job))
        doorbell_ring(endpoint, true);
    return true;
}

static void finish(mcax_task_t *task)
{
    struct endpoint *endpoint = container_of(task, struct endpoint, help);
    endpoint->is_helping = false;
    if (endpoint->has_run_dry) /* and not ended by the peer's loss: the next job may have rung meanwhile */
        help_if_asked(endpoint);
}

void help_if_asked(struct endpoint *endpoint)
{
    if (endpoint->is_helping || !is_asked(endpoint))
        return;
    endpoint->is_helping = true;
    endpoint->has_run_dry = false;
    endpoint->help = (mcax_task_t){.run = run, .finish = finish, .is_favour = true};
    mcax_btl_defer(endpoint->peer, &endpoint->help);
}
