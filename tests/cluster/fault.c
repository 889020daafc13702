/* Far peers that die, fall silent and come back. */
#include "cluster.h"

#include <unistd.h>

enum { TIMEOUT_MS = 1000, STREAMS = 3 };

static void partition(void)
{
    command("nft 'add table inet t; add chain inet t i { type filter hook input priority 0; policy drop; }; "
            "add chain inet t o { type filter hook output priority 0; policy drop; }'");
}

/* Its worker has no endpoint yet. */
static void send_first_word(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, "", 1, side->done));
}

static void lose_by_partition(struct side *side)
{
    found_network(1);
    open_untuned(side, "peer_timeout=1s");
    *side = start_far_peer(side, 0, 0, 1);
    connect_by(side, "ucx");
    struct offer offer = offer_region(side, LARGE, READ_WRITE);
    mcax_remote_t *remote = attach_offer(side);
    meet(side);
    sleep_ms(2 * TIMEOUT_MS); /* an idle peer is not a silent one */
    EXPECT(mcax_peer_transport(side->mcax, side->peer));

    partition();
    int64_t began = now_ms();
    OK(mcax_deregister(offer.region, 0));
    buffer_free(offer.buffer);
    struct buffer *buffer = buffer_new(side, LARGE, OWNERS);
    in_threads(side, 1, send_first_word);
    OK(mcax_put(remote, 0, buffer->data, LARGE, side->done));
    start_recv(side, TAG, SMALL);
    EXPECT_REFUSAL(side, MCAX_PEER_LOST, await(side->done));
    EXPECT(strstr(mcax_last_error(), "peer_timeout"));
    EXPECT_BELOW(TIMEOUT_MS + (is_full_run() ? 1000 : 10000), now_ms() - began);
    buffer_free(buffer);

    mcax_peer_t old = side->peer;
    meet(side);
    command("nft delete table inet t");
    connect_by(side, "ucx");
    EXPECT(side->peer != old);
    exchange_messages(side, LARGE);
}

static void read_until_partition(struct side *side)
{
    move_far_away(side);
    open_untuned(side, "peer_timeout=2s");
    connect_by(side, "ucx");
    mcax_remote_t *remote = attach_offer(side);
    own_region(side);
    meet(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    sleep_ms(2 * TIMEOUT_MS - 100);
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_get(remote, 0, buffer->data, LARGE, NULL)) == MCAX_OK)
        continue;
    meet(side);
    connect_by(side, "ucx");
    exchange_messages(side, LARGE);
}

