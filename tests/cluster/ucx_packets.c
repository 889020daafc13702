/* Tests of how the ucx btl sends packets. They run on loopback. */
#include "cluster.h"
#include "connections.h"
#include "ucx_shim.h"

#include <malloc.h>
#include <signal.h>
#include <ucp/api/ucp.h>

#define UCX(side, name) counter_of(side, "btl_ucx_" name)

/* ---- A full socket ---- */

/* The target is stopped while the put starts, so the socket fills and the later packets have to be retried. */
static void put_into_full_socket(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, mcax_remote_size(remote), INITIATOR_SEED);
    stop_peer(side);
    OK(mcax_put(remote, 0, buffer->data, buffer->size, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 200));
    resume_peer(side);
    OK(await(side->done));
    channel_barrier(side);
}

/* All packets come over one TCP connection, which keeps their order. So only a duplicate can arrive out of turn. */
static void expect_each_packet_once(struct side *side)
{
    struct published_region published = publish_new_region(side, 64 * MIB, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
    EXPECT_EQUAL(0, UCX(side, "reordered"));
}

/* Both sides call this. UCX's sockets then hold only a few KiB. */
static void connect_with_small_sockets(struct side *side)
{
    setenv("UCX_TCP_SNDBUF", "4k", 1);
    setenv("UCX_TCP_RCVBUF", "4k", 1);
    connect_sides(side);
}

enum { MEDIUM_SIZE = 300, MEDIUM_COUNT = 400 };

/* A send finishes when the btl has copied it, so these fit only if each is charged about its own size. */
static void send_medium_to_stopped_peer(struct side *side)
{
    connect_with_small_sockets(side);
    channel_barrier(side);
    stop_peer(side);
    for (uint64_t seed = 0; seed < MEDIUM_COUNT; seed++)
        start_send(side, TAG, MEDIUM_SIZE, seed);
    OK(await(side->done));
    EXPECT(UCX(side, "packet_bytes") >= (uint64_t)MEDIUM_COUNT * MEDIUM_SIZE);
    resume_peer(side);
    channel_barrier(side);
}

static void receive_medium(struct side *side)
{
    connect_with_small_sockets(side);
    channel_barrier(side);
    for (uint64_t seed = 0; seed < MEDIUM_COUNT; seed++)
        recv_pattern(side, TAG, MEDIUM_SIZE, seed);
    channel_barrier(side);
}

/* UCX takes the first message and copies what the socket has no room for. The second waits in the btl, uncopied. */
static void kill_peer_under_zero_copy_send(struct side *side)
{
    connect_with_small_sockets(side);
    channel_barrier(side);
    stop_peer(side);
    send_pattern(side, TAG, 200 * KIB, 1);
    start_send(side, TAG, 200 * KIB, 2);
    EXPECT(UCX(side, "packet_bytes") >= 400 * KIB);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

static void connect_and_stand_by(struct side *side)
{
    connect_with_small_sockets(side);
    channel_barrier(side);
}

/* ---- Faults that a shim causes ---- */

static __typeof__(ucp_am_send_nbx) *real_send;

enum { SWAPPED_MESSAGES = 100 };

/* Sends every second message ahead of the one before it, as two rails could. They are small, so have no header. */
static ucs_status_ptr_t send_in_swapped_pairs(ucp_ep_h ep, unsigned id, const void *header, size_t header_size,
                                              const void *data, size_t size, const ucp_request_param_t *params)
{
    static char held[KIB];
    static size_t held_size, count;
    if (count++ >= SWAPPED_MESSAGES)
        return real_send(ep, id, header, header_size, data, size, params);
    EXPECT(header_size == 0 && size <= sizeof held);
    if (count % 2 == 1) {
        memcpy(held, data, held_size = size);
        return NULL;
    }
    EXPECT(real_send(ep, id, NULL, 0, data, size, params) == NULL);
    return real_send(ep, id, NULL, 0, held, held_size, params);
}

static void send_swapped(struct side *side)
{
    real_send = shim_ucx_call("ucp_am_send_nbx", send_in_swapped_pairs);
    for (uint64_t seed = 0; seed < SWAPPED_MESSAGES; seed++)
        send_pattern(side, TAG, SMALL, seed);
    channel_barrier(side);
}

static void receive_in_order(struct side *side)
{
    for (uint64_t seed = 0; seed < SWAPPED_MESSAGES; seed++)
        recv_pattern(side, TAG, SMALL, seed);
    EXPECT_EQUAL(SWAPPED_MESSAGES / 2, UCX(side, "reordered"));
    channel_barrier(side);
}

static ucs_status_ptr_t fail_for_lack_of_memory(ucp_ep_h ep, unsigned id, const void *header, size_t header_size,
                                                const void *data, size_t size, const ucp_request_param_t *params)
{
    (void)ep, (void)id, (void)header, (void)header_size, (void)data, (void)size, (void)params;
    return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
}

static void send_without_memory(struct side *side)
{
    struct buffer *buffer = buffer_new(side, 100 * KIB, 1);
    shim_ucx_call("ucp_am_send_nbx", fail_for_lack_of_memory);
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, NULL));
    set_failure_note("the error is: %s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), "UCX is out of memory") && !strstr(mcax_last_error(), "died"));
}

/* ---- Losing a peer. The top of components/ucx/tcp_sender.c explains the fault of UCX that these guard against ---- */

enum { DEFAULT_SETTINGS, HANDSHAKE_SETTINGS };

/* The control link is a Unix socket, so all TCP connections are UCX's. */
static void expect_one_way_sockets(struct side *side)
{
    if (this_case->variant == HANDSHAKE_SETTINGS) {
        setenv("UCX_TCP_TX_SEG_SIZE", "8k", 1);
        setenv("UCX_TCP_RX_SEG_SIZE", "8k", 1);
        setenv("UCX_ZCOPY_THRESH", "1k", 1);
        setenv("UCX_RNDV_THRESH", "1k", 1);
        setenv("UCX_RESOLVE_REMOTE_EP_ID", "y", 1);
    }
    connect_sides(side);
    for (size_t size = 1; size <= LARGE; size *= 4)
        exchange_messages(side, size);
    channel_barrier(side);
    struct connection found[2];
    EXPECT_EQUAL(2, list_connections(found, 2));
    EXPECT(is_one_way(&found[0]) && is_one_way(&found[1]));
    EXPECT(found[0].bytes > 4 * MIB && found[1].bytes > 4 * MIB);
    channel_barrier(side);
}

/* The holder's socket is full when the owner loses it, so the owner closes its ep with a packet half written. */
static void own_for_holders_that_stop(struct side *side)
{
    mallopt(M_PERTURB, 0x55); /* so that a use of freed memory crashes */
    open_context(side, "peer_timeout=500ms");
    struct buffer *memory = buffer_new(side, 32 * MIB, TARGET_SEED);
    for (unsigned round = 0; round < (is_full_run() ? 20 : 1); round++) {
        struct side holder = start_peer(side, round);
        publish_region(&holder, memory->data, memory->size, MCAX_READ);
        channel_recv(&holder);
        EXPECT_SOON(counter_of(side, "peers_lost") == round + 1 && UCX(side, "endpoints") == 0);
        resume_peer(&holder);
        dismiss_peer(&holder);
    }
    mcax_peer_t peer;
    struct side next = *side;
    open_context(&next, NULL);
    OK(mcax_connect(next.mcax, mcax_address(side->mcax), &peer, NULL));
    EXPECT_SOON(list_connections(NULL, 0) == 6); /* both ends of the new control link, and of UCX's two connections */
    close_context(&next);
}

static void stop_during_get(struct side *side)
{
    open_context(side, NULL);
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, mcax_remote_size(remote), BLANK);
    channel_send(side, 0);
    OK(mcax_get(remote, 0, buffer->data, buffer->size, side->done));
    raise(SIGSTOP);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

const struct test_case packet_cases[] = {
    {"medium_packets_do_not_fill_the_window", "Hundreds of 300-byte messages can wait for room in the transport.",
     send_medium_to_stopped_peer, receive_medium, UNCONNECTED},
    {"unsent_message_fails", "A zero-copy send that still waits for room when its peer dies ends with MCAX_PEER_LOST.",
     kill_peer_under_zero_copy_send, connect_and_stand_by, UNCONNECTED},
    {"early_packets_wait_their_turn", "Packets that overtake others inside UCX are delivered in order.", send_swapped,
     receive_in_order},
    {"local_failure_is_named", "A zero-copy send that UCX has no memory for fails, and does not blame the peer.",
     send_without_memory, await_loss, .settings = {"verbose=-1"}},
    {"each_socket_carries_one_direction", "Over TCP, packets of any size leave and arrive on different sockets.",
     expect_one_way_sockets, expect_one_way_sockets, UNCONNECTED, DEFAULT_SETTINGS},
    {"settings_cannot_join_the_directions",
     "That also holds with UCX variables that ask for a handshake.",
     expect_one_way_sockets,
     expect_one_way_sockets,
     UNCONNECTED,
     HANDSHAKE_SETTINGS,
     {"verbose=-1"}},
    {"owner_outlives_holder_lost_in_get",
     "A holder stops during a get, is lost, resumes and closes. The owner frees its sockets, and takes another peer.",
     own_for_holders_that_stop, stop_during_get, BARE | FAR_PEERS, .settings = {"verbose=-1"}},
    {"retried_packets_are_sent_once", "A packet that finds the socket full is sent later, and only once.",
     put_into_full_socket, expect_each_packet_once},
    {0},
};
