/*
 * Rounds of faults between two machines, each in the middle of the traffic of traffic.h. The lead keeps one context
 * through all of them, and so does its peer until it is killed. The faults come in turn. Who dials, at which end the
 * fault strikes, when, and whether the peer is stopped first, are random. MCAX_TEST_SEED repeats those choices.
 */
#include "cluster.h"
#include "connections.h"
#include "traffic.h"

#include <stdio.h>
#include <unistd.h>

enum fault { KILL, STOP_AND_RESUME, DISCONNECT, RESET_LINK, RESET_PRIMARY, RESET_STRIPE, FAULTS };
static const char *const fault_names[FAULTS] = {"kill",       "stop and resume", "disconnect",
                                                "reset link", "reset primary",   "reset stripe"};

/* What the lead sends on the channel before a round, and during one. */
enum { NO_MORE_ROUNDS, LEAD_DIALS, PEER_DIALS };
enum { PEER_WAITS, PEER_DISCONNECTS };

enum { PROBE_TAG = 2, PROBES = 8, PROBE_SIZE = 1000, MAX_CONNECTIONS = 32 };

/*
 * The two connections that every peer has. Any other is a stripe. With ucx, the connection on which the lead sends
 * stands for the primary one, and the one on which it receives for a stripe.
 */
struct first_connections {
    struct connection link, primary;
};

static bool is_ucx(void)
{
    return strcmp(this_configuration->transport, "ucx") == 0;
}

static struct first_connections identify_ucx_connections(void)
{
    struct connection found[3];
    struct first_connections first = {0};
    EXPECT_SOON(list_connections(found, 3) == 3);
    for (size_t i = 0; i < 3; i++)
        if (!is_one_way(&found[i]))
            first.link = found[i];
        else if (found[i].received < PROBE_SIZE)
            first.primary = found[i];
    EXPECT(first.link.own_port != 0 && first.primary.own_port != 0);
    return first;
}

/* Both sides call this. A few small messages tell the primary data connection from the control link. */
static struct first_connections identify_connections(struct side *side)
{
    struct connection found[2];
    for (int i = 0; i < PROBES; i++)
        (is_lead(side) ? recv_pattern : send_pattern)(side, PROBE_TAG, PROBE_SIZE, 1);
    if (!is_lead(side))
        return (struct first_connections){0};
    if (is_ucx())
        return identify_ucx_connections();
    EXPECT_EQUAL(2, list_connections(found, 2));
    const bool is_link_first = found[0].bytes < found[1].bytes;
    return (struct first_connections){found[!is_link_first], found[is_link_first]};
}

static bool is_same(const struct connection *one, const struct connection *other)
{
    return one->own_port == other->own_port && one->other_port == other->other_port;
}

/* Picks a stripe that has carried data. The loss of one that is still being made need not lose the peer. */
static bool pick_stripe(const struct first_connections *first, uint64_t *random, struct connection *stripe)
{
    struct connection all[MAX_CONNECTIONS];
    size_t count = list_connections(all, MAX_CONNECTIONS);
    EXPECT(count >= 2 && count <= MAX_CONNECTIONS);
    *stripe = all[random_below(random, count)];
    return !is_same(stripe, &first->link) && !is_same(stripe, &first->primary) && stripe->bytes > 16 * KIB;
}

static uint64_t sum_of(const _Atomic uint64_t counts[FLOWS])
{
    return counts[SENDS] + counts[RECEIVES] + counts[PUTS_AND_GETS] + counts[BATCHES];
}

/* A peer that is stopped first has full sockets, and learns of the fault only after the lead has dealt with it. */
static void strike(struct side *side, enum fault fault, const struct first_connections *first, uint64_t *random)
{
    const bool is_at_peer = random_below(random, 2), is_left_to_peer = is_at_peer && fault <= DISCONNECT;
    const bool is_stopped_first = random_below(random, 4) == 0 && (fault == KILL || !is_left_to_peer);
    const uint64_t due = sum_of(traffic_counts.completed) + random_below(random, 12);
    struct connection doomed = fault == RESET_LINK ? first->link : first->primary;
    uint64_t own_random = random_below(random, UINT64_MAX);
    set_failure_note("%s%s at the %s", is_stopped_first ? "stop, and " : "", fault_names[fault],
                     is_at_peer ? "peer" : "lead");

    EXPECT_SOON(sum_of(traffic_counts.completed) >= due);
    if (fault == RESET_STRIPE)
        EXPECT_SOON(pick_stripe(first, &own_random, &doomed));
    usleep((useconds_t)random_below(random, 3000));
    if (fault == STOP_AND_RESUME) {
        stop_peer(side);
        sleep_ms((int)random_below(random, MOMENT_MS));
        resume_peer(side);
        expect_every_flow_to_advance();
    }
    if (is_stopped_first) {
        stop_peer(side);
        sleep_ms((int)random_below(random, 10));
    }

    if (fault == KILL)
        kill_peer(side);
    else if (fault >= RESET_LINK)
        reset_connection(&doomed, is_at_peer ? side->pid : 0);
    else if (!is_left_to_peer)
        OK(mcax_disconnect(side->mcax, side->peer));
    if (fault != KILL)
        channel_send(side, is_left_to_peer ? PEER_DISCONNECTS : PEER_WAITS);
    /* UCX does not report the end of a socket on which it only receives. The lead learns of that from the peer. */
    const bool needs_peer = is_ucx() && fault == RESET_STRIPE;
    if (is_stopped_first && needs_peer)
        resume_peer(side);
    traffic_finish(side);
    if (is_stopped_first && fault != KILL && !needs_peer)
        resume_peer(side);
}

