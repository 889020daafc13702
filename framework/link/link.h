/* The control link: frames, each with at most one descriptor, in order over a stream socket. It never blocks. */
#ifndef LINK_LINK_H
#define LINK_LINK_H

#include "link/fork.h"
#include "link/loop.h"

enum { MAX_FRAME_SIZE = UINT16_MAX };

struct frame {
    uint8_t type, argument;
    uint16_t size;
    const void *body; /* aligned as malloc's */
    int fd;           /* -1 if there is none, or if this process has no room for it */
};

struct frame_header {
    uint8_t type, argument;
    uint16_t size;
};

struct link {
    struct private_fd socket;
    int pid; /* of the other end; 0 in another PID namespace, and over TCP */
    bool is_tcp;
    int error; /* the errno that ended it, if one did */
    struct loop *loop;
    struct watch owner; /* called when there may be a frame or a hang-up, and when the output has drained */
    struct output *output;

    struct frame_header header; /* of the frame that is arriving */
    size_t received;
    char *body;
    int fd;
};

/* Its socket is still to be opened, and then link_start follows. NULL when out of memory. */
struct link *link_create(struct loop *loop);
mcax_status_t link_start(struct link *link, struct watch owner);
/* Drops unsent output. Accepts NULL. */
void link_destroy(struct link *link);

/* Copies the frame. A failure has sent nothing. A hang-up is no failure: only link_receive reports it. */
mcax_status_t link_send(struct link *link, const struct frame *frame);

static inline bool link_is_drained(const struct link *link)
{
    return !link->output;
}

/* MCAX_OK: the caller owns *frame. MCAX_BUSY: no whole frame yet. MCAX_PEER_LOST: there will be no more. */
mcax_status_t link_receive(struct link *link, struct frame *frame);
/* Frees a received frame's body, and closes its descriptor unless the caller has taken it and left -1. */
void frame_release(struct frame *frame);

#endif
