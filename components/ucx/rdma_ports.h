/* The RDMA ports that this process can open, under UCX's names for them, such as "mlx5_0:1". It needs no UCX. */
#ifndef UCX_RDMA_PORTS_H
#define UCX_RDMA_PORTS_H

#include <stdbool.h>

enum { MAX_DEVICE_NAME = 80 };

/* Returns true to end the search. */
typedef bool port_visitor(const char *name, bool is_active, void *arg);

/* Returns whether `visit` has ended the search. */
bool visit_rdma_ports(port_visitor *visit, void *arg);

#endif
