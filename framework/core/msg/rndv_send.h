/* What the rest of a send needs of its rendezvous. send.h declares the packet handlers. */
#ifndef CORE_MSG_RNDV_SEND_H
#define CORE_MSG_RNDV_SEND_H

#include "core/msg/send.h"

/* These two are `emit` functions, as in send_queue.h: of a send's RTS, and of the request to cancel that. */
bool rndv_emit_rts(struct op *op, enum send_path path);
bool rndv_emit_cancel(struct op *op);

/* Queues the answer to the receiver's request for the rkey. It ends a wait for the registration. */
void rndv_queue_rkey(struct op *op);
/* Gives up the buffer's rkey and registration, if it has any. */
void rndv_unexpose(struct op *op);

#endif
