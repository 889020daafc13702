/*
 * Completion queues. A watched completion is in one of its queue's two lists: `watched` while it has operations, and
 * then `finished` until its cookie is taken. The links are part of the completion, so no step allocates or can fail.
 */
#ifndef CORE_PROGRESS_QUEUE_H
#define CORE_PROGRESS_QUEUE_H

#include "core/progress/completion.h"

/* A watched completion has no operation left. Safe inside a btl's call. */
void queue_on_finished(mcax_completion_t *done);
/* Drops the completion's watch or cookie, if it has either. */
void queue_forget(mcax_completion_t *done);
/* Frees the queues that the application has left. */
void queues_destroy(mcax_t *mcax);

#endif
