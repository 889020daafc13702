/* Setting up and freeing this folder's part of the context. */
#include "core/rma/rma.h"

#include "core/rma/gpu_importers.h"
#include "core/rma/remote.h"

#include <stdlib.h>

void rma_init(mcax_t *mcax, uint64_t secret_seed)
{
    mcax->rma->secret_seed = secret_seed;
}

void rma_destroy(mcax_t *mcax)
{
    table_destroy(&mcax->rma->remotes, remote_destroy);
    table_destroy(&mcax->rma->grants, free);
    table_destroy(&mcax->rma->regions, region_destroy);
    importers_expire(mcax, NEVER);
}
