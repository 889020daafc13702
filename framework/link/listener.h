/* Takes calls, and holds each only until its first frame. Strangers cost bounded memory, for a bounded time. */
#ifndef LINK_LISTENER_H
#define LINK_LISTENER_H

#include "link/address.h"
#include "link/link.h"

/* Owns the link from now on, and must destroy it or set its `owner`. The frame is lent. */
typedef void greet_fn(void *arg, struct link *link, struct frame *first);

struct listener {
    struct loop *loop;
    struct address *address; /* it gains the hosts and the port */
    const char *interfaces;  /* NULL to do without TCP */
    int port;
    int64_t patience; /* how long a caller may stay silent */
    greet_fn *greet;
    void *arg;

    struct private_fd socket, tcp_sockets[MAX_HOSTS]; /* from here on, the listener's own */
    struct timer pause;
    struct caller *callers; /* oldest first */
    size_t caller_count;
};

mcax_status_t listener_open(struct listener *listener);
/* May be repeated. */
void listener_close(struct listener *listener);

#endif
