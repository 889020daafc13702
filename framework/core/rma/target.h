/*
 * The target performs what an initiator asks for in packets. It checks each packet against its grant, and touches the
 * region, with the lock held. A btl may go on reading or writing the pieces of a large packet, but those have the grant
 * as their owner, and are recalled when it ends. So on this path a revocation needs no help from the initiator. It
 * takes effect at once, except that the staged copies of GPU memory which are under way hold the region until they end.
 */
#ifndef CORE_RMA_TARGET_H
#define CORE_RMA_TARGET_H

#include "core/mem/guard.h"
#include "core/peer/btl_glue.h"
#include "core/rma/grant.h"

/* Packet handlers; see dispatch_packet. */
bool target_on_put(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_putv(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_get(struct peer *peer, struct packet packet, const void *spans, size_t size);
bool target_on_atomic(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_signal(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_withdraw(struct peer *peer, struct packet packet);
bool target_on_run(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_run_put_data(struct peer *peer, struct packet packet, const void *data, size_t size);
bool target_on_relay(struct peer *peer, struct packet packet, const void *data, size_t size);
/* See dispatch_place. */
bool target_place_put(struct peer *peer, struct packet packet, struct placement *placement);
bool target_place_putv(struct peer *peer, struct packet packet, struct placement *placement);
bool target_place_run_put_data(struct peer *peer, struct packet packet, struct placement *placement);

/* The grant has been revoked, or is about to be dropped. Ends those of its gets that hold the region. */
void target_end_holding_gets(const struct grant *grant);

/* ---- What target.c shares with the other target_*.c ---- */

/* The extent that holds all of these bytes, if there is one and the access is allowed. */
const struct extent *target_allowed_extent(const mcax_region_t *region, unsigned access, uint64_t offset,
                                           uint64_t size);

/*
 * A service is an internal operation for a request that takes more than one packet: a PACKET_GET, or a run. This is the
 * first member of its state. It keeps the grant's id, because the region may be deregistered between two packets.
 */
struct service {
    struct op *op;
    uint64_t grant;
    mcax_region_t *region; /* held while `op->has_hold`, if the get reads it outside the lock */
    uint32_t request;      /* the initiator's id */
    bool is_put, is_run;
    struct service *prev, *next; /* in one of the peer's two lists */
};
DEFINE_OP_STATE(service_of, struct service);

/* NULL when out of memory. */
struct op *service_create(const struct grant *grant, uint32_t request, bool is_put, bool is_run);
void service_finish(struct op *op);
/* For the `emit` of a get: returns its grant. If that has been revoked, it answers so, finishes and returns NULL. */
const struct grant *service_check_grant(struct op *op);
/* Ends a get whose bytes could not be read, because of `op->fault` or else of the GPU. */
void service_fail(struct op *op, const char *error);

/* Counts bytes that have been served, and the request with its last. `grant` may be NULL, for refused bytes. */
void target_count(const struct grant *grant, enum activity activity, bool is_last, uint64_t bytes);
void target_ack(struct peer *peer, uint32_t request, mcax_status_t status, uint64_t old_value);
void target_ack_fault(struct peer *peer, uint32_t request, enum fault fault);
/* Answers a put's last packet, once its bytes are in place. The grant may have been revoked. */
void target_ack_put(struct peer *peer, uint32_t request, uint64_t grant);

/* A request that may be answered only when all that the peer has put before it is in place. */
struct confirmation {
    enum { CONFIRM_PUT, CONFIRM_SIGNAL, CONFIRM_WITHDRAWAL } kind;
    uint32_t request;
    uint64_t grant;
    uint64_t offset; /* of a signal's word */
    struct atomic atomic;
};

/* Answers it now. Returns false if it breaks the protocol. */
bool target_confirm(struct peer *peer, const struct confirmation *request);

#endif
