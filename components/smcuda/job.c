/*
 * The initiator's side of a job: posting a transfer's chunks for the target to help with, and settling the job's end.
 * helper.c has the target's side.
 *
 * The helper can be stopped, or lose its core, while it holds a chunk. The initiator then takes that chunk back, and so
 * must be sure that the helper will never copy it, wherever it goes on from. The helper copies a chunk with a single
 * CMA call. The kernel works through the call's blocks in order, and gives up at the first one that it cannot access.
 * The blocks are:
 *   1.  a byte that sets the job's `copy_state` to COPY_BEGUN;
 *   2.  a byte of the gate, which is a page of the initiator's mapping of the mailbox;
 *   3.  the data;
 *   4.  a byte that sets `copy_state` to COPY_ENDED.
 *
 * The initiator closes the gate with mprotect, and then reads `copy_state`. Unless that is COPY_BEGUN, the call has
 * either moved all its data, or has yet to reach the gate and will fail there. COPY_BEGUN has to be waited out. It does
 * not last, since a signal or a debugger stops a thread only after the call. It stays set if the call fails, though,
 * and the helper may then be stopped before it reports. So a helper that /proc shows as stopped is not waited for.
 *
 * Whoever has set the endpoint's `is_job_taken` owns its `job` fields, and may call these functions without the lock.
 */
#include "smcuda.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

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

/* Returns whether the gate is now as asked. */
static bool set_gate_closed(struct endpoint *endpoint, bool is_closed)
{
    if (endpoint->job.is_gate_closed != is_closed &&
        mprotect(endpoint->out->gate, sizeof endpoint->out->gate, is_closed ? PROT_NONE : PROT_READ | PROT_WRITE) == 0)
        endpoint->job.is_gate_closed = is_closed;
    return endpoint->job.is_gate_closed == is_closed;
}

/* Whether the helper has reported on every chunk that it claimed from the latest job. */
static bool has_helper_reported(const struct endpoint *endpoint)
{
    return atomic_load(&endpoint->out->job.helped) == endpoint->job.helper_claims;
}

/* The job stays out of use for as long as the helper has not noticed that a chunk was taken back. */
bool job_take(struct endpoint *endpoint)
{
    if (atomic_exchange(&endpoint->is_job_taken, true))
        return false;
    if (has_helper_reported(endpoint) && set_gate_closed(endpoint, false))
        return true;
    job_release(endpoint);
    return false;
}

void job_release(struct endpoint *endpoint)
{
    atomic_store(&endpoint->is_job_taken, false);
}

void job_post(struct endpoint *endpoint, struct job_work work, uint32_t first, uint32_t count)
{
    struct job *job = &endpoint->out->job;
    endpoint->job = (struct posted_job){.next = first};
    job->work = work;
    job->mailbox = (uintptr_t)endpoint->out;
    job->begun = COPY_BEGUN;
    job->ended = COPY_ENDED;
    atomic_store_explicit(&job->helped, 0, memory_order_relaxed);
    atomic_store_explicit(&job->has_failed, false, memory_order_relaxed);
    atomic_store_explicit(&job->is_overdue, false, memory_order_relaxed);
    atomic_store(&job->claim, (uint64_t)count << 32 | first);
    doorbell_notify(endpoint, false);
}

/* The chunks between the initiator's previous claim and `next` have gone to the helper. */
static void count_helper_claims(struct posted_job *posted, uint32_t next)
{
    if (next > posted->next)
        posted->helper_chunk = next - 1;
    posted->helper_claims += next - posted->next;
    posted->next = next;
}

bool job_claim_own(struct endpoint *endpoint, uint32_t *index)
{
    if (!job_claim(&endpoint->out->job, index))
        return false;
    count_helper_claims(&endpoint->job, *index);
    endpoint->job.next++;
    return true;
}

uint32_t job_close(struct endpoint *endpoint)
{
    count_helper_claims(&endpoint->job, (uint32_t)atomic_exchange(&endpoint->out->job.claim, 0));
    return endpoint->job.next;
}

enum job_outcome job_check(const struct endpoint *endpoint)
{
    if (!has_helper_reported(endpoint))
        return JOB_PENDING;
    return atomic_load(&endpoint->out->job.has_failed) ? JOB_CHUNK_LEFT : JOB_DONE;
}

/* Whether a signal or a debugger has stopped the helper's thread, which is then in no system call. */
static bool is_helper_stopped(const struct endpoint *endpoint)
{
    char path[64], stat[128] = "";
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", endpoint->pid, atomic_load(&endpoint->out->job.helper_thread));
    int fd = MCAX_NEW_FD(open(path, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return false;
    /* The state follows the thread's name, which is in parentheses. */
    const char *name_end = read(fd, stat, sizeof stat - 1) > 0 ? strrchr(stat, ')') : NULL;
    close(fd);
    return name_end && (strncmp(name_end, ") T", 3) == 0 || strncmp(name_end, ") t", 3) == 0);
}

/* Closes the gate. Returns COPY_BEGUN if the helper may have passed it, and still be copying. A copy that has failed
 * counts as COPY_NOT_BEGUN, since its chunk has to be copied again. */
static enum copy_state shut_helper_out(struct endpoint *endpoint)
{
    const struct job *job = &endpoint->out->job;
    if (!set_gate_closed(endpoint, true))
        return COPY_BEGUN;
    enum copy_state state = atomic_load(&job->copy_state);
    if (state != COPY_BEGUN || !is_helper_stopped(endpoint))
        return state;
    return atomic_load(&job->copy_state) == COPY_ENDED ? COPY_ENDED : COPY_NOT_BEGUN;
}

/*
 * The helper resets `copy_state` and `helper_thread` before each claim, and so perhaps just after it has reported. The
 * report is therefore read last, and counts for more than the state.
 */
enum job_outcome job_recall(struct endpoint *endpoint)
{
    atomic_store(&endpoint->out->job.is_overdue, true);
    if (has_helper_reported(endpoint))
        return job_check(endpoint);
    enum copy_state state = shut_helper_out(endpoint);
    if (has_helper_reported(endpoint))
        return job_check(endpoint);
    if (state == COPY_BEGUN)
        return JOB_PENDING;
    mcax_count(&endpoint->module->counters[COUNT_STALLED_HELPERS], 1);
    return state == COPY_ENDED ? JOB_DONE : JOB_CHUNK_LEFT;
}

/*
 * A stalled helper may still make its call. If the mailbox's addresses had been reused by then, the gate would be open
 * again. So in that rare case they stay reserved for the life of the process, with no memory behind them.
 */
void job_unmap_mailbox(struct endpoint *endpoint)
{
    if (endpoint->job.is_gate_closed && !has_helper_reported(endpoint) && mcax_btl_peer_lives(endpoint->peer))
        (void)mmap(endpoint->out, sizeof *endpoint->out, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else
        mcax_btl_unmap_file(endpoint->out, sizeof *endpoint->out);
}
