/*
 * Tests of peer_timeout: data that stalls while the control link lives, and processes that are suspended. Each case
 * has several peers, so that their timeouts pass together.
 */
#include "cluster.h"
#include "messages.h"

#include <stdio.h>

enum { TIMEOUT_MS = 1000 };

struct configuration configurations[] = {
    {.name = "tcp", .memory = &malloc_memory, .transport = "tcp", .path = "tcp:messages"},
#ifdef WITH_UCX
    {.name = "ucx", .memory = &malloc_memory, .transport = "ucx", .path = "ucx:messages"},
#endif
    {0},
};

/* The control link is on subnet 0, and the data on subnet 1. */
static void open_on_two_networks(struct side *side)
{
    char data[64] = "btl=ucx";
    const char *interface = is_lead(side) ? "near1" : "far1";
    if (strcmp(this_configuration->transport, "tcp") == 0)
        snprintf(data, sizeof data, "btl_tcp_if_include=%s", interface);
    else
        EXPECT(setenv("UCX_NET_DEVICES", interface, 1) == 0);
    OK(mcax_open((const char *[]){"link_interfaces=10.77.0.0/24", "peer_timeout=1s", data, NULL}, &side->mcax));
    side->done = new_completion(side);
}

static void start_peers(struct side *side, struct side *peers, unsigned count)
{
    create_network(2);
    open_on_two_networks(side);
    for (unsigned role = 0; role < count; role++) {
        peers[role] = start_far_peer(side, role, 0, 2);
        peers[role].done = new_completion(side);
        connect_sides(&peers[role]);
    }
}

static void join_lead(struct side *side)
{
    enter_far_namespace(side);
    open_on_two_networks(side);
    connect_sides(side);
}

static void slow_down(const struct side *side)
{
    run_shell("tc qdisc add dev %s1 root tbf rate 2mbit burst 16k latency 50ms", is_lead(side) ? "near" : "far");
}

/* ---- The data network fails ---- */

enum { OWNER, CLOSER, DEBTOR, VICTIMS };

/*
 * Both sides call this. Each is left with an answer that the btl has no room for, and a connection does not close in
 * order before such answers have left. So the requests are held up in the network while messages fill the btl.
 */
static void owe_each_other_answers(struct side *side)
{
    static _Atomic uint64_t word;
    publish_region(side, (void *)&word, sizeof word, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    const struct buffer *buffer = buffer_new(side, 4 * KIB, 1);
    slow_down(side);
    channel_barrier(side);
    if (is_lead(side))
        run_shell("ip link set port1 nomaster");
    channel_barrier(side);
    OK(mcax_atomic(remote, 0, sizeof word, MCAX_ADD, 1, NULL, side->done));
    for (int i = 0; i < 2000; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, side->done));
    channel_barrier(side);
    if (is_lead(side))
        run_shell("ip link set port1 master hub1");
    EXPECT_SOON(word == 1);
    channel_barrier(side);
}

static void expect_data_failure(mcax_completion_t *done)
{
    EXPECT_STATUS(MCAX_PEER_LOST, await(done));
    expect_in_error("the data network has failed");
    expect_in_error("!died");
}

static void cut_data_network(struct side *side)
{
    struct side peers[VICTIMS];
    start_peers(side, peers, VICTIMS);
    mcax_remote_t *remote = attach_published(&peers[OWNER]);
    read_and_write(side, remote);
    owe_each_other_answers(&peers[DEBTOR]);

    run_shell("ip link set port1 nomaster");
    OK(mcax_disconnect(side->mcax, peers[DEBTOR].peer));
    OK(mcax_get(remote, 0, buffer_new(side, LARGE, BLANK)->data, LARGE, peers[OWNER].done));
    start_recv(&peers[CLOSER], TAG, SMALL);
    for (unsigned role = 0; role < VICTIMS; role++)
        channel_barrier(&peers[role]);
    expect_data_failure(peers[OWNER].done);
    expect_data_failure(peers[CLOSER].done);
    EXPECT_STATUS(MCAX_PEER_LOST, await(peers[DEBTOR].done));
    for (unsigned role = 0; role < VICTIMS; role++)
        dismiss_peer(&peers[role]);
}

static void suffer_cut(struct side *side)
{
    join_lead(side);
    if (side->number == OWNER)
        own_region(side);
    if (side->number == DEBTOR)
        owe_each_other_answers(side);
    channel_barrier(side);
    if (side->number == OWNER)
        await_loss(side);
    if (side->number == CLOSER) {
        send_pattern(side, TAG, SMALL, 1);
        begin_log_capture();
    }
    OK(mcax_shutdown(side->mcax, patience_ms()));
    if (side->number == CLOSER)
        expect_log("may not have arrived");
}

/* ---- The whole network fails before a close ---- */

static void close_into_partition(struct side *side)
{
    struct side peer;
    start_peers(side, &peer, 1);
    run_shell("ip link set port0 nomaster && ip link set port1 nomaster");
    send_pattern(&peer, TAG, SMALL, 1);
    begin_log_capture();
    OK(mcax_shutdown(side->mcax, patience_ms()));
    expect_log("at 10.77.0.2) may not have arrived: it did not confirm the close");
    channel_barrier(&peer);
    dismiss_peer(&peer);
}

static void close_after_loss(struct side *side)
{
    join_lead(side);
    begin_log_capture();
    channel_barrier(side);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    expect_log(NULL);
}

/* ---- The data is slow, or is not received ---- */

enum { FLOODER, TRICKLER, SURVIVORS };
enum { FLOOD_COUNT = 400, FLOOD_SIZE = 32 << 10 };

