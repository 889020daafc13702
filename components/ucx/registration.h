/* Memory that is registered with UCX, and the ticket by which a peer reaches it. */
#ifndef UCX_REGISTRATION_H
#define UCX_REGISTRATION_H

#include "library.h"

/* What mcax_btl_registration_t.handle points to. */
struct registration {
    ucp_mem_h memh; /* constant, so a worker reads it without the context's lock */
};

/* A ticket is this, followed by UCX's packed rkey. */
struct ticket_head {
    uint64_t address; /* of the exposed range, in the target */
    uint64_t is_gpu;
};

#endif
