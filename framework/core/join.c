/* Peers by rank, under a launcher. */
#include "core/op.h"

#include <limits.h>
#include <mcax/launch.h>
#include <stdlib.h>

static mcax_status_t find_launcher(mcax_t *mcax, const mcax_launch_ops_t **ops, void **module)
{
    mcax_module_t found = mcax_find_module(mcax->instance, "launch", NULL);
    *ops = found.ops;
    *module = found.module;
    return found.ops ? MCAX_OK : fail_unselected(mcax, "launch", "ranks need a launcher");
}

mcax_status_t mcax_join(mcax_t *mcax, uint32_t *rank, uint32_t *size, int timeout_ms)
{
    if (!mcax || !rank || !size)
        return fail_null(!mcax ? "mcax" : !rank ? "rank" : "size");
    const mcax_launch_ops_t *ops;
    void *module;
    mcax_status_t status = find_launcher(mcax, &ops, &module);
    return ops ? ops->join(module, mcax->address_text, thread_self()->callback_depth > 0 ? 0 : timeout_ms, rank, size)
               : status;
}

mcax_status_t mcax_connect_rank(mcax_t *mcax, uint32_t rank, mcax_peer_t *peer, mcax_completion_t *done)
{
    if (!mcax || !peer)
        return call_refuse(done, fail_null(mcax ? "peer" : "mcax"));
    const mcax_launch_ops_t *ops;
    void *module;
    char *address = NULL;
    mcax_status_t status = find_launcher(mcax, &ops, &module);
    if (ops)
        status =
            ops->look_up(module, rank, (int)smaller(mcax->config.connect_timeout / MILLISECOND, INT_MAX), &address);
    status = status == MCAX_OK ? mcax_connect(mcax, address, peer, done) : call_refuse(done, status);
    free(address);
    return status;
}
