/*
 * The control link: a Unix or TCP stream socket to one peer, which carries frames in order. A frame is a short typed
 * message. Over a Unix socket it can also carry one file descriptor.
 *
 * No call blocks: frames that the socket cannot take are queued. The caller holds the context's lock.
 */
#ifndef LINK_LINK_H
#define LINK_LINK_H

#include "link/address.h"
#include "link/fork.h"
#include "link/loop.h"

enum { MAX_FRAME_SIZE = UINT16_MAX };

struct frame {
    uint8_t type, argument;
    uint16_t size;
    const void *body; /* aligned as malloc's */
    int fd;           /* -1 if the frame has none, or if this process had no free descriptor to receive it */
};

/* Precedes each frame's body on the wire. */
struct frame_header {
    uint8_t type, argument;
    uint16_t size;
};

struct link {
    struct private_fd socket;
    int pid; /* of the other end; 0 if it is in another PID namespace, or over TCP */
    bool is_tcp;
    bool is_accepted;         /* the other side has dialled it */
    struct host_port dialled; /* if this side has dialled it over TCP */
    int error;                /* the errno of the first failed send or receive, or 0 */
    struct loop *loop;
    struct watch on_event;       /* called when a frame or a hang-up may have arrived, or queued frames were sent */
    struct queued_frame *output; /* the queue of frames that are not completely sent */

    /* For an incoming look-up: the random bytes that the caller was asked to hash. */
    bool has_challenge;
    uint8_t challenge[32];

    /* The frame that is being received. */
    size_t max_frame_size; /* a larger frame ends the link, before any memory is taken for it */
    struct frame_header header;
    size_t received; /* bytes so far, including the header */
    char *body;
    int fd;
};

/* Returns NULL when out of memory. The caller then opens link->socket and calls link_start. */
struct link *link_create(struct loop *loop);
/* Adds the socket to the event loop. */
mcax_status_t link_start(struct link *link, struct watch on_event);
/* Closes the socket and discards queued frames. Accepts NULL. */
void link_destroy(struct link *link);
/* Frees a started link, but hands its socket over, still open. Nothing past the last received frame has been read. */
void link_give_up_socket(struct link *link, struct private_fd *socket);

/*
 * Sends the frame, or queues a copy of it and of its descriptor. After a failure, nothing of it has been sent. If the
 * peer has hung up, the frame is dropped and this succeeds: only link_receive reports a hang-up.
 */
mcax_status_t link_send(struct link *link, const struct frame *frame);

static inline bool link_is_drained(const struct link *link)
{
    return !link->output;
}

/*
 * MCAX_OK: *frame is filled in, and the caller must pass it to frame_release. MCAX_BUSY: no complete frame has arrived
 * yet. MCAX_PEER_LOST: the link has ended, and there will be no more frames.
 */
mcax_status_t link_receive(struct link *link, struct frame *frame);
/* Takes a received frame's descriptor, or -1, out of it. Only from then on can a forked child inherit it. */
int frame_take_fd(struct frame *frame);
/* Frees a received frame's body and closes its descriptor. */
void frame_release(struct frame *frame);

#endif
