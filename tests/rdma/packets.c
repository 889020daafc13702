/* Tests of the ucx btl's packets on verbs. */
#include "../cluster/cluster.h"
#include "../cluster/connections.h"
#include "../cluster/ucx_shim.h"
#include "verbs.h"

#include <sys/mman.h>
#include <ucp/api/ucp.h>

#define UCX(side, name) counter_of(side, "btl_ucx_" name)

/* ---- Registration ---- */

/* One for each way that the btl has: short, copied into a descriptor, and zero-copy. */
static const size_t sizes[] = {SMALL, 20 * KIB, 256 * KIB};

/* With this threshold, UCX would register every contiguous buffer that it cannot send as a short message. */
static void connect_with_low_threshold(struct side *side)
{
    setenv("UCX_ZCOPY_THRESH", "1k", 1);
    connect_sides(side);
}

static void send_from_read_only_memory(struct side *side)
{
    const size_t capacity = sizes[COUNT_OF(sizes) - 1];
    char *constant = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(constant != MAP_FAILED);
    memcpy(constant, buffer_new(side, capacity, 1)->data, capacity);
    EXPECT(mprotect(constant, capacity, PROT_READ) == 0);
    connect_with_low_threshold(side);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        OK(mcax_send(side->mcax, side->peer, TAG, constant, sizes[i], NULL));
    channel_barrier(side);
    EXPECT(UCX(side, "packet_bytes") > capacity);
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
    EXPECT_EQUAL(1, UCX(side, "workers"));
}

static void receive_each_size(struct side *side)
{
    connect_with_low_threshold(side);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        recv_pattern(side, TAG, sizes[i], 1);
    channel_barrier(side);
}

/* UCX registers its own buffers in chunks as it needs more, which the first rounds take care of. */
static void exchange_and_count_registrations(struct side *side)
{
    enum { WARM_UP = 2, ROUNDS = 6 };
    connect_with_low_threshold(side);
    unsigned before = 0;
    for (unsigned round = 0; round < WARM_UP + ROUNDS; round++) {
        before = round == WARM_UP ? count_verbs_registrations() : before;
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            exchange_messages(side, sizes[i]);
    }
    EXPECT(before > 0);
    EXPECT_BELOW(before + ROUNDS / 2, count_verbs_registrations());
    channel_barrier(side);
}

/* ---- A peer without RDMA ---- */

/* The kernel counts sent bytes only once the peer has acknowledged them. */
static bool has_four_one_way_sockets(void)
{
    struct connection found[4];
    bool is_so = list_connections(found, COUNT_OF(found)) == COUNT_OF(found);
    for (size_t i = 0; i < COUNT_OF(found) && is_so; i++)
        is_so = is_one_way(&found[i]) && found[i].bytes > 256 * KIB;
    return is_so;
}

/* The control links are Unix sockets, so all TCP connections are UCX's. */
static void serve_rdma_and_tcp_peers(struct side *side)
{
    setenv("UCX_TLS", "rc_verbs,ud_verbs,tcp", 1);
    setenv("UCX_NET_DEVICES", "rxe0:1,lo", 1);
    open_context(side, NULL);
    struct side peers[3];
    for (unsigned i = 0; i < COUNT_OF(peers); i++) {
        peers[i] = start_peer(side, i);
        connect_sides(&peers[i]);
        exchange_messages(&peers[i], 256 * KIB);
        EXPECT_EQUAL(i == 0 ? 1 : 2, UCX(side, "workers_made"));
        EXPECT_EQUAL(i + 1, UCX(side, "endpoints"));
    }
    EXPECT_SOON(has_four_one_way_sockets());
    for (unsigned i = 0; i < COUNT_OF(peers); i++)
        dismiss_peer(&peers[i]);
}

/* Peer 0 has only RDMA, and the others only TCP. */
static void connect_with_one_transport(struct side *side)
{
    setenv("UCX_TLS", side->number == 0 ? "rc_verbs,ud_verbs" : "tcp", 1);
    setenv("UCX_NET_DEVICES", side->number == 0 ? "rxe0:1" : "lo", 1);
    open_context(side, NULL);
    connect_sides(side);
    exchange_messages(side, 256 * KIB);
}

static __typeof__(ucp_init_version) *real_init;
static atomic_uint starts;

/* The second UCX context is the TCP sender's. The pause lets the peer's first packet arrive. */
static ucs_status_t fail_second_start(unsigned major, unsigned minor, const ucp_params_t *params,
                                      const ucp_config_t *config, ucp_context_h *context)
{
    if (starts++ == 0)
        return real_init(major, minor, params, config, context);
    sleep_ms(1000);
    return UCS_ERR_NO_MEMORY;
}

static void connect_without_tcp_sender(struct side *side)
{
    setenv("UCX_TLS", is_lead(side) ? "rc_verbs,ud_verbs,tcp" : "tcp", 1);
    setenv("UCX_NET_DEVICES", is_lead(side) ? "rxe0:1,lo" : "lo", 1);
    open_context(side, "btl=tcp,ucx");
    if (is_lead(side)) {
        real_init = (__typeof__(real_init))shim_ucx_call("ucp_init_version", (void *)fail_second_start);
        *side = start_peer(side, 0);
    }
    connect_expecting(side, "tcp");
    exchange_messages(side, SMALL);
    EXPECT(!is_lead(side) || starts == 2);
}

const struct test_case packet_cases[] = {
    {"read_only_messages_arrive", "Eager messages from read-only memory arrive, whatever UCX_ZCOPY_THRESH is.",
     send_from_read_only_memory, receive_each_size, UNCONNECTED},
    {"packets_register_nothing", "UCX makes no registration for a packet, whatever UCX_ZCOPY_THRESH is.",
     exchange_and_count_registrations, exchange_and_count_registrations, UNCONNECTED},
    {"tcp_sender_waits_for_a_tcp_peer",
     "A context with RDMA makes the TCP sender only for a peer that needs it, and its sockets carry one direction.",
     serve_rdma_and_tcp_peers, connect_with_one_transport, BARE, .settings = {"verbose=-1"}},
    {"failed_tcp_sender_falls_back", "If the TCP sender cannot be made, the next btl takes the peer.",
     connect_without_tcp_sender, connect_without_tcp_sender, BARE, .settings = {"verbose=-1", "btl_ucx_priority=70"}},
    {0},
};
