/* The transports that UCX has picked for an ep, and what follows from them. */
#ifndef UCX_TRANSPORTS_H
#define UCX_TRANSPORTS_H

#include <stdbool.h>

struct transports {
    bool has_rdma;     /* some transport runs on an RDMA adapter */
    bool has_tcp;      /* some transport is UCX's TCP */
    bool has_keys;     /* puts and gets are the adapter's own, so a destroyed key shuts a peer out */
    bool lacks_events; /* some transport is known to raise no event when a packet arrives: EFA's srd */
    char names[160];   /* such as "rc_mlx5/mlx5_0:1, ud_mlx5/mlx5_0:1" */
};

/* `description` is what ucp_ep_print_info gives. Before UCX 1.14 no other call tells an ep's transports. */
struct transports transports_parse(const char *description, unsigned ucx_minor);

#endif
