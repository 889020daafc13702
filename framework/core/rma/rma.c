/* Setting up and freeing this folder's part of the context. */
#include "core/rma/rma.h"

#include "core/rma/gpu_importers.h"
#include "core/rma/remote.h"
#include "core/rma/signal_wait.h"

#include <stdlib.h>

void rma_init(mcax_t *mcax, uint64_t secret_seed)
{
    rma_of(mcax)->secret_seed = secret_seed;
    signals_open(mcax);
}

void rma_destroy(mcax_t *mcax)
{
    table_destroy(&rma_of(mcax)->remotes, remote_destroy);
    table_destroy(&rma_of(mcax)->grants, free);
    table_destroy(&rma_of(mcax)->regions, region_destroy);
    importers_expire(mcax, NEVER);
}
