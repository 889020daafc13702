/*
 * A run is a stretch of a batch that goes in packets. Its first packet describes it, by the spans and strides of its
 * group and the range of their bytes that it covers. The others carry only those bytes, in the order of the pattern, so
 * the description costs the same however many repeats there are. This is the initiator's side, and target_run.c is the
 * other.
 */
#ifndef CORE_RMA_RUN_H
#define CORE_RMA_RUN_H

#include "core/peer/btl_glue.h"
#include "core/rma/batch.h"

/* How many spans one description takes, on the peer's btl. */
size_t run_max_spans(const struct peer *peer);

/*
 * Whether the peer's window for runs has room. Each run has a copy of its spans, so only a few are made ahead of the
 * send queue. A long list then passes through a little memory that stays in the cache.
 */
static inline bool runs_have_room(const struct peer *peer)
{
    enum { MOST_UNSENT = 8 };
    return peer_rma(peer)->runs < RUN_WINDOW && peer_rma(peer)->unsent_runs < MOST_UNSENT;
}

/*
 * Starts a request, beside the batch's operation, for `length` bytes of the part from the walker's position on. The
 * peer's window for runs must have room. Returns false when out of memory.
 */
bool run_start(const struct part *part, const struct walker *at, uint64_t length);

/* A packet handler; see dispatch_packet. */
bool run_on_get_data(struct peer *peer, struct packet packet, const void *data, size_t size);
/* See dispatch_place. */
bool run_place_get_data(struct peer *peer, struct packet packet, struct placement *placement);

#endif
