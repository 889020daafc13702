/*
 * A peer's puts into GPU memory. Their bytes reach it some time after their packets, so whatever tells the peer that
 * they are in place has to wait: the ACK of a put, a signal, and the answer to a withdrawal. Those wait in one list for
 * each peer, in the order of their arrival, together with the writes. Each write holds its region until it has ended.
 */
#ifndef CORE_RMA_TARGET_GPU_H
#define CORE_RMA_TARGET_GPU_H

#include "core/mem/gpu_staging.h"
#include "core/rma/target.h"

/* These two bracket the storing of one packet's bytes. After NULL, memory has run out and the peer has failed. */
struct staging_writer *staged_puts_begin(struct grant *grant);
void staged_puts_end(struct staging_writer *writer);

/* Returns false if no write is ahead of the request. Otherwise it goes to target_confirm later, or the peer fails. */
bool staged_puts_defer(struct peer *peer, const struct confirmation *request);

#endif
