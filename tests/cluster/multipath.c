/* With link_multipath and two links, transfers use both, and survive the loss of either. */
#include "shaping.h"
#include "traffic.h"

enum { LINKS = 2, RATE = 1000, PAST_PEER_TIMEOUT_MS = 35000 };

/* The variant is the link that is cut. Its port leaves the bridge, so neither side sees an interface go down. */
static void transfer_across_cut(struct side *side)
{
    connect_with_multipath(side, LINKS, RATE);
    traffic_connect(side, true);
    traffic_start(side);
    EXPECT_SOON(bytes_on_link(side, 0) > 8 * MIB && bytes_on_link(side, 1) > 8 * MIB);
    run_shell("ip link set port%u nomaster", this_case->variant);
    expect_every_flow_to_advance();
    if (is_full_run())
        sleep_ms(PAST_PEER_TIMEOUT_MS); /* shows that the heartbeats have found the other link too */

    channel_barrier(side);
    read_and_write(side, attach_published(side));
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
    OK(mcax_disconnect(side->mcax, side->peer));
    traffic_finish(side);
}

static void serve_across_cut(struct side *side)
{
    connect_with_multipath(side, LINKS, RATE);
    traffic_connect(side, false);
    traffic_start(side);
    channel_barrier(side);
    expect_every_flow_to_advance();
    publish_new_region(side, MIB, READ_WRITE);
    traffic_finish(side);
}

const struct test_case multipath_cases[] = {
    {"transfers_survive_loss_of_first_link", "With MPTCP, transfers end whole when the link that was dialled is cut.",
     transfer_across_cut, serve_across_cut, BARE, 0},
    {"transfers_survive_loss_of_second_link", "With MPTCP, transfers end whole when the other of two links is cut.",
     transfer_across_cut, serve_across_cut, BARE, 1},
    {0},
};
