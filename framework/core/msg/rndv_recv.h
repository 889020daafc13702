/* The receiver's side of a rendezvous. */
#ifndef CORE_MSG_RNDV_RECV_H
#define CORE_MSG_RNDV_RECV_H

#include "core/msg/match.h"
#include "core/peer/btl_glue.h"

/* The receive has matched an RTS, whose size and sender it already has. Copies the rkey. Safe inside a btl's call. */
void rndv_start(struct op *op, uint8_t rts_flags, const void *rkey, size_t rkey_size);

/* Packet handlers; see dispatch_packet. */
bool rndv_on_rkey(struct peer *peer, struct packet packet, const void *rkey, size_t rkey_size);
bool rndv_on_data(struct peer *peer, struct packet packet, const void *data, size_t size);
bool rndv_on_data_abort(struct peer *peer, struct packet packet);
/* See dispatch_place. */
bool rndv_place_data(struct peer *peer, struct packet packet, struct placement *placement);

#endif
