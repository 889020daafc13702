/*
 * Measures the tcp btl on a shaped network, and prints each figure beside its aim. From the build folder:
 *
 *   MCAX_TEST_FULL=1 make check TESTS=tests/cluster/benchmark && cat tests/cluster/benchmark.log
 *
 * Without MCAX_TEST_FULL it takes small sizes and few peers, only to show that it works. A rate never fails it, since
 * that depends on the machine's load. Wrong bytes do, and so does memory past the aim.
 */
#include "connections.h"
#include "shaping.h"

#include <stdio.h>
#include <sys/resource.h>

enum { CAP = 200 }; /* megabits per second */

struct configuration configurations[] = {
    {.name = "benchmark", .memory = &malloc_memory, .transport = "tcp", .path = "tcp:messages"},
    {0},
};

/* ---- One large get ---- */

static size_t get_size(void)
{
    return is_full_run() ? 256 * MIB : 4 * MIB;
}

static void own_large_region(struct side *side)
{
    publish_new_region(side, get_size(), MCAX_READ);
}

/* Returns megabits per second. The get is the first of its connection, so it pays for opening the stripes. */
static double measure_get(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *sink = buffer_new(side, get_size(), BLANK);
    const int64_t began = now_ms();
    OK(mcax_get(remote, 0, sink->data, sink->size, NULL));
    const double rate = 8e-3 * (double)sink->size / (double)(now_ms() - began);
    EXPECT(has_pattern(sink, TARGET_SEED));
    buffer_free(sink);
    return rate;
}

/* The variant is 1 for the control, which shows that the cap holds a single connection back. */
static void get_over_capped_flows(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_sides(side);
    const double rate = measure_get(side);
    fprintf(stderr, "a get of %zu MiB, each flow capped at %d Mb/s: %.0f Mb/s, %.2f times the cap (%s)\n",
            get_size() / MIB, CAP, rate, rate / CAP, this_case->variant ? "with one connection" : "aim: 3.5");
}

static void serve_over_capped_flows(struct side *side)
{
    enter_far_namespace(side);
    cap_each_flow(side, 0, CAP);
    open_with_defaults(side, NULL);
    connect_sides(side);
    own_large_region(side);
}

/* Both sides run this. The variant is the number of links. */
static void get_over_capped_links(struct side *side)
{
    enum { FRAME = 1514, PAYLOAD = 1448 }; /* of TCP over IPv4 on Ethernet */
    const unsigned links = this_case->variant;
    connect_with_multipath(side, links, CAP);
    if (!is_lead(side)) {
        own_large_region(side);
        return;
    }
    const double rate = measure_get(side);
    fprintf(stderr, "a get of %zu MiB, MPTCP over %u of %d Mb/s: %.0f Mb/s, %.2f times what one link can carry%s\n",
            get_size() / MIB, links, CAP, rate, rate / CAP * FRAME / PAYLOAD, links > 1 ? " (aim: 1.8)" : "");
}

/* ---- Idle peers ---- */

/* The peers are contexts, of which each far process opens many. */
enum { MAX_PROCESSES = 20, MAX_CONTEXTS = 50, MAX_PEERS = MAX_PROCESSES * MAX_CONTEXTS, AIM_KIB = 256 };
#define BULK_SIZE (4 * MIB)

static unsigned process_count(void)
{
    return is_full_run() ? MAX_PROCESSES : 1;
}

/* In KiB: this process's resident memory, and the kernel's buffers for its connections. */
static int64_t memory_in_use(size_t *connections)
{
    static struct connection list[8 * MAX_PEERS];
    memset(list, 0, sizeof list); /* so that it is resident from the first call on */
    *connections = list_connections(list, COUNT_OF(list));
    EXPECT(*connections <= COUNT_OF(list));
    uint64_t buffers = 0;
    for (size_t i = 0; i < *connections; i++)
        buffers += list[i].memory;
    return process_status("VmRSS") + (int64_t)(buffers / KIB);
}

