/* The puts, gets and atomics that cannot be done inline, and so become requests. */
#ifndef CORE_RMA_INITIATOR_H
#define CORE_RMA_INITIATOR_H

#include "core/mem/gpu.h"
#include "core/peer/btl_glue.h"
#include "core/rma/remote.h"

/* These two are the rest of a call whose arguments api.c has checked. Call them without the lock. */

/* For a flat remote. Some of the spans may be empty. Takes over `gpu`, which is NULL if `base` is host memory. */
mcax_status_t initiator_move(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                             struct gpu_buffer *gpu, mcax_completion_t *done);
mcax_status_t initiator_atomic(mcax_remote_t *remote, uint64_t offset, struct atomic atomic, uint64_t *old,
                               mcax_completion_t *done);

/*
 * For an inline copy that has found its remote hidden after some bytes have moved. Returns true if the remote has only
 * dozed, and is visible again. Otherwise the call must return *status: it has started, so if there is a completion,
 * only that reports the failure.
 */
bool initiator_resume_inline(mcax_remote_t *remote, mcax_completion_t *done, mcax_status_t *status);

/* A packet handler; see dispatch_packet. */
bool initiator_on_get_data(struct peer *peer, struct packet packet, const void *data, size_t size);
/* See dispatch_place. */
bool initiator_place_get_data(struct peer *peer, struct packet packet, struct placement *placement);

#endif
