/* Connections: making them, simultaneous and failed connects, reconnecting and disconnecting. */
#include "../harness.h"

#include <stdio.h>
#include <unistd.h>

enum { TAG = 1, SENDS = 100, SHORT_TIMEOUT_MS = 100 };
enum { CLOSED, KILLED };   /* variants of connect_to_stale_address */
enum { RUNNING, STOPPED }; /* variants of disconnect_amid_sends */

static mcax_peer_t connect_to(struct side *side, const char *address)
{
    mcax_peer_t peer = MCAX_ANY_PEER;
    OK(mcax_connect(side->mcax, address, &peer, NULL));
    EXPECT(peer != MCAX_ANY_PEER);
    return peer;
}

static void connect_again(struct side *side)
{
    mcax_peer_t later = MCAX_ANY_PEER;
    EXPECT(is_one_word(side->address));
    EXPECT_EQUAL(side->peer, connect_to(side, side->address));
    OK(mcax_connect(side->mcax, side->address, &later, side->done));
    OK(await(side->done));
    EXPECT_EQUAL(side->peer, later);
    channel_barrier(side);
}

/*
 * Both sides run this, and take turns to disconnect. Each connection leaves an unexpected message queued, which a
 * receive on the next connection must not match.
 */
static void lose_and_reconnect(struct side *side)
{
    mcax_peer_t ids[6];
    for (unsigned round = 0; round < COUNT_OF(ids); round++) {
        set_failure_note("connection %u", round);
        ids[round] = side->peer;
        for (unsigned earlier = 0; earlier < round; earlier++) {
            EXPECT(ids[earlier] != side->peer && mcax_peer_transport(side->mcax, ids[earlier]) == NULL);
            EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_send(side->mcax, ids[earlier], TAG, NULL, 0, NULL));
            OK(mcax_disconnect(side->mcax, ids[earlier]));
        }
        send_pattern(side, TAG, SMALL, round);
        send_pattern(side, TAG, SMALL, BLANK);
        recv_pattern(side, TAG, SMALL, round);
        await_arrival(side, TAG);
        channel_barrier(side);
        if ((side->pid != 0) == (round % 2 == 0))
            OK(mcax_disconnect(side->mcax, side->peer));
        await_loss(side);
        connect_sides(side);
    }
}

static void reconnect_without_pause(struct side *side)
{
    for (unsigned round = 0; round < rounds(30); round++) {
        set_failure_note("round %u", round);
        side->peer = connect_to(side, side->address);
        send_pattern(side, TAG + round, SMALL, round);
        OK(mcax_disconnect(side->mcax, side->peer));
    }
}

static void receive_from_each_connection(struct side *side)
{
    for (unsigned round = 0; round < rounds(30); round++) {
        set_failure_note("round %u", round);
        mcax_message_t message;
        OK(mcax_probe(side->mcax, MCAX_ANY_PEER, TAG + round, &message, patience_ms()));
        EXPECT(message.from != side->peer);
        side->peer = message.from;
        recv_pattern(side, TAG + round, SMALL, round);
    }
}

static void connect_at_once(struct side *side)
{
    for (unsigned round = 0; round < rounds(40); round++) {
        set_failure_note("round %u", round);
        channel_barrier(side);
        side->peer = connect_to(side, side->address);
        exchange_messages(side, SMALL);
        EXPECT_EQUAL(side->peer, connect_to(side, side->address));
        channel_barrier(side);
        OK(mcax_disconnect(side->mcax, side->peer));
    }
}

static void connect_to_itself(struct side *side)
{
    side->peer = connect_to(side, mcax_address(side->mcax));
    mcax_peer_t first = side->peer;
    exchange_messages(side, LARGE);
    OK(mcax_disconnect(side->mcax, first));
    EXPECT(mcax_peer_transport(side->mcax, first) == NULL);

    side->peer = connect_to(side, mcax_address(side->mcax));
    EXPECT(side->peer != first);
    exchange_messages(side, SMALL);
}