/* UCX is not polled for long without a peer, so a socket that the last one closes late may stay until the next comes.
 */
static size_t lingering_sockets(void)
{
    return is_ucx() ? 1 : 0;
}

/* Both sides call this after each round. `idle` is what the context used before its first peer. */
static void expect_nothing_left(struct side *side, struct resource_usage idle)
{
    EXPECT_SOON(counter_of(side, "peers") == 0);
    EXPECT_SOON(count_resources().descriptors <= idle.descriptors + lingering_sockets());
    EXPECT(traffic_buffers_are_untouched());
}

/* The first connection starts what the context then keeps, such as threads, so it is made before counting. */
static struct resource_usage warm_up(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
    channel_barrier(side);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_SOON(counter_of(side, "peers") == 0 && list_connections(NULL, 0) <= lingering_sockets());
    struct resource_usage usage = count_resources();
    usage.descriptors -= list_connections(NULL, 0);
    channel_barrier(side);
    return usage;
}

static void cause_faults(struct side *side)
{
    const char *seed = getenv("MCAX_TEST_SEED");
    const uint64_t first_random = seed ? strtoull(seed, NULL, 10) : (uint64_t)now_ms() % 1000000;
    const unsigned total = is_full_run() ? 1000 : (is_ucx() ? 2 : 3) * FAULTS;
    uint64_t random = first_random;
    fprintf(stderr, "seed %llu\n", (unsigned long long)first_random);

    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    const struct resource_usage idle = warm_up(side);
    for (unsigned round = 0; round < total; round++) {
        const enum fault fault = round % FAULTS;
        const bool is_dialling = random_below(&random, 2);
        set_failure_note("round %u, %s", round, fault_names[fault]);
        channel_send(side, is_dialling ? LEAD_DIALS : PEER_DIALS);
        traffic_connect(side, is_dialling);
        const struct first_connections first = identify_connections(side);
        traffic_start(side);
        strike(side, fault, &first, &random);
        expect_nothing_left(side, idle);
        if (fault == KILL) {
            *side = start_far_peer(side, side->number + 1, 0, 1);
            warm_up(side);
        }
        channel_barrier(side);
    }
    channel_send(side, NO_MORE_ROUNDS);
    fprintf(stderr, "%u rounds; of the lead's operations, %llu completed and %llu were interrupted\n", total,
            (unsigned long long)sum_of(traffic_counts.completed),
            (unsigned long long)sum_of(traffic_counts.interrupted));
    for (enum flow flow = 0; flow < FLOWS; flow++)
        EXPECT(traffic_counts.completed[flow] > 0 && traffic_counts.interrupted[flow] > 0);
}

static void suffer_faults(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    const struct resource_usage idle = warm_up(side);
    if (side->number > 0)
        channel_barrier(side); /* ends the round that killed its predecessor */
    for (uint64_t order; (order = channel_recv(side)) != NO_MORE_ROUNDS; channel_barrier(side)) {
        traffic_connect(side, order == PEER_DIALS);
        identify_connections(side);
        traffic_start(side);
        if (channel_recv(side) == PEER_DISCONNECTS)
            OK(mcax_disconnect(side->mcax, side->peer));
        traffic_finish(side);
        expect_nothing_left(side, idle);
    }
}

#define CHAOS(name, ...)                                                                                           \
    {                                                                                                              \
        "faults_in_mid_transfer_" name, "Kills, stops, disconnects and resets cause no hang, leak or wrong byte.", \
            cause_faults, suffer_faults, BARE | THREADED, .settings = {                                            \
                "verbose=-1",                                                                                      \
                __VA_ARGS__                                                                                        \
            }                                                                                                      \
    }

const struct test_case chaos_cases[] = {
    CHAOS("do_no_harm", NULL),
    {0},
};

const struct test_case tcp_chaos_cases[] = {
    CHAOS("do_no_harm_to_threads", "btl_tcp_threads=4"),
    {0},
};
