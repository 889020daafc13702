/* Finds the peers for which a deregistration waits: those that have attached the region, or that a batch moves it for.
 */
#include "core/rma/holders.h"

#include "core/peer/roll.h"
#include "core/rma/batch.h"
#include "core/rma/grant.h"
#include "core/rma/request.h"

/* Nothing leads from a region to the batches that use it. The search holds the lock, so it ends after so many steps. */
enum { MAX_SEARCH_STEPS = 4096 };

/* A batch holds its local region until it has started its last run, and each run until it ends. */
static bool is_used_with(const mcax_region_t *region, const struct peer *peer, size_t *steps)
{
    for (const struct op *op = peer->ops; op && ++*steps < MAX_SEARCH_STEPS; op = op->peer_next)
        if (op->type == &request_type && op->has_hold && request_of(op)->local == region)
            return true;
    for (const mcax_remote_t *remote = peer_rma(peer)->remotes; remote && ++*steps < MAX_SEARCH_STEPS;
         remote = remote->next)
        for (const struct part *part = remote->parts; part && ++*steps < MAX_SEARCH_STEPS; part = part->next)
            if (part->region == region)
                return true;
    return false;
}

static mcax_status_t fail_local_use(const mcax_region_t *region)
{
    const struct table *peers = &peers_of(region->mcax)->by_id;
    struct roll roll;
    roll_begin(&roll, region->mcax);
    for (size_t i = 0, steps = 0; i < peers->used && ++steps < MAX_SEARCH_STEPS; i++)
        if (peers->slots[i].item && is_used_with(region, peers->slots[i].item, &steps))
            roll_add(&roll, peers->slots[i].item);
    if (roll.count == 0)
        return mcax_fail(MCAX_TIMEOUT,
                         "a batch still uses the region as its local side%s; wait for that or abort it, and call again",
                         region->layout.has_gpu ? ", or the GPU has yet to finish a staged copy of it" : "");
    mcax_fail(MCAX_TIMEOUT,
              "a batch still uses the region as its local side, and %s not finished with it; wait for "
              "that batch or abort it, and call again",
              roll_subject(&roll).text);
    return mca_error_concerns(roll.first, MCAX_TIMEOUT);
}

mcax_status_t holders_fail(const mcax_region_t *region)
{
    if (!region->grants && region->holds == 0)
        return mcax_fail(MCAX_TIMEOUT, "the region is still registered with the network adapter, which is slow or has "
                                       "a transfer with a buffer in the region; keep the memory, and call again");
    if (!region->grants)
        return fail_local_use(region);

    struct roll roll;
    roll_begin(&roll, region->mcax);
    for (const struct grant *grant = region->grants; grant; grant = grant->next)
        roll_add(&roll, grant->peer);
    mcax_fail(MCAX_TIMEOUT, "%s not let go of the region yet; keep the memory, and call again",
              roll_subject(&roll).text);
    return mca_error_concerns(roll.first, MCAX_TIMEOUT);
}

/* A revocation that is over is only waiting to be finished, and its region may be gone. */
void holders_describe_revocation(const struct op *op, struct op_description *description)
{
    description->may_wait_long = true;
    if (!op->queue || op->queue == &progress_of(op->mcax)->ready)
        return;
    const mcax_region_t *region = container_of(op->queue, mcax_region_t, revocations);
    description->peer = region->grants ? region->grants->peer : NULL;
    description->awaits = region_revocation_awaits(region);
}