static void connect_within_process(struct side *side)
{
    struct side other = *side;
    open_context(&other, NULL);
    EXPECT(strcmp(mcax_address(side->mcax), mcax_address(other.mcax)) != 0);
    side->peer = connect_to(side, mcax_address(other.mcax));
    other.peer = connect_to(&other, mcax_address(side->mcax));
    start_send(side, TAG, LARGE, 1);
    recv_pattern(&other, TAG, LARGE, 1);
    OK(await(side->done));
    close_context(&other);
    await_loss(side);
}

/* The address must stay unreachable even after a new peer has started. */
static void connect_to_stale_address(struct side *side)
{
    if (this_case->variant == KILLED)
        kill_peer(side);
    else
        dismiss_peer(side);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT_STATUS(MCAX_UNREACHABLE,
                  final_status(mcax_connect(side->mcax, side->address, &side->peer, side->done), side->done));

    struct side successor = start_peer(side, 1);
    connect_to(side, successor.address);
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    dismiss_peer(&successor);
}

static void give_up_on_stopped_peer(struct side *side)
{
    struct side impatient = *side;
    char setting[32];
    snprintf(setting, sizeof setting, "connect_timeout=%dms", SHORT_TIMEOUT_MS);
    open_context(&impatient, setting);
    stop_peer(side);
    int64_t start = now_ms();
    OK(mcax_connect(impatient.mcax, side->address, &impatient.peer, impatient.done));
    EXPECT_ERROR(&impatient, MCAX_UNREACHABLE, await(impatient.done));
    EXPECT(strstr(mcax_last_error(), "connect_timeout"));
    EXPECT(now_ms() - start >= SHORT_TIMEOUT_MS);
    close_context(&impatient);

    resume_peer(side);
    connect_to(side, side->address);
}

static void serve_others_while_connecting(struct side *side)
{
    mcax_completion_t *connected = new_completion(side);
    stop_peer(side);
    OK(mcax_connect(side->mcax, side->address, &side->peer, connected));

    struct side other = start_peer(side, 1);
    connect_sides(&other);
    exchange_messages(&other, LARGE);
    dismiss_peer(&other);

    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(connected, 0));
    resume_peer(side);
    OK(await(connected));
    EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));
}

/* Peer 0 is the one that the lead stops, and does nothing. */
static void exchange_unless_first(struct side *side)
{
    if (side->number == 0)
        return;
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_to_dying_peer(struct side *side)
{
    stop_peer(side);
    OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    kill_peer(side);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, await(side->done));
}

static void connect_through_folder(struct side *side)
{
    char setting[] = "link_socket_dir=/tmp/mcax-behaviour-XXXXXX", *folder = strchr(setting, '=') + 1;
    EXPECT(mkdtemp(folder));
    open_context(side, setting);
    *side = start_peer(side, 0);
    channel_send_text(side, setting);
    connect_sides(side);
    exchange_messages(side, LARGE);
    EXPECT(rmdir(folder) != 0); /* it still contains the sockets */

    dismiss_peer(side);
    close_context(side);
    EXPECT(rmdir(folder) == 0);
    mcax_t *mcax = NULL;
    EXPECT(mcax_open((const char *[]){setting, NULL}, &mcax) != MCAX_OK);
    EXPECT(strstr(mcax_last_error(), "link_socket_dir"));
}

static void listen_in_folder(struct side *side)
{
    char setting[MAX_TEXT];
    channel_recv_text(side, setting);
    open_context(side, setting);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

/* Each send has its own tag and completion, so the lead can tell the peer which ones completed and must arrive. */
static void disconnect_amid_sends(struct side *side)
{
    struct side senders[SENDS];
    if (this_case->variant == STOPPED)
        stop_peer(side);
    send_pattern(side, SENDS, SMALL, SENDS);
    for (unsigned i = 0; i < SENDS; i++) {
        senders[i] = *side;
        senders[i].done = new_completion(side);
        start_send(&senders[i], i, mixed_size(i), i);
    }
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT(mcax_peer_transport(side->mcax, side->peer) == NULL);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    resume_peer(side);

    for (unsigned i = 0; i < SENDS; i++)
        if (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, await(senders[i].done)) == MCAX_OK)
            channel_send(side, i);
    channel_send(side, SENDS);
}

