/* Callbacks for messages and for lost peers. They are listed as due here, and run only inside mcax_progress. */
#ifndef CORE_MSG_ACTIVE_MESSAGE_H
#define CORE_MSG_ACTIVE_MESSAGE_H

#include "core/msg/match.h"

/* Lists an unexpected message as due, if its tag has a callback that has not seen it. */
void callbacks_add_message(struct unexpected *message, bool at_front);
/* The message is leaving its queue, or has been reported. The next one in that queue is then due. */
void callbacks_remove_message(struct unexpected *message);
void callbacks_on_peer_lost(struct peer *peer);

static inline bool callbacks_are_run_by(const mcax_t *mcax, const struct thread *thread)
{
    return msg_of(mcax)->callback_thread == thread;
}

#endif
