/*
 * Checked traffic of every kind in both directions, which lasts until the peer is lost. Each side runs one thread for
 * each flow. A process has one such traffic at a time.
 */
#ifndef CLUSTER_TRAFFIC_H
#define CLUSTER_TRAFFIC_H

#include "verify/harness.h"

enum flow { SENDS, RECEIVES, PUTS_AND_GETS, BATCHES, FLOWS };

struct traffic_counts {
    _Atomic uint64_t completed[FLOWS];   /* operations that succeeded, with the right bytes */
    _Atomic uint64_t interrupted[FLOWS]; /* operations that had started when the peer was lost */
};

/* They run on from one traffic to the next. */
extern struct traffic_counts traffic_counts;

/* Both sides call this, and exactly one dials. It connects them and sets side->peer. Only small packets pass. */
void traffic_connect(struct side *side, bool is_dialling);
/* Both sides call this. It starts the threads. */
void traffic_start(struct side *side);
/* Waits until, in each flow, the operation that is under way has succeeded. */
void expect_every_flow_to_advance(void);
/*
 * Waits for every flow to end with MCAX_PEER_LOST, revokes the regions, and checks what they hold. It then overwrites
 * every buffer, as an application that reuses them would.
 */
void traffic_finish(struct side *side);
/* Whether the buffers still hold what traffic_finish wrote. Sanitizers cannot see a late write by the kernel. */
bool traffic_buffers_are_untouched(void);

#endif
