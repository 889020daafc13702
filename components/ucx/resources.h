/*
 * Checks that the process has what UCX is about to need. When UCX finds that it has not, it aborts, retries for ever,
 * or gives an error that does not say so. Each check takes the resource and gives it back, so it sees every kind of
 * limit. It fails with MCAX_NO_RESOURCE, and names the limit.
 */
#ifndef UCX_RESOURCES_H
#define UCX_RESOURCES_H

#include <mcax/component.h>

/*
 * In MiB of address space: UCX's libraries and context; a worker with the first of its TCP buffers; and the
 * state and send descriptors of a further peer.
 */
enum { MIB_FOR_LIBRARY = 16, MIB_FOR_WORKER = 32, MIB_FOR_PEER = 4 };

mcax_status_t check_descriptors(size_t wanted);
mcax_status_t check_address_space(size_t mebibytes);
/* Checks that UCX's async thread can start, and that this much address space is left beside its stack and arena. */
mcax_status_t check_thread(size_t mebibytes);
/*
 * Checks that `ulimit -l` leaves room for the buffers that one more worker pins. `verbs_resources` is that field of the
 * pool's network, and 0 needs nothing.
 */
mcax_status_t check_locked_memory(size_t verbs_resources);
/* Checks that a TCP port is free. A worker that finds none to listen on tries for ever. */
mcax_status_t check_local_ports(void);

#endif
