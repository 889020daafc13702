/* Bytes that move without packets: by the btl, or through a mapping that it gave. */
#ifndef CORE_TRANSFER_H
#define CORE_TRANSFER_H

#include "core/peer.h"

/*
 * Runs outside any btl's call. MCAX_UNSUPPORTED and MCAX_UNREACHABLE ask for packets instead, as in btl.h.
 * `error` is the btl's sentence, or NULL if the core halted the transfer with `status`.
 */
typedef void transfer_end_fn(struct op *op, mcax_status_t status, const char *error);

/* Takes the direction and the spans from `request`. `end` may be called before this returns. */
void transfer_start(struct op *op, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                    transfer_end_fn *end);
/* Halts it unless it has begun to move. */
void transfer_cancel(struct transfer *transfer);
/* Halts those that use `attachment`, or all if that is NULL. Each still ends in its own time. */
void transfers_halt(struct peer *peer, const mcax_btl_attachment_t *attachment, mcax_status_t status);

/* ---- The btl's optional operations ---- */

/* Returns whether the peer may now touch the memory. */
bool peer_expose(struct peer *peer, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                 void **exposure);
void peer_unexpose(struct peer *peer, void *exposure);
bool peer_attach(struct peer *peer, const void *ticket, size_t ticket_size, size_t size,
                 mcax_btl_attachment_t *attachment);
void peer_detach(struct peer *peer, const mcax_btl_attachment_t *attachment);

#endif
