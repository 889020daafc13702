/*
 * Attaching: one round trip on the link, which brings the initiator a grant and an rkey for each of the region's
 * ranges. mcax_attach starts it at once, and a remote of mcax_attach_later at its first use.
 */
#ifndef CORE_RMA_ATTACH_H
#define CORE_RMA_ATTACH_H

#include "core/rma/remote.h"

mcax_status_t remote_prepare_slowly(mcax_remote_t *remote);

/*
 * Every operation on a remote starts with this, which starts its attach or wakes it if need be. After MCAX_OK the
 * remote has a peer, and stays awake while `ops` is above 0. After a failure the call must fail with it.
 */
static inline mcax_status_t remote_prepare(mcax_remote_t *remote)
{
    bool is_ready = remote->stage != ATTACH_UNSTARTED && remote->sleep == REMOTE_AWAKE && remote->status == MCAX_OK;
    return likely(is_ready) ? MCAX_OK : remote_prepare_slowly(remote);
}

/* If the attach is still under way, returns true and has `resume` called once it has succeeded or failed. */
static inline bool remote_await_attach(mcax_remote_t *remote, struct op *op, op_fn *resume)
{
    if (likely(remote->stage == ATTACH_DONE) || remote->status != MCAX_OK)
        return false;
    op->resume = resume;
    op_enqueue(&remote->waiting, op);
    return true;
}

/* A frame handler; see dispatch_frame. */
bool attach_on_reply(struct peer *peer, const struct frame *frame);

#endif
