/* Frames on a peer's control link. The progress thread reads the link; any thread that holds the lock may send. */
#ifndef CORE_PEER_CONTROL_H
#define CORE_PEER_CONTROL_H

#include "core/peer/peer.h"

/* Reads and handles the frames that have arrived. It is the callback of the peer's link, and takes the peer. */
void control_receive(void *arg);
/* Reads what a peer that has failed here has said meanwhile. It runs no deferred work, so the state machine may call
 * it. */
void control_receive_last_words(struct peer *peer);
/* Copies the body. If memory runs out, the peer fails. If the link is down, the frame is dropped. */
void control_send(struct peer *peer, enum frame_type type, const void *body, size_t size);
/* Sends a frame with no body, and a duplicate of the descriptor. Returns false, having sent nothing, if it cannot. */
bool control_send_fd(struct peer *peer, enum frame_type type, int fd);
/* Closes the link, if there is one, and leaves the state as it is. */
void control_drop_link(struct peer *peer);
/* Tells the peer why this side has failed or lost it, so that it does not take the hang-up for a death. May be
 * repeated. */
void control_send_reason(struct peer *peer);
/* control_send_reason, and then control_drop_link. */
void control_cut_link(struct peer *peer);

/* Reads a frame whose body is one uint64_t. Returns false if it has another size. */
static inline bool frame_read_word(const struct frame *frame, uint64_t *word)
{
    if (frame->size != sizeof *word)
        return false;
    memcpy(word, frame->body, sizeof *word);
    return true;
}

#endif
