/* mcax_join and mcax_connect_rank: finding peers by rank, through the launch component. Neither needs the lock. */
#include "core/progress/call.h"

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
    if (!ops)
        return status;
    if (thread_self()->callback_depth > 0)
        timeout_ms = 0;
    mca_error_divert();
    mcax_guard_stdio();
    status = ops->join(module, mcax->address_text, timeout_ms, rank, size);
    mcax_unguard_stdio(-1);
    return mca_error_return(status);
}

mcax_status_t mcax_connect_rank(mcax_t *mcax, uint32_t rank, mcax_peer_t *peer, mcax_completion_t *done)
{
    if (!mcax || !peer)
        return call_refuse(done, fail_null(mcax ? "peer" : "mcax"));
    const mcax_launch_ops_t *ops;
    void *module;
    char *address = NULL;
    mcax_status_t status = find_launcher(mcax, &ops, &module);
    if (ops) {
        int timeout_ms = (int)smaller(mcax->config.connect_timeout / MILLISECOND, INT_MAX);
        mca_error_divert();
        mcax_guard_stdio();
        status = mca_error_return(ops->look_up(module, rank, timeout_ms, &address));
        mcax_unguard_stdio(-1);
    }
    status = status == MCAX_OK ? mcax_connect(mcax, address, peer, done) : call_refuse(done, status);
    free(address);
    return status;
}
