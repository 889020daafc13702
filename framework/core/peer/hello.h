/* The body of a hello or a welcome: what each side tells the other before they choose a btl. */
#ifndef CORE_PEER_HELLO_H
#define CORE_PEER_HELLO_H

#include "core/peer/peer.h"

union hello_buffer {
    struct hello hello;
    char bytes[sizeof(struct hello) + MAX_ABSENCES * sizeof(struct absence)];
};

/* Returns the size. `listener` is the address of whichever side listens. */
size_t hello_write(union hello_buffer *buffer, const struct peer *peer, const struct address *listener);
/* Checks its form, that it is meant for this context, and in constant time the secret. */
bool hello_is_valid(const mcax_t *mcax, const struct frame *frame, const struct address *listener);

/* What a valid hello says of its sender's btls. It points into the frame. */
struct btl_offer {
    const struct hello_btl *btls;
    const struct absence *absences;
    size_t btl_count, absence_count;
};
struct btl_offer hello_offer(const void *body, size_t size);

#endif
