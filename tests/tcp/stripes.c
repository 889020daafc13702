/* When the stripes are opened, what goes over them, and what an idle peer keeps. */
#include "stripes.h"

#include <sys/resource.h>

void open_stripes(struct side *side)
{
    for (bool is_open = false; !is_open;) {
        const uint64_t before = counter_of(side, "btl_tcp_gathered_bytes");
        exchange_messages(side, MIB);
        is_open = counter_of(side, "btl_tcp_sockets") == 1 + DEFAULT_LINKS &&
                  counter_of(side, "btl_tcp_gathered_bytes") == before + MIB;
        channel_send(side, is_open);
        is_open &= channel_recv(side) != 0;
    }
}

static void send_small_then_large(struct side *side)
{
    exchange_messages(side, SMALL);
    exchange_messages(side, 100 * KIB);
    EXPECT_EQUAL(1, counter_of(side, "btl_tcp_sockets"));
    EXPECT_EQUAL(0, counter_of(side, "btl_tcp_striped_bytes"));
    channel_barrier(side);
    open_stripes(side);
    EXPECT_SOON(counter_of(side, "btl_tcp_buffers") <= 2);
    channel_barrier(side);
}

static void use_threads(struct side *side)
{
    open_stripes(side);
    const bool has_threads = strcmp(this_configuration->name, "tcp:threads") == 0;
    for (bool is_done = false; !is_done;) {
        exchange_messages(side, LARGE);
        is_done = (counter_of(side, "btl_tcp_thread_calls") > 0) == has_threads;
        EXPECT(is_done || has_threads);
        channel_send(side, is_done);
        is_done &= channel_recv(side) != 0;
    }
}

/* ---- A process that has no descriptor left for stripes ---- */

static void exchange_without_descriptors(struct side *side)
{
    struct rlimit before, none;
    EXPECT(getrlimit(RLIMIT_NOFILE, &before) == 0);
    none = (struct rlimit){3, before.rlim_max};
    EXPECT(is_lead(side) != this_case->variant || setrlimit(RLIMIT_NOFILE, &none) == 0);
    channel_barrier(side);
    for (int i = 0; i < 3; i++)
        exchange_messages(side, LARGE);
    EXPECT_EQUAL(0, counter_of(side, "btl_tcp_striped_bytes"));
    channel_barrier(side);
    EXPECT(setrlimit(RLIMIT_NOFILE, &before) == 0);
}

/* ---- Messages of medium size that come faster than the primary takes them ---- */

enum { MEDIUM = 60000 };

/* The receiver is stopped, so the last of the completed sends are still in the btl when the sender disconnects. */
static void fill_stripes_and_disconnect(struct side *side)
{
    open_stripes(side);
    const uint64_t before = counter_of(side, "btl_tcp_striped_bytes");
    stop_peer(side);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    uint64_t completed = 0;
    for (;; completed++) {
        fill(buffer, completed);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
        if (mcax_wait(side->done, 10 * MOMENT_MS) != MCAX_OK)
            break;
    }
    EXPECT(counter_of(side, "btl_tcp_striped_bytes") > before);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    resume_peer(side);
    channel_send(side, completed);
    channel_recv(side);
}

static void receive_completed(struct side *side)
{
    open_stripes(side);
    const uint64_t completed = channel_recv(side);
    for (uint64_t i = 0; i < completed; i++)
        recv_pattern(side, TAG, MEDIUM, i);
    channel_send(side, 0);
}

const struct test_case stripe_cases[] = {
    {"stripes_open_when_bulk_flows",
     "A peer has one data connection until a large transfer begins, and keeps no buffer once it is idle.",
     send_small_then_large, send_small_then_large, FIRST_ONLY},
    {"threads_share_the_socket_calls", "The btl's own threads make socket calls if btl_tcp_threads allows them.",
     use_threads, use_threads, THREADED},
    {"dialler_without_descriptors_goes_on", "Large messages arrive where the dialling side cannot open a stripe.",
     exchange_without_descriptors, exchange_without_descriptors, FIRST_ONLY, .variant = true,
     .settings = {"verbose=-1"}},
    {"listener_without_descriptors_goes_on", "Large messages arrive where the listening side cannot accept a stripe.",
     exchange_without_descriptors, exchange_without_descriptors, FIRST_ONLY, .variant = false,
     .settings = {"verbose=-1"}},
    {"backlog_is_striped_and_outlasts_disconnect",
     "Messages that the primary cannot take go over the stripes, and arrive in order even after a disconnect.",
     fill_stripes_and_disconnect, receive_completed, THREADED, .settings = {"eager_budget=1g"}},
    {0},
};
