/* mcax_revoke: the wait of mcax_deregister as an operation. revocation.c tests what a revocation guarantees. */
#include "../harness.h"

enum { SIZE = 100000 };

/*
 * The initiator has only just used the region, so on a direct path the revocation needs its answer. On the others it
 * needs none, but it waits if the GPU is still copying the latest put's bytes into the region.
 */
static void revoke_as_operation(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    mcax_completion_t *withdrawn = new_completion(side), *second = new_completion(side);
    mcax_remote_t *refused = NULL;
    EXPECT_ERROR(side, MCAX_INVALID, mcax_revoke(NULL, NULL));
    channel_recv(side);
    stop_peer(side);

    OK(mcax_revoke(published.region, withdrawn));
    OK(mcax_cancel(withdrawn));
    const mcax_status_t usual = is_direct(side) ? MCAX_CANCELLED : MCAX_OK;
    EXPECT_EITHER(usual, side->memory == &gpu_memory ? MCAX_CANCELLED : usual, await(withdrawn));
    EXPECT_STATUS(MCAX_REVOKED, mcax_attach(side->mcax, mcax_region_key(published.region), &refused, NULL));
    OK(mcax_revoke(published.region, side->done));
    OK(mcax_revoke(published.region, second));
    if (is_direct(side)) {
        arm_until_idle(side);
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
        resume_peer(side);
        EXPECT(armed_descriptor_is_readable(patience_ms()));
    }
    OK(await(side->done));
    OK(await(second));
    OK(mcax_revoke(published.region, withdrawn));
    OK(mcax_cancel(withdrawn));
    OK(await(withdrawn)); /* nothing was left to wait for, so there was nothing to cancel */
    OK(mcax_revoke(published.region, NULL));
    OK(mcax_deregister(published.region, 0));

    fill(published.buffer, BLANK);
    resume_peer(side);
    channel_recv(side);
    EXPECT(has_pattern(published.buffer, BLANK));
}

static void put_until_revoked(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, SIZE, INITIATOR_SEED);
    OK(mcax_put(remote, 0, local->data, SIZE, NULL));
    channel_send(side, 0);
    while (EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, mcax_put(remote, 0, local->data, SIZE, NULL)) == MCAX_OK)
        continue;
    channel_send(side, 0);
}

static void revoke_until_initiator_dies(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    channel_barrier(side);
    stop_peer(side);
    OK(mcax_revoke(published.region, side->done));
    kill_peer(side);
    OK(await(side->done));
    OK(mcax_deregister(published.region, 0));
}

static void attach_and_stay(struct side *side)
{
    attach_published(side);
    channel_barrier(side);
}

const struct test_case revoke_cases[] = {
    {"revoke_finishes_when_confirmed",
     "mcax_revoke finishes once mcax_deregister would return at once; cancelling it leaves the key revoked.",
     revoke_as_operation, put_until_revoked},
    {"revoke_finishes_when_holder_dies", "mcax_revoke succeeds when the initiator that it waits for dies.",
     revoke_until_initiator_dies, attach_and_stay, ONCE_PER_BTL},
    {0},
};
