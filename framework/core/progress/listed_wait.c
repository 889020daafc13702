/* The list of long waits, and the calls that make several short waits one entry of it. */
#include "core/progress/listed_wait.h"

#include <stdlib.h>

struct mcax_sliced_wait {
    struct listed_wait entry;
    mcax_t *mcax;
};

static bool is_same_subject(const struct wait_subject *one, const struct wait_subject *other)
{
    return one->description.name == other->description.name && one->description.tag == other->description.tag &&
           one->peer == other->peer && one->detail == other->detail;
}

/* A thread is in one call at a time, so its other entries are sliced waits. The newest comes first. */
bool listed_wait_add(mcax_t *mcax, struct listed_wait *entry)
{
    if (!entry->subject.description.may_wait_long)
        coarse_clock_now(mcax); /* warn_after scans while that clock runs */
    struct listed_wait *sliced;
    DL_SEARCH_SCALAR(progress_of(mcax)->listed_waits, sliced, thread, entry->thread);
    if (sliced && !sliced->subject.description.name)
        sliced->subject = entry->subject;
    if (sliced && is_same_subject(&sliced->subject, &entry->subject))
        return false;
    DL_PREPEND(progress_of(mcax)->listed_waits, entry);
    return true;
}

void listed_wait_remove(mcax_t *mcax, struct thread *thread, struct listed_wait *entry)
{
    DL_DELETE(progress_of(mcax)->listed_waits, entry);
    if (entry->is_overdue)
        thread->overdue_wait_ended_at = clock_now();
}

void listed_waits_destroy(mcax_t *mcax)
{
    struct listed_wait *entry, *next;
    DL_FOREACH_SAFE(progress_of(mcax)->listed_waits, entry, next)
        free(container_of(entry, mcax_sliced_wait_t, entry));
}

/* ---- Sliced waits ---- */

/* An unlock runs other calls' deferred work, whose failures must not replace the message of the latest slice. */
static void unlock_keeping_error(mcax_t *mcax, struct thread *thread)
{
    mca_error_divert();
    progress_unlock(mcax, thread);
    mca_error_undivert();
}

mcax_status_t mcax_sliced_wait_begin(mcax_t *mcax, int waited_ms, mcax_sliced_wait_t **wait)
{
    if (wait)
        *wait = NULL;
    if (!mcax || !wait)
        return fail_null(mcax ? "wait" : "mcax");
    if (waited_ms < 0)
        return mcax_fail(MCAX_INVALID, "waited_ms must be 0 or more, but is %d", waited_ms);
    mcax_sliced_wait_t *sliced = malloc(sizeof *sliced);
    if (!sliced)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a sliced wait");
    struct thread *thread = thread_self();
    const int64_t started_at = clock_now() - waited_ms * MILLISECOND;
    const bool was_logged = thread->overdue_wait_ended_at != 0 && thread->overdue_wait_ended_at > started_at;
    *sliced = (mcax_sliced_wait_t){{.thread = thread, .started_at = started_at, .is_overdue = was_logged}, mcax};
    lock_take(&mcax->lock, thread);
    DL_PREPEND(progress_of(mcax)->listed_waits, &sliced->entry);
    unlock_keeping_error(mcax, thread);
    *wait = sliced;
    return MCAX_OK;
}

void mcax_sliced_wait_end(mcax_sliced_wait_t *wait)
{
    if (!wait)
        return;
    struct thread *thread = thread_self();
    lock_take(&wait->mcax->lock, thread);
    DL_DELETE(progress_of(wait->mcax)->listed_waits, &wait->entry);
    unlock_keeping_error(wait->mcax, thread);
    free(wait);
}
