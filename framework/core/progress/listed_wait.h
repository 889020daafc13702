/*
 * A blocking probe or signal wait is no operation, so reports and warn_after find it in a list of its own. A wait
 * enters that list only once it has lasted; see list_if_long, in wait.c. All of this needs the lock.
 */
#ifndef CORE_PROGRESS_LISTED_WAIT_H
#define CORE_PROGRESS_LISTED_WAIT_H

#include "core/progress/op.h"

/* What a wait is for. It points to nothing that can be freed, since it may outlive the call. */
struct wait_subject {
    struct op_description description; /* with no `peer` */
    mcax_peer_t peer;                  /* or MCAX_ANY_PEER */
    uint64_t detail;                   /* what else tells two waits of one kind apart, such as a mask */
};

/*
 * One call's entry is on its thread's stack. That of mcax_sliced_wait_begin is from malloc, and stands for all of its
 * thread's calls that have one subject. It has no subject, and so no name, until the first of those has lasted.
 */
struct listed_wait {
    struct wait_subject subject;
    const struct thread *thread;
    int64_t started_at;
    bool is_overdue; /* it has been logged for warn_after */
    struct listed_wait *prev, *next;
};

/* Lists `entry`, and returns true; unless a sliced wait of this thread stands for it. */
bool listed_wait_add(mcax_t *mcax, struct listed_wait *entry);
void listed_wait_remove(mcax_t *mcax, struct thread *thread, struct listed_wait *entry);
/* Frees the sliced waits that the application has not ended, when the context closes. */
void listed_waits_destroy(mcax_t *mcax);

#endif