static void connect_into_partition(struct side *side)
{
    found_network(1);
    open_untuned(side, "connect_timeout=300ms");
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    partition();
    EXPECT_REFUSAL(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT(strstr(mcax_last_error(), "connect_timeout"));
}

static void listen_far_away(struct side *side)
{
    move_far_away(side);
    open_untuned(side, "link_port=7077");
    exchange_addresses(side);
}

static void connect_through_firewall(struct side *side)
{
    found_network(1);
    open_untuned(side, "connect_timeout=1s");
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    command("nft 'add table inet t; add chain inet t i { type filter hook input priority 0; }; add rule inet t i tcp "
            "sport != 7077 drop'");
    EXPECT_REFUSAL(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
}

/* Only the link is spared, so its heartbeats go on. */
static void reset_data_connection(struct side *side)
{
    found_network(1);
    open_untuned(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_by(side, "ucx");
    command("nft 'add table inet t; add chain inet t o { type filter hook output priority 0; }; add rule inet t o ip "
            "daddr 10.77.0.2 tcp dport != 7077 reject with tcp reset'");
    EXPECT_SOON(mcax_send(side->mcax, side->peer, TAG + 1, "", 1, NULL) == MCAX_PEER_LOST);
    meet(side);
}

static void await_message_in_vain(struct side *side)
{
    move_far_away(side);
    open_untuned(side, "link_port=7077");
    connect_by(side, "ucx");
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    meet(side);
}

static void meet_restarted_peer(struct side *side)
{
    found_network(1);
    open_untuned(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_by(side, "ucx");
    struct side old = *side;
    meet(side);
    await_loss(&old);
    EXPECT_REFUSAL(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, old.address, &old.peer, NULL));
    EXPECT(strstr(mcax_last_error(), "not its own"));
    connect_by(side, "ucx");
    exchange_messages(side, LARGE);
}

static void restart_on_same_port(struct side *side)
{
    move_far_away(side);
    open_untuned(side, "link_port=7077");
    connect_by(side, "ucx");
    close_context(side);
    open_untuned(side, "link_port=7077");
    meet(side);
    connect_by(side, "ucx");
    exchange_messages(side, LARGE);
}

/* ---- Deaths in full flow ---- */

enum { VICTIM_STREAMS, SURVIVOR_STREAMS };

static mcax_remote_t *remote;

static void stream(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, OWNERS);
    mcax_status_t status = MCAX_OK;
    for (size_t i = 0; status == MCAX_OK; i++) {
        size_t size = mixed_size(i + side->thread);
        status = side->thread == 0   ? mcax_send(side->mcax, side->peer, TAG, buffer->data, size, NULL)
                 : side->thread == 1 ? mcax_put(remote, MIB, buffer->data, size, NULL)
                                     : mcax_get(remote, 0, buffer->data, size, NULL);
    }
    EXPECT_STATUS(MCAX_PEER_LOST, status);
    buffer_free(buffer);
}

static void receive(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, BLANK);
    mcax_message_t message;
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST,
                         mcax_recv(side->mcax, side->peer, TAG, buffer->data, MIB, &message, NULL)) == MCAX_OK)
        EXPECT(part_holds(buffer, 0, message.size, OWNERS, 0));
    buffer_free(buffer);
}

static struct offer take_part(struct side *side, struct threads *threads)
{
    struct offer offer = {0};
    bool streams = is_lead(side) == (this_case->variant == SURVIVOR_STREAMS);
    connect_by(side, "ucx");
    if (streams)
        remote = attach_offer(side);
    else
        offer = offer_region(side, 2 * MIB, READ_WRITE);
    meet(side);
    start_threads(threads, side, streams ? STREAMS : 1, streams ? stream : receive);
    return offer;
}

static void kill_one_after_another(struct side *side)
{
    found_network(1);
    open_untuned(side, NULL);
    for (unsigned round = 0; round < rounds(10); round++) {
        struct threads threads;
        struct side victim = start_far_peer(side, round, 0, 1);
        struct offer offer = take_part(&victim, &threads);
        usleep(round * 7919 % 5000);
        kill_peer(&victim);
        join_threads(&threads);
        if (offer.region) {
            OK(mcax_deregister(offer.region, patience_ms()));
            buffer_free(offer.buffer);
        } else {
            mcax_detach(remote);
        }
    }
    EXPECT_SOON(counter_of(side, "btl_ucx_endpoints") == 0);
}

static void be_killed(struct side *side)
{
    struct threads threads;
    move_far_away(side);
    open_untuned(side, NULL);
    take_part(side, &threads);
    join_threads(&threads);
}

const struct behaviour fault_cases[] = {
    {"partition_loses_the_peer", "It does so after peer_timeout, holds up no revocation, and may heal.",
     lose_by_partition, read_until_partition, BARE},
    {"connect_into_partition_times_out", "It fails after connect_timeout.", connect_into_partition, listen_far_away,
     BARE},
    {"connect_through_firewall_times_out", "So does one where only the link's port is open.", connect_through_firewall,
     listen_far_away, BARE},
    {"broken_transport_ends_both_sides", "A connection whose data cannot flow is lost, though its link lives.",
     reset_data_connection, await_message_in_vain, BARE},
    {"restarted_peer_connects_again", "On its old port it has a new address, and the old one is refused.",
     meet_restarted_peer, restart_on_same_port, BARE},
    {"streaming_peer_dies", "A peer that is killed while it streams does not take its survivor down.",
     kill_one_after_another, be_killed, BARE, VICTIM_STREAMS},
    {"streamed_to_peer_dies", "Nor does one that is being streamed to.", kill_one_after_another, be_killed, BARE,
     SURVIVOR_STREAMS},
    {0},
};
