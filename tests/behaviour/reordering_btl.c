/*
 * The API's guarantees on a btl that keeps order only within a lane, which is all that btl.h asks. It is the built
 * smcuda plugin behind a wrapper, which now and then holds back one lane's packets while those of other lanes pass.
 */
#include "real_smcuda.h"
#include "verify/harness.h"

#include <mcax/btl.h>
#include <time.h>
#include <utlist.h>

/* One packet in HOLD_ONE_IN stops its lane for up to MAX_HOLD_NS, which is many round trips. */
enum { HOLD_ONE_IN = 8, MAX_HOLD_NS = 400000, MAX_HELD = 64 };

/* ---- The wrapper ---- */

struct held_packet {
    unsigned lane;
    int64_t due;
    mcax_btl_header_t header;
    size_t size;
    struct held_packet *prev, *next;
    char data[];
};

struct wrapped_endpoint {
    void *module, *real;
    mcax_btl_peer_t *peer;
    uint64_t random;
    struct held_packet *held; /* in the order of their sends */
    size_t held_count;
    struct wrapped_endpoint *next;
};

static const mcax_btl_ops_t *real_ops;
/* The list is shared by all contexts. An element's other fields are under its own context's lock. */
static pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct wrapped_endpoint *endpoints;

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static struct wrapped_endpoint *find_endpoint(const void *real)
{
    struct wrapped_endpoint *endpoint;
    pthread_mutex_lock(&list_mutex);
    LL_SEARCH_SCALAR(endpoints, endpoint, real, real);
    pthread_mutex_unlock(&list_mutex);
    EXPECT(endpoint);
    return endpoint;
}

/* The module's endpoint after `previous`, or its first if that is NULL. */
static struct wrapped_endpoint *next_endpoint(const void *module, const struct wrapped_endpoint *previous)
{
    struct wrapped_endpoint *endpoint;
    pthread_mutex_lock(&list_mutex);
    LL_SEARCH_SCALAR(previous ? previous->next : endpoints, endpoint, module, module);
    pthread_mutex_unlock(&list_mutex);
    return endpoint;
}

static mcax_status_t wrap_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                  mcax_btl_connection_t *connection)
{
    mcax_status_t status = real_ops->connect(module, peer, info, connection);
    if (status != MCAX_OK && status != MCAX_BUSY)
        return status;
    struct wrapped_endpoint *endpoint = malloc(sizeof *endpoint);
    EXPECT(endpoint);
    *endpoint = (struct wrapped_endpoint){module, connection->endpoint, peer, .random = (uint64_t)now_ns()};
    pthread_mutex_lock(&list_mutex);
    LL_PREPEND(endpoints, endpoint);
    pthread_mutex_unlock(&list_mutex);
    return status;
}

static void wrap_disconnect(void *real)
{
    struct wrapped_endpoint *endpoint = find_endpoint(real);
    pthread_mutex_lock(&list_mutex);
    LL_DELETE(endpoints, endpoint);
    pthread_mutex_unlock(&list_mutex);
    struct held_packet *packet, *next;
    DL_FOREACH_SAFE(endpoint->held, packet, next)
        free(packet);
    free(endpoint);
    real_ops->disconnect(real);
}

static struct held_packet *first_of_lane(const struct wrapped_endpoint *endpoint, unsigned lane)
{
    struct held_packet *packet;
    DL_SEARCH_SCALAR(endpoint->held, packet, lane, lane);
    return packet;
}

static mcax_status_t wrap_send(void *real, unsigned lane, const mcax_btl_header_t *header, const void *data,
                               size_t size)
{
    struct wrapped_endpoint *endpoint = find_endpoint(real);
    const bool is_behind = first_of_lane(endpoint, lane) != NULL;
    if (endpoint->held_count == MAX_HELD)
        return MCAX_BUSY;
    if (!is_behind && random_below(&endpoint->random, HOLD_ONE_IN) != 0)
        return real_ops->send(real, lane, header, data, size);

    struct held_packet *packet = malloc(sizeof *packet + size);
    EXPECT(packet);
    const int64_t due = is_behind ? 0 : now_ns() + (int64_t)random_below(&endpoint->random, MAX_HOLD_NS);
    *packet = (struct held_packet){lane, due, *header, size, NULL, NULL};
    if (size > 0)
        memcpy(packet->data, data, size);
    DL_APPEND(endpoint->held, packet);
    endpoint->held_count++;
    mcax_btl_need_progress(endpoint->peer);
    return MCAX_OK;
}

