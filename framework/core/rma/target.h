/* The target's side of the puts, gets and atomics that come as packets. */
#ifndef CORE_RMA_TARGET_H
#define CORE_RMA_TARGET_H

#include "core/rma/region.h"

/* Packet handlers; see dispatch_packet. */
bool target_on_put(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_putv(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_get(struct peer *peer, struct packet packet, const void *spans, size_t size);
bool target_on_atomic(struct peer *peer, struct packet packet, const void *data, size_t size);

#endif
