/* Memory that is registered with UCX, and the ticket by which a peer reaches it. The core decides what is registered.
 */
#ifndef UCX_REGISTRATION_H
#define UCX_REGISTRATION_H

#include "library.h"

#include <mcax/btl.h>

/* What mcax_btl_registration_t.handle points to. It is constant, so a worker reads it without the context's lock. */
struct registration {
    ucp_mem_h memh;
    size_t rkey_size;
    char rkey[]; /* packed */
};

/* A ticket is this, followed by UCX's packed rkey. */
struct ticket_head {
    uint64_t address; /* of the exposed range, in the target */
    uint64_t is_gpu;
};

struct endpoint;

/* Names the pool as the connection's protection domain, if the endpoint uses the path ucx:rma. */
void registration_adapt_connection(struct endpoint *endpoint);

mcax_status_t ucx_register(mcax_btl_domain_t *domain, const mcax_btl_memory_t *memory, void **handle);
void ucx_deregister(mcax_btl_domain_t *domain, void *handle);
mcax_status_t ucx_pack_ticket(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                              void **exposure);

#endif
