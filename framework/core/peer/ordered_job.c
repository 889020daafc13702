/*
 * Ordered jobs (mcax_ordered_job_t). One ordinary job, the carrier, runs the first of the queue and is then submitted
 * again. So however many there are, they occupy one helper thread, and leave the others to other jobs.
 */
#include "core/peer/peer.h"
#include "core/progress/job.h"

#define RETRY_DELAY (10 * MILLISECOND)

static void submit_carrier(void *arg)
{
    struct ordered_jobs *jobs = arg;
    mcax_t *mcax = peer_of_handle(jobs->queued->peer)->mcax;
    if (job_submit_for_gpu(mcax, &jobs->carrier) == MCAX_OK)
        return;
    jobs->retry = (struct timer){.fire = submit_carrier, .arg = jobs};
    timer_set(progress_loop(mcax), &jobs->retry, RETRY_DELAY);
}

/* Other threads only append meanwhile, which changes neither `queued` nor the first job's hooks. */
static void run_first(mcax_job_t *carrier)
{
    mcax_ordered_job_t *job = container_of(carrier, struct ordered_jobs, carrier)->queued;
    if (job->run)
        job->run(job);
}

static void finish_first(mcax_job_t *carrier)
{
    struct ordered_jobs *jobs = container_of(carrier, struct ordered_jobs, carrier);
    mcax_ordered_job_t *job = jobs->queued;
    struct peer *peer = peer_of_handle(job->peer);
    DL_DELETE(jobs->queued, job);
    peer->transport.ordered_jobs--;
    job->finish(job);
    if (peer_is_lost(peer)) /* its teardown waits for the last job */
        peer_schedule(peer);
    jobs->is_carrying = jobs->queued != NULL;
    if (jobs->is_carrying)
        submit_carrier(jobs);
}

void mcax_btl_offload_ordered(mcax_btl_peer_t *peer, mcax_ordered_job_t *job)
{
    struct ordered_jobs *jobs = &peers_of(peer_of_handle(peer)->mcax)->ordered_jobs;
    job->peer = peer;
    peer_of_handle(peer)->transport.ordered_jobs++;
    DL_APPEND(jobs->queued, job);
    if (jobs->is_carrying)
        return;
    jobs->is_carrying = true;
    jobs->carrier = (mcax_job_t){.run = run_first, .finish = finish_first};
    submit_carrier(jobs);
}
