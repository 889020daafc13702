/* The warning that host memory goes in packets, although the btl would normally reach it directly. */
#ifndef CORE_PEER_FALLBACK_H
#define CORE_PEER_FALLBACK_H

#include "core/peer/peer.h"

/* Up to this size packets are about as fast, so a program that moves no more hears nothing. */
enum { LARGEST_HARMLESS_COPY = 64 << 10 };

void fallback_warn_of_copies(struct peer *peer) __attribute__((cold));

/* So many bytes of the peer's host memory, a region or a message, have come with no rkey. Safe inside a btl's call. */
static inline void fallback_note_copy(struct peer *peer, uint64_t bytes)
{
    if (unlikely(peer->transport.connection.why_no_direct_access) && bytes > LARGEST_HARMLESS_COPY)
        fallback_warn_of_copies(peer);
}

#endif
