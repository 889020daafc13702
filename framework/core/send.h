/* The sender's side of a message. Packet handlers return whether the packet made sense. */
#ifndef CORE_SEND_H
#define CORE_SEND_H

#include "core/peer.h"

bool send_on_pull(struct peer *peer, struct packet packet);
bool send_on_received(struct peer *peer, struct packet packet);

/* Checks what every call on messages has in common; `data` is NULL where it takes none. */
static inline bool message_arguments_hold(const mcax_t *mcax, uint64_t tag, const void *data, size_t size)
{
    return mcax && tag != UINT64_MAX && (data || size == 0) && size <= PTRDIFF_MAX;
}

mcax_status_t message_arguments_fail(const mcax_t *mcax, uint64_t tag, size_t size) __attribute__((cold));

#endif
