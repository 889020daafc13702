/* Tests of the connections between the pool's workers and a peer, of which each side holds one end. */
#include "../cluster/ucx_shim.h"
#include "verbs.h"

#include <ucp/api/ucp.h>

static __typeof__(ucp_ep_create) *real_ep_create;
static atomic_bool has_failed;

static ucs_status_t fail_first_ep(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep)
{
    return atomic_exchange(&has_failed, true) ? real_ep_create(worker, params, ep) : UCS_ERR_NO_MEMORY;
}

static void get_word(mcax_remote_t *remote)
{
    char word[8];
    OK(mcax_get(remote, 0, word, sizeof word, NULL));
    EXPECT(host_has_pattern(word, sizeof word, TARGET_SEED));
}

/* The peer makes its end of the first connection, and closes it. The worker's next ep must not be paired with that. */
static void reconnect_after_failed_ep(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    real_ep_create = shim_ucx_call("ucp_ep_create", fail_first_ep);
    get_word(remote);
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_rma_bytes"));
    sleep_ms(10 * MOMENT_MS); /* for UCX's wire-up of that end */
    OK(mcax_disconnect(side->mcax, mcax_remote_owner(remote)));
    mcax_detach(remote);
    EXPECT_SOON(counter_of(side, "btl_ucx_endpoints") == 0);
    channel_barrier(side);
    channel_barrier(side);

    OK(mcax_attach(side->mcax, key, &remote, NULL));
    get_word(remote);
    EXPECT_EQUAL(8, counter_of(side, "btl_ucx_rma_bytes"));
    EXPECT_EQUAL(8, counter_of(side, "packet_bytes"));
}

static void share_until_disconnected(struct side *side)
{
    own_region(side);
    channel_barrier(side);
    EXPECT_SOON(counter_of(side, "btl_ucx_endpoints") == 0);
    channel_barrier(side);
}

const struct test_case worker_ep_cases[] = {
    {"failed_ep_spares_the_next_connection", "A worker that could not make its ep reaches the peer after a reconnect.",
     reconnect_after_failed_ep, share_until_disconnected, .settings = {"verbose=-1"}},
    {0},
};
