/* The queues of jobs, and the helper threads that run them. */
#include "core/progress/job.h"

#include "core/progress/wait.h"

/* A program that registers a buffer for each request keeps its thread, and an idle context soon has none. */
#define LONGEST_IDLE_TIME (100 * MILLISECOND)

static void run_next_job(struct jobs *jobs, struct thread *thread)
{
    mcax_t *mcax = jobs->mcax;
    mcax_job_t *job = jobs->queued;
    DL_DELETE(jobs->queued, job);
    progress_unlock(mcax, thread);
    mcax_guard_stdio();
    job->run(job);
    mcax_unguard_stdio(-1);
    lock_take(&mcax->lock, thread);
    jobs->unfinished--; /* first, so that a job which `finish` submits needs no further thread */
    job->finish(job);
    progress_run_deferred(mcax);
    if (jobs->unfinished == 0)
        progress_wake_waiters(mcax);
}

static void mark_own_end(struct jobs *jobs)
{
    jobs->live_threads--;
    for (struct job_thread *slot = jobs->threads; slot < jobs->threads + MAX_GPU_JOB_THREADS; slot++)
        if (slot->state == JOB_THREAD_LIVE && pthread_equal(slot->id, pthread_self()))
            slot->state = JOB_THREAD_ENDED;
}

/* A thread ends when it has waited in vain. A wake-up is only a hint, since another thread may have taken its job. */
static void *job_thread_main(void *arg)
{
    struct jobs *jobs = arg;
    mcax_t *mcax = jobs->mcax;
    struct thread *thread = thread_register(THREAD_OF_LIBRARY);
    pthread_setname_np(pthread_self(), "mcax-job");
    for (bool goes_on = true; goes_on;) {
        const struct timespec deadline = timespec_of(clock_now() + LONGEST_IDLE_TIME);
        const bool is_woken = sem_clockwait(&jobs->wakeups, CLOCK_MONOTONIC, &deadline) == 0;
        lock_take(&mcax->lock, thread);
        goes_on = jobs->queued || (is_woken && !mcax->is_closing);
        if (jobs->queued)
            run_next_job(jobs, thread);
        if (!goes_on)
            mark_own_end(jobs);
        mcax->lock.streak = 0; /* as for the progress thread, the lock must not become biased to this one */
        progress_unlock(mcax, thread);
    }
    return NULL;
}

/* A thread that has marked its end has also released the lock, so joining it here takes only a moment. */
static bool start_job_thread(struct jobs *jobs)
{
    struct job_thread *slot = jobs->threads;
    while (slot->state == JOB_THREAD_LIVE)
        slot++;
    if (slot->state == JOB_THREAD_ENDED)
        pthread_join(slot->id, NULL);
    const bool has_started = thread_spawn(&slot->id, job_thread_main, jobs);
    slot->state = has_started ? JOB_THREAD_LIVE : JOB_THREAD_NONE;
    jobs->live_threads += has_started;
    return has_started;
}

static mcax_status_t submit_to(struct jobs *jobs, unsigned max_threads, mcax_job_t *job)
{
    const bool needs_thread = jobs->unfinished >= jobs->live_threads && jobs->live_threads < max_threads;
    if (needs_thread && !start_job_thread(jobs) && jobs->live_threads == 0)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "cannot start a helper thread; raise `ulimit -u` or `ulimit -v`, or after mlockall `ulimit -l`");
    DL_APPEND(jobs->queued, job);
    jobs->unfinished++;
    sem_post(&jobs->wakeups);
    return MCAX_OK;
}

mcax_status_t job_submit(mcax_t *mcax, mcax_job_t *job)
{
    return submit_to(&progress_of(mcax)->host_jobs, MAX_HOST_JOB_THREADS, job);
}

mcax_status_t job_submit_for_gpu(mcax_t *mcax, mcax_job_t *job)
{
    return submit_to(&progress_of(mcax)->gpu_jobs, MAX_GPU_JOB_THREADS, job);
}

static bool are_all_finished(void *mcax)
{
    return progress_of(mcax)->host_jobs.unfinished == 0 && progress_of(mcax)->gpu_jobs.unfinished == 0;
}

mcax_status_t jobs_await_all(mcax_t *mcax, struct thread *thread, int64_t deadline)
{
    if (progress_wait(mcax, thread, &(struct wait){are_all_finished, mcax, deadline, .is_for_link = true}))
        return MCAX_OK;
    return mcax_fail(MCAX_TIMEOUT, "%s; keep every buffer, and call again or exit",
                     progress_of(mcax)->gpu_jobs.unfinished > 0
                         ? "a call of the GPU's driver has not returned, and may be waiting for the GPU"
                         : "a transport is still starting, or registering memory");
}

static void stop_threads(struct jobs *jobs)
{
    mcax_t *mcax = jobs->mcax;
    pthread_t ids[MAX_GPU_JOB_THREADS];
    size_t count = 0;
    struct thread *thread = progress_enter(mcax);
    for (const struct job_thread *slot = jobs->threads; slot < jobs->threads + MAX_GPU_JOB_THREADS; slot++) {
        if (slot->state != JOB_THREAD_NONE) {
            ids[count++] = slot->id;
            sem_post(&jobs->wakeups);
        }
    }
    progress_leave(mcax, thread, MCAX_OK);
    while (count > 0)
        pthread_join(ids[--count], NULL);
}

void jobs_stop_threads(mcax_t *mcax)
{
    stop_threads(&progress_of(mcax)->host_jobs);
    stop_threads(&progress_of(mcax)->gpu_jobs);
}
