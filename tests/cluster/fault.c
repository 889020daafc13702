/* Tests of peers on other machines that are killed, are cut off by the network, or restart. */
#include "cluster.h"

#include <unistd.h>

enum { TIMEOUT_MS = 1000, TRAFFIC_THREADS = 3 };

static bool is_ucx(void)
{
    return strcmp(this_configuration->transport, "ucx") == 0;
}

/* What the btl still holds open for its peers: endpoints of UCX, or data sockets. */
static uint64_t count_btl_connections(const struct side *side)
{
    return counter_of(side, is_ucx() ? "btl_ucx_endpoints" : "btl_tcp_sockets");
}

/* Drops every packet into and out of this network namespace. */
static void partition(void)
{
    run_shell("nft 'add table inet t; add chain inet t i { type filter hook input priority 0; policy drop; }; "
              "add chain inet t o { type filter hook output priority 0; policy drop; }'");
}

/* Runs in a new thread, whose UCX worker has to create its endpoint during the partition. */
static void send_one_byte(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, "", 1, side->done));
}

static void lose_by_partition(struct side *side)
{
    create_network(1);
    open_with_defaults(side, "peer_timeout=1s");
    *side = start_far_peer(side, 0, 0, 1);
    connect_sides(side);
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    channel_barrier(side);
    sleep_ms(2 * TIMEOUT_MS); /* heartbeats keep an idle peer connected past peer_timeout */
    EXPECT(mcax_peer_transport(side->mcax, side->peer));

    partition();
    int64_t began = now_ms();
    OK(mcax_deregister(published.region, 0));
    buffer_free(published.buffer);
    struct buffer *buffer = buffer_new(side, LARGE, TARGET_SEED);
    in_threads(side, 1, send_one_byte);
    OK(mcax_put(remote, 0, buffer->data, LARGE, side->done));
    start_recv(side, TAG, SMALL);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    EXPECT(strstr(mcax_last_error(), "peer_timeout"));
    EXPECT_BELOW(TIMEOUT_MS + (is_full_run() ? 1000 : 10000), now_ms() - began);
    buffer_free(buffer);

    mcax_peer_t old = side->peer;
    channel_barrier(side);
    run_shell("nft delete table inet t");
    connect_sides(side);
    EXPECT(side->peer != old);
    exchange_messages(side, LARGE);
}

static void read_until_partition(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "peer_timeout=2s");
    connect_sides(side);
    mcax_remote_t *remote = attach_published(side);
    own_region(side);
    channel_barrier(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    sleep_ms(2 * TIMEOUT_MS - 100);
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_get(remote, 0, buffer->data, LARGE, NULL)) == MCAX_OK)
        continue;
    channel_barrier(side);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_into_partition(struct side *side)
{
    create_network(1);
    open_with_defaults(side, "connect_timeout=300ms");
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    partition();
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT(strstr(mcax_last_error(), "connect_timeout"));
}

static void listen_on_fixed_port(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "link_port=7077");
    exchange_addresses(side);
}

static void connect_through_firewall(struct side *side)
{
    create_network(1);
    open_with_defaults(side, "connect_timeout=1s");
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    run_shell("nft 'add table inet t; add chain inet t i { type filter hook input priority 0; }; add rule inet t i tcp "
              "sport != 7077 drop'");
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
}

/* Resets every TCP connection except the control link, so UCX fails while the heartbeats continue. */
static void reset_data_connection(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_sides(side);
    run_shell("nft 'add table inet t; add chain inet t o { type filter hook output priority 0; }; add rule inet t o ip "
              "daddr 10.77.0.2 tcp dport != 7077 reject with tcp reset'");
    EXPECT_SOON(mcax_send(side->mcax, side->peer, TAG + 1, "", 1, NULL) == MCAX_PEER_LOST);
    channel_barrier(side);
}

static void expect_loss_in_recv(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "link_port=7077");
    connect_sides(side);
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    channel_barrier(side);
}

static void reconnect_to_restarted_peer(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_sides(side);
    struct side old = *side;
    channel_barrier(side);
    await_loss(&old);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, old.address, &old.peer, NULL));
    EXPECT(strstr(mcax_last_error(), "another context now listens there"));
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void restart_on_same_port(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "link_port=7077");
    connect_sides(side);
    close_context(side);
    open_with_defaults(side, "link_port=7077");
    channel_barrier(side);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

/* ---- A peer that is stopped while its socket is full ---- */

enum { BY_MESSAGES, BY_RMA };

static void open_for_stopped_peer(struct side *side, const char *timeout)
{
    const char *rma = this_case->variant == BY_RMA ? "btl_ucx_rma=native" : "btl_ucx_rma=messages";
    OK(mcax_open((const char *[]){rma, timeout, this_configuration->settings[0], NULL}, &side->mcax));
    side->done = new_completion(side);
}