/* A single packet, which takes nearly twice peer_timeout to arrive. */
#define TRICKLE_SIZE (480 * KIB)

/* Apart from the one receive, this process makes no call while the time passes. */
static void keep_slow_peers(struct side *side)
{
    struct side peers[SURVIVORS];
    start_peers(side, peers, SURVIVORS);
    exchange_messages(&peers[TRICKLER], LARGE);
    const struct buffer *buffer = start_recv(&peers[TRICKLER], TAG, TRICKLE_SIZE);
    channel_barrier(&peers[TRICKLER]);
    sleep_ms(2 * TIMEOUT_MS);
    OK(await(peers[TRICKLER].done));
    EXPECT(has_pattern(buffer, 1));
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
    for (unsigned i = 0; i < FLOOD_COUNT; i++)
        recv_pattern(&peers[FLOODER], TAG, FLOOD_SIZE, i);
    for (unsigned role = 0; role < SURVIVORS; role++)
        dismiss_peer(&peers[role]);
}

static void send_slowly_or_in_vain(struct side *side)
{
    join_lead(side);
    if (side->number == TRICKLER) {
        exchange_messages(side, LARGE); /* opens the stripes, which take the largest packets */
        EXPECT_SOON(counter_of(side, "btl_tcp_sockets") == 5);
        slow_down(side);
        channel_barrier(side);
        send_pattern(side, TAG, TRICKLE_SIZE, 1);
    }
    for (unsigned i = 0; side->number == FLOODER && i < FLOOD_COUNT; i++)
        send_pattern(side, TAG, FLOOD_SIZE, i);
}

/* ---- Suspension ---- */

/* The two peers are a job, and connect to each other. The lead is its scheduler. */
static void suspend_job(struct side *side)
{
    create_network(2);
    struct side first = start_far_peer(side, 0, 0, 2), second = start_far_peer(side, 1, 0, 2);
    channel_recv_text(&first, side->address);
    channel_send_text(&second, side->address);
    channel_barrier(&first);
    channel_barrier(&second);

    stop_peer(&first);
    stop_peer(&second);
    sleep_ms(TIMEOUT_MS + MOMENT_MS);
    resume_peer(&first);
    sleep_ms(MOMENT_MS);
    resume_peer(&second);
    for (int step = 0; step < 2; step++) {
        channel_barrier(&first);
        channel_barrier(&second);
    }

    stop_peer(&second);
    channel_barrier(&first);
    resume_peer(&second);
    dismiss_peer(&first);
    dismiss_peer(&second);
}

static void be_suspended(struct side *side)
{
    enter_far_namespace(side);
    open_on_two_networks(side);
    if (side->number == 0) {
        mcax_message_t hello;
        channel_send_text(side, mcax_address(side->mcax));
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, &hello, NULL));
        side->peer = hello.from;
    } else {
        channel_recv_text(side, side->address);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    }
    channel_barrier(side);
    channel_barrier(side);
    exchange_messages(side, SMALL);
    start_recv(side, TAG, SMALL);
    channel_barrier(side);

    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    expect_in_error("silent for peer_timeout");
    expect_in_error(side->number == 0 ? "!was alive" : "was alive");
    expect_in_error("!died");
    EXPECT_SOON(counter_of(side, "btl_tcp_sockets") == 0);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    expect_in_error("silent for peer_timeout");
    if (side->number == 0)
        channel_barrier(side);
}

/* The data's network is cut until the peer has been stopped, so that its data socket is being dialled at that time. */
static void suspend_wire_up(struct side *side)
{
    create_network(2);
    OK(mcax_open((const char *[]){"link_interfaces=10.77.0.0/24", "btl_tcp_if_include=10.77.1.0/24", NULL},
                 &side->mcax));
    side->done = new_completion(side);
    *side = start_far_peer(side, 0, 0, 2);
    channel_barrier(side);
    run_shell("ip link set port1 nomaster");
    channel_send_text(side, mcax_address(side->mcax));
    channel_barrier(side);
    stop_peer(side);
    run_shell("ip link set port1 master hub1");
    sleep_ms(3 * TIMEOUT_MS);
    resume_peer(side);
}

static void dial_across_suspension(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "connect_timeout=1s");
    channel_barrier(side);
    channel_recv_text(side, side->address);
    OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
    run_shell("until ss -Htn state syn-sent dst 10.77.1.1 | grep -q .; do sleep 0.01; done");
    channel_barrier(side);
    OK(await(side->done));
    EXPECT_TEXT("tcp", mcax_peer_transport(side->mcax, side->peer));
}

static const struct test_case cases[] = {
    {"data_network_cut",
     "If only the data's network fails, a get, a receive and a close each end, and the error says what has failed.",
     cut_data_network, suffer_cut, BARE},
    {"close_into_partition_warns", "A close that times out warns that its completed sends may be lost.",
     close_into_partition, close_after_loss, BARE | FIRST_ONLY},
    {"slow_data_is_not_lost", "Neither a packet that trickles in nor a flood that nobody receives loses a peer.",
     keep_slow_peers, send_slowly_or_in_vain, BARE | FIRST_ONLY},
    {"suspended_job_goes_on",
     "Peers that are suspended together stay connected. One that is suspended alone learns why it was dropped.",
     suspend_job, be_suspended, BARE | FIRST_ONLY},
    {"suspended_connect_goes_on", "A connect outlasts a suspension that comes while its data socket is being dialled.",
     suspend_wire_up, dial_across_suspension, BARE | FIRST_ONLY | FULL_ONLY},
    {0},
};
const struct test_case *const case_tables[] = {cases, NULL};
