/*
 * The puts whose bytes have met a fault in guarded memory; see mem/guard.h. Only a put's last packet is answered, and
 * several puts can be under way, so the grant remembers each fault until that packet, a signal or a withdrawal comes.
 */
#ifndef CORE_RMA_TARGET_GUARD_H
#define CORE_RMA_TARGET_GUARD_H

#include "core/mem/guard.h"
#include "core/rma/grant.h"

/* Keeps the first fault of each request. If memory runs out, the peer fails. */
void faulted_puts_add(struct grant *grant, uint32_t request, enum fault fault) __attribute__((cold));
enum fault faulted_puts_remove(struct grant *grant, uint32_t request) __attribute__((cold));
void faulted_puts_destroy(struct grant *grant);

/* See mcax_btl_note_place_fault. The owner of `rest` is a grant. */
void target_on_place_fault(struct packet packet, const mcax_btl_pieces_t *rest) __attribute__((cold));

/* Returns the request's fault or FAULT_NONE, and forgets it. */
static inline enum fault faulted_puts_take(struct grant *grant, uint32_t request)
{
    return likely(!grant->faulted_puts) ? FAULT_NONE : faulted_puts_remove(grant, request);
}

#endif