/* There are more transfers than the btl keeps active at once, so some are in the btl and others have not begun. */
static void lose_stopped_peer(struct side *side)
{
    create_network(1);
    open_for_stopped_peer(side, "peer_timeout=2s");
    struct side bystander = start_far_peer(side, 1, 0, 1);
    connect_sides(&bystander);
    struct side victim = start_far_peer(side, 0, 0, 1);
    connect_sides(&victim);
    char key[MAX_TEXT];
    mcax_remote_t *attached = NULL;
    channel_recv_text(&victim, key);
    OK(mcax_attach(side->mcax, key, &attached, NULL));
    EXPECT_TEXT(this_case->variant == BY_RMA ? "ucx:rma" : this_configuration->path, mcax_remote_path(attached));
    struct buffer *source = buffer_new(side, LARGE, INITIATOR_SEED), *sink = buffer_new(side, LARGE, BLANK);
    mcax_completion_t *transfers = new_completion(side);

    stop_peer(&victim);
    for (int i = 0; i < 50; i++) {
        OK(mcax_put(attached, 0, source->data, LARGE, transfers));
        OK(mcax_get(attached, 0, sink->data, LARGE, transfers));
    }
    for (int64_t give_up = now_ms() + patience_ms(); count_btl_connections(side) > 1; sleep_ms(10)) {
        EXPECT(now_ms() < give_up);
        channel_send(&bystander, true);
        exchange_messages(&bystander, SMALL);
    }
    EXPECT_STATUS(MCAX_PEER_LOST, await(transfers));
    buffer_free(source);
    buffer_free(sink);
    kill_peer(&victim);
    channel_send(&bystander, false);
    exchange_messages(&bystander, LARGE);
    dismiss_peer(&bystander);
}

static void be_stopped_or_answer(struct side *side)
{
    enter_far_namespace(side);
    open_for_stopped_peer(side, "peer_timeout=30s");
    connect_sides(side);
    if (side->number == 0) {
        own_region(side);
        return;
    }
    while (channel_recv(side))
        exchange_messages(side, SMALL);
    exchange_messages(side, LARGE);
}

/* ---- Peers that are killed during traffic ---- */

/* Which side sends, puts and gets. The victim is the process that is killed. */
enum { VICTIM_SENDS, SURVIVOR_SENDS };

static mcax_remote_t *remote;

static void send_until_peer_lost(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, TARGET_SEED);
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

static void receive_until_peer_lost(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, BLANK);
    mcax_message_t message;
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST,
                         mcax_recv(side->mcax, side->peer, TAG, buffer->data, MIB, &message, NULL)) == MCAX_OK)
        EXPECT(part_has_pattern(buffer, 0, message.size, TARGET_SEED, 0));
    buffer_free(buffer);
}

static struct published_region start_traffic(struct side *side, struct threads *threads)
{
    struct published_region published = {0};
    bool is_sender = is_lead(side) == (this_case->variant == SURVIVOR_SENDS);
    connect_sides(side);
    if (is_sender)
        remote = attach_published(side);
    else
        published = publish_new_region(side, 2 * MIB, READ_WRITE);
    channel_barrier(side);
    start_threads(threads, side, is_sender ? TRAFFIC_THREADS : 1,
                  is_sender ? send_until_peer_lost : receive_until_peer_lost);
    return published;
}

static void kill_one_after_another(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    for (unsigned round = 0; round < rounds(10); round++) {
        struct threads threads;
        struct side victim = start_far_peer(side, round, 0, 1);
        struct published_region published = start_traffic(&victim, &threads);
        usleep(round * 7919 % 5000);
        kill_peer(&victim);
        join_threads(&threads);
        if (published.region) {
            OK(mcax_deregister(published.region, patience_ms()));
            buffer_free(published.buffer);
        } else {
            mcax_detach(remote);
        }
    }
    EXPECT_SOON(count_btl_connections(side) == 0);
}

static void run_until_killed(struct side *side)
{
    struct threads threads;
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    start_traffic(side, &threads);
    join_threads(&threads);
}

const struct test_case fault_cases[] = {
    {"partition_loses_the_peer",
     "A partition loses the peer after peer_timeout and delays no revocation. Once it ends, the two can reconnect.",
     lose_by_partition, read_until_partition, BARE},
    {"connect_into_partition_times_out", "A connect across a partition fails after connect_timeout.",
     connect_into_partition, listen_on_fixed_port, BARE},
    {"restarted_peer_connects_again",
     "A peer that restarts on the same port has a new address, and its old address is refused.",
     reconnect_to_restarted_peer, restart_on_same_port, BARE},
    {"stopped_peer_with_full_socket_is_closed",
     "The endpoint of a stopped peer is closed with packets unsent, and another peer is served throughout.",
     lose_stopped_peer, be_stopped_or_answer, BARE, BY_MESSAGES},
    {"sending_peer_dies", "A process survives a peer that is killed while that peer sends, puts and gets.",
     kill_one_after_another, run_until_killed, BARE, VICTIM_SENDS},
    {"receiving_peer_dies",
     "A process survives a peer that is killed while it sends to, puts to and gets from that peer.",
     kill_one_after_another, run_until_killed, BARE, SURVIVOR_SENDS},
    {0},
};

/* UCX makes connections of its own, on other ports than the control link's. */
const struct test_case ucx_fault_cases[] = {
    {"connect_through_firewall_times_out", "A connect fails if a firewall lets through only the control link's port.",
     connect_through_firewall, listen_on_fixed_port, BARE},
    {"broken_transport_ends_both_sides",
     "A connection whose data cannot flow is lost, although its control link still works.", reset_data_connection,
     expect_loss_in_recv, BARE},
    {"stopped_peer_has_its_rma_aborted",
     "Puts and gets on ucx:rma fail when a stopped peer times out, and another peer is served throughout.",
     lose_stopped_peer, be_stopped_or_answer, BARE, BY_RMA},
    {0},
};
