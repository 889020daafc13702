/*
 * Reaching a peer as HOST:PORT, or a region as HOST:PORT/NAME. A look-up asks the listener there for its address or for
 * the region's key, and the ordinary connect or attach follows. lookup.c is the caller's side, lookup_answer.c the
 * listener's, and lookup_wire.h draws the exchange. Nothing is cached, so an owner may restart on its port.
 */
#ifndef CORE_PEER_LOOKUP_H
#define CORE_PEER_LOOKUP_H

#include "core/peer/peer.h"
#include "link/locator.h"

struct lookup_goal;

/*
 * Continues the call with what was found, normally in a sibling of `op`. For an address only `key->owner` is filled in.
 * The look-up's own operation, `op`, is then finished with the status that this returns.
 */
typedef mcax_status_t lookup_found_fn(struct op *op, const struct lookup_goal *goal, const struct key *key);

struct lookup_goal {
    struct locator locator;
    lookup_found_fn *on_found;
    void *result;     /* the application's output, for `on_found` */
    int64_t deadline; /* connect_timeout after the call */
};

/* Reads secret_file, if that is set. */
mcax_status_t lookups_open(mcax_t *mcax);
/* For closing the context. */
void lookups_cancel_all(mcax_t *mcax);

/* The rest of mcax_connect or mcax_attach, for text that locator_is_meant accepts. Call it without the lock. */
mcax_status_t lookup_call(mcax_t *mcax, const char *text, bool is_for_region, lookup_found_fn *on_found, void *result,
                          mcax_completion_t *done);
/* Looks the goal up once more, in a sibling of `op`. Returns false if its time is up, or when out of memory. */
bool lookup_repeat(struct op *op, const struct lookup_goal *goal);

/* Takes an incoming connection, as a hello_fn does, with its FRAME_LOOKUP or the frame that follows its challenge. */
void lookup_answer(mcax_t *mcax, struct link *link, const struct frame *frame);

#endif