static void receive_completed_sends(struct side *side)
{
    await_loss(side);
    for (uint64_t i; (i = channel_recv(side)) < SENDS;) {
        set_failure_note("message %u", (unsigned)i);
        recv_pattern(side, i, mixed_size(i), i);
    }
    recv_pattern(side, SENDS, SMALL, SENDS);
}

/* Each round can leave the lead an incoming connection that has sent its hello and then been closed. */
static void connect_and_cancel(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        close_context(side);
        open_context(side, NULL);
        exchange_addresses(side);
        OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
        OK(mcax_cancel(side->done));
        channel_send(side, round);
        EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
        channel_barrier(side);
    }
}

/* Connects after the peer has cancelled its own connect in even rounds, and at the same time in odd ones. */
static void connect_across_cancelled_connect(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        exchange_addresses(side);
        if (round % 2 == 0)
            channel_recv(side);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        if (round % 2 == 1)
            channel_recv(side);
        channel_barrier(side);
    }
}

const struct test_case connect_cases[] = {
    /* A dial is an outgoing connection attempt. */
    {"connect_survives_cancelled_dial",
     "A connect succeeds although the other side starts and cancels its own at the same time.",
     connect_across_cancelled_connect, connect_and_cancel, UNCONNECTED | ONCE_PER_BTL},
    {"connecting_again_gives_same_id", "A connection has one id while it lives, whichever side made it.", connect_again,
     connect_again, SELF | ONCE_PER_BTL},
    {"connecting_after_loss_gives_new_id",
     "A new connection has a new id, and gets no message from an earlier connection.", lose_and_reconnect,
     lose_and_reconnect, ONCE_PER_BTL},
    {"reconnecting_needs_no_pause", "A connect may follow a disconnect at once, and the other side needs no call.",
     reconnect_without_pause, receive_from_each_connection, ONCE_PER_BTL | UNCONNECTED},
    {"both_sides_connect_at_once", "Simultaneous connects from both sides make one connection.", connect_at_once,
     connect_at_once, ONCE_PER_BTL | UNCONNECTED},
    {"context_connects_to_itself", "A context may connect to itself, disconnect, and connect again.", connect_to_itself,
     .flags = ONCE_PER_BTL},
    {"contexts_of_one_process_connect", "Two contexts in one process are peers like any others.",
     .lead = connect_within_process},
    {"address_of_closed_context_is_unreachable",
     "A closed context's address gives MCAX_UNREACHABLE and an error message.", connect_to_stale_address, stand_by,
     ONCE_PER_BTL | UNCONNECTED, CLOSED},
    {"address_of_killed_process_is_unreachable",
     "A dead process's address gives MCAX_UNREACHABLE and an error message.", connect_to_stale_address, stand_by,
     ONCE_PER_BTL | UNCONNECTED, KILLED},
    {"connect_times_out", "A peer that never answers is MCAX_UNREACHABLE after connect_timeout, and no sooner.",
     give_up_on_stopped_peer, stand_by, ONCE_PER_BTL | UNCONNECTED},
    {"slow_connect_holds_nothing_up", "Other peers are served while one does not answer a connect.",
     serve_others_while_connecting, exchange_unless_first, ONCE_PER_BTL | UNCONNECTED,
     .settings = {"connect_timeout=10min"}},
    {"connect_fails_when_peer_dies", "A connect to a peer that dies does not wait for connect_timeout.",
     connect_to_dying_peer, stand_by, ONCE_PER_BTL | UNCONNECTED, .settings = {"connect_timeout=10min"}},
    {"sockets_can_live_in_a_folder",
     "Sockets stay in link_socket_dir until their contexts close, and that folder must exist.", connect_through_folder,
     listen_in_folder, ONCE_PER_BTL | BARE},
    {"disconnect_delivers_completed_sends", "After mcax_disconnect a send has either failed or is delivered.",
     disconnect_amid_sends, receive_completed_sends, .variant = RUNNING},
    {"disconnect_does_not_wait",
     "mcax_disconnect returns while the peer is stopped, and completed sends are still delivered.",
     disconnect_amid_sends, receive_completed_sends, .variant = STOPPED},
    {0},
};