/* Returns MCAX_BUSY if smcuda had no room. Sets *has_sent if any packet left. */
static mcax_status_t release_due_packets(struct wrapped_endpoint *endpoint, bool *has_sent)
{
    struct held_packet *packet, *next;
    DL_FOREACH_SAFE(endpoint->held, packet, next) {
        if (packet->due > now_ns() || first_of_lane(endpoint, packet->lane) != packet)
            continue;
        if (real_ops->send(endpoint->real, packet->lane, &packet->header, packet->data, packet->size) == MCAX_BUSY)
            return MCAX_BUSY;
        DL_DELETE(endpoint->held, packet); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
        endpoint->held_count--;
        free(packet);
        *has_sent = true;
    }
    return MCAX_OK;
}

static bool wrap_progress(void *module)
{
    bool has_moved = real_ops->progress(module);
    for (struct wrapped_endpoint *endpoint = NULL; (endpoint = next_endpoint(module, endpoint));)
        release_due_packets(endpoint, &has_moved);
    return has_moved;
}

/* No event marks the end of a hold, so the core has to poll through it. smcuda signals when it has room again. */
static mcax_status_t wrap_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    bool has_work = false;
    for (struct wrapped_endpoint *endpoint = NULL; (endpoint = next_endpoint(module, endpoint));)
        if (release_due_packets(endpoint, &has_work) == MCAX_OK && endpoint->held)
            has_work = true;
    return has_work ? MCAX_BUSY : real_ops->arm(module, wake, fd);
}

/* Runs in every process of a case. A component that the program adds outranks a plugin of the same name. */
__attribute__((constructor)) static void add_reordering_smcuda(void)
{
    static mcax_btl_ops_t ops;
    static mcax_component_t component;
    const mcax_component_t *real = load_smcuda();

    real_ops = real->ops;
    ops = *real_ops;
    ops.connect = wrap_connect;
    ops.disconnect = wrap_disconnect;
    ops.send = wrap_send;
    ops.progress = wrap_progress;
    ops.arm = wrap_arm;
    ops.reserve = NULL; /* a held packet does not go where smcuda would put the next */
    component = *real;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}

/* ---- The cases ---- */

enum { TAG = 1, TURNS = 1000 };
static pthread_barrier_t barrier;

static void send_in_turn(struct side *side)
{
    for (uint64_t turn = 0; turn < TURNS; turn++) {
        if (turn % 2 == side->thread)
            OK(mcax_send(side->mcax, side->peer, TAG, &turn, sizeof turn, NULL));
        pthread_barrier_wait(&barrier);
    }
}

static void send_from_two_threads(struct side *side)
{
    pthread_barrier_init(&barrier, NULL, 2);
    in_threads(side, 2, send_in_turn);
    channel_barrier(side);
}

static void expect_only_each_threads_order(struct side *side)
{
    uint64_t next_of_thread[2] = {0, 1}, out_of_turn = 0;
    for (uint64_t turn = 0, number; turn < TURNS; turn++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, &number, sizeof number, NULL, NULL));
        EXPECT_EQUAL(next_of_thread[number % 2], number);
        next_of_thread[number % 2] += 2;
        out_of_turn += number != turn;
    }
    EXPECT(out_of_turn > 0);
    channel_barrier(side);
}

static const struct test_case lane_cases[] = {
    {"lanes_overtake_each_other", "This btl reorders two threads' messages, and each thread's stay in order.",
     send_from_two_threads, expect_only_each_threads_order, THREADED | FIRST_ONLY},
    {0},
};

struct configuration configurations[] = {
    {.name = "copy",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:copy",
     .takes_turns = true},
    {.name = "cma",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy",
     .takes_turns = true},
    {0},
};

/* Those in which packets of a thread's lane meet the core's replies, or those of another thread. */
extern const struct test_case cancel_cases[], abort_cases[], abort_message_cases[], abort_eager_cases[], notify_cases[],
    revocation_cases[], signal_cases[], thread_cases[];
const struct test_case *const case_tables[] = {lane_cases,        cancel_cases, abort_cases,      abort_message_cases,
                                               abort_eager_cases, notify_cases, revocation_cases, signal_cases,
                                               thread_cases,      NULL};
