/* Tests, by the kernel's own counts, that the adapter moves the bytes, and of what a peer leaves in it. */
#include "verbs.h"

enum { TAG = 1, THREADS = 4, MTU = 4096, SLICE_SIZE = 64 << 10 };

/* ---- The data path ---- */

static void transfer_past_stopped_owner(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    uint64_t packets = device_counter(0, "sent_pkts");
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    stop_peer(side);
    OK(mcax_get(remote, 0, local->data, LARGE, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(local, TARGET_SEED));
    OK(mcax_put(remote, 0, local->data, LARGE, side->done));
    OK(await(side->done));
    resume_peer(side);
    EXPECT(device_counter(0, "sent_pkts") - packets >= 2 * LARGE / MTU);

    kill_peer(side);
    await_loss(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_get(remote, 0, local->data, LARGE, NULL));
    set_failure_note("the error is: %s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), "127.0.0.1") || strstr(mcax_last_error(), "::1"));
}

const struct test_case adapter_cases[] = {
    {"adapter_serves_stopped_owner", "Puts and gets go through the adapter, and need nothing of a far owner's CPU.",
     transfer_past_stopped_owner, own_region, FAR_PEERS},
    {0},
};
