/*
 * Accepts incoming connections on a context's Unix and TCP sockets, and keeps each until its first frame, the hello,
 * has arrived. Until then the other end is unauthenticated, so both the number of such connections and the time that
 * each may take are limited. The caller holds the context's lock.
 */
#ifndef LINK_LISTENER_H
#define LINK_LISTENER_H

#include "link/address.h"
#include "link/link.h"

/*
 * Receives an incoming connection with its first frame. It takes ownership of the link, and must either destroy it or
 * set link->on_event. The frame is valid only during the call.
 */
typedef void hello_fn(void *arg, struct link *link, struct frame *first);

struct listener {
    struct loop *loop;
    struct address *address; /* listener_open adds the IP addresses and the port to it */
    const char *interfaces;  /* the value of link_interfaces, or NULL not to listen on TCP */
    int port;
    int64_t hello_timeout; /* how long a connection may take to send its first frame, in nanoseconds */
    hello_fn *on_hello;
    void *arg;

    /* The caller of listener_open fills in the fields above, and leaves these zeroed. */
    struct private_fd socket, tcp_sockets[MAX_HOSTS];
    struct timer pause;             /* resumes accepting after a shortage of descriptors or memory */
    struct incoming *incoming_list; /* connections that await their first frame, oldest first */
    size_t incoming_count;
};

mcax_status_t listener_open(struct listener *listener);
/* Does nothing if the listener is already closed. */
void listener_close(struct listener *listener);

#endif