/* A peer is idle once the btl has had time to trim its buffers, which it does about every second. */
static void report_memory(const char *when, int64_t before, unsigned peers)
{
    size_t connections;
    if (is_full_run())
        sleep_ms(3000);
    EXPECT_SOON(memory_in_use(&connections) - before < (int64_t)peers * AIM_KIB);
    const double each = (double)(memory_in_use(&connections) - before) / peers;
    fprintf(stderr, "each of %u idle peers, %s: %.1f KiB (aim: under %d), %.1f connections\n", peers, when, each,
            AIM_KIB, (double)connections / peers);
}

static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
}

/* Large and small blocks in both directions, so that every buffer that a peer can have is used. */
static void move_bulk(mcax_remote_t *remote, struct buffer *local)
{
    static mcax_span_t spans[BULK_SIZE / KIB / 2];
    for (size_t i = 0; i < COUNT_OF(spans); i++)
        spans[i] = (mcax_span_t){2 * i * KIB, 2 * i * KIB, KIB};
    fill(local, BLANK);
    OK(mcax_get(remote, 0, local->data, BULK_SIZE, NULL));
    OK(mcax_getv(remote, local->data, spans, COUNT_OF(spans), NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    OK(mcax_put(remote, 0, local->data, BULK_SIZE, NULL));
    OK(mcax_putv(remote, local->data, spans, COUNT_OF(spans), NULL));
}

static void keep_idle_peers(struct side *side)
{
    static struct side processes[MAX_PROCESSES];
    static mcax_remote_t *remotes[MAX_PEERS];
    const unsigned peers = process_count() * MAX_CONTEXTS;
    raise_descriptor_limit();
    create_network(1);
    open_with_defaults(side, NULL);
    struct buffer *local = buffer_new(side, BULK_SIZE, BLANK);
    for (unsigned i = 0; i < process_count(); i++)
        processes[i] = start_far_peer(side, i, 0, 1);

    const int64_t before = memory_in_use(&(size_t){0});
    for (unsigned i = 0; i < peers; i++) {
        remotes[i] = attach_published(&processes[i / MAX_CONTEXTS]);
        OK(mcax_get(remotes[i], 0, local->data, SMALL, NULL));
    }
    report_memory("after small traffic", before, peers);
    for (unsigned i = 0; i < peers; i++)
        move_bulk(remotes[i], local);
    report_memory("after bulk traffic", before, peers);

    EXPECT_EQUAL(peers, counter_of(side, "peers"));
    for (unsigned i = 0; i < process_count(); i++) {
        channel_barrier(&processes[i]);
        dismiss_peer(&processes[i]);
    }
}

static void be_many_peers(struct side *side)
{
    mcax_t *contexts[MAX_CONTEXTS];
    enter_far_namespace(side);
    struct buffer *pool = buffer_new(side, BULK_SIZE, TARGET_SEED);
    for (unsigned i = 0; i < MAX_CONTEXTS; i++) {
        open_with_defaults(side, NULL);
        publish_region(side, pool->data, BULK_SIZE, READ_WRITE);
        contexts[i] = side->mcax;
    }
    channel_barrier(side);
    for (unsigned i = 0; i < MAX_CONTEXTS; i++) {
        side->mcax = contexts[i];
        close_context(side);
    }
}

static const struct test_case benchmark_cases[] = {
    {"one_capped_flow",
     "A get arrives whole over one capped connection.",
     get_over_capped_flows,
     serve_over_capped_flows,
     BARE,
     1,
     {"btl_tcp_links=1"}},
    {"capped_flows", "A get arrives whole over capped connections.", get_over_capped_flows, serve_over_capped_flows,
     BARE},
    {"one_capped_link", "A get arrives whole by MPTCP over one link.", get_over_capped_links, get_over_capped_links,
     BARE, 1},
    {"two_capped_links", "A get arrives whole by MPTCP over two links.", get_over_capped_links, get_over_capped_links,
     BARE, 2},
    {"idle_peers", "An idle peer costs under 256 KiB, even after bulk traffic.", keep_idle_peers, be_many_peers, BARE},
    {0},
};
const struct test_case *const case_tables[] = {benchmark_cases, NULL};
