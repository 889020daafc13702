/*
 * Jobs (mcax_job_t): calls that may block for seconds. Neither a waiting thread nor the progress thread could make one
 * and still serve the peers, so each runs on a helper thread. A context starts those as it needs them, and each ends
 * when it has been idle for a moment.
 *
 * A call of a GPU's driver can block for as long as the application's kernels run. So such jobs have a queue and
 * threads of their own, and however many are stuck, a transport can still start or register memory.
 */
#ifndef CORE_PROGRESS_JOB_H
#define CORE_PROGRESS_JOB_H

#include "core/progress/progress.h"

/* See mcax_btl_offload. Safe inside a btl's call, and in a job's `finish`. */
mcax_status_t job_submit(mcax_t *mcax, mcax_job_t *job);
/* The same, for a job that calls the accelerator. */
mcax_status_t job_submit_for_gpu(mcax_t *mcax, mcax_job_t *job);

/* Waits until no job is left. Releases the lock meanwhile. */
mcax_status_t jobs_await_all(mcax_t *mcax, struct thread *thread, int64_t deadline);
/* Call it without the lock, when no job is left and none can come. */
void jobs_stop_threads(mcax_t *mcax);

#endif
