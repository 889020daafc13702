/*
 * Lost peers: those that are killed, exit, close their context or disconnect. Also peers that are only stopped, as in a
 * debugger, which must not be reported as lost.
 */
#include "../harness.h"

#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 1, UNUSED_TAG, UNRECEIVED_TAG, LAST_TAG, BACKLOG = 1000, DETECTION_MS = 100 };
enum ending { KILLED, EXITED, CLOSED, DISCONNECTED };

/* ---- The four ways to lose a peer; the case's variant selects one ---- */

static bool is_death(void)
{
    return this_case->variant == KILLED || this_case->variant == EXITED;
}

/* Runs in the lead. Kills the peer, or tells end_when_told to exit, close or disconnect. */
static void end_peer(struct side *side)
{
    if (this_case->variant == KILLED) {
        kill_peer(side);
        return;
    }
    channel_send(side, 0);
    if (this_case->variant == EXITED) {
        int status = -1;
        EXPECT(waitpid(side->pid, &status, 0) == side->pid && status == 0);
        close(side->channel);
        side->pid = 0;
    }
}

static void end_when_told(struct side *side)
{
    channel_recv(side);
    if (this_case->variant == EXITED)
        exit(EXIT_SUCCESS);
    if (this_case->variant == CLOSED)
        close_context(side);
    else
        OK(mcax_disconnect(side->mcax, side->peer));
}

static void own_region_until_told(struct side *side)
{
    own_region(side);
    end_when_told(side);
}

/* ---- Operations fail ---- */

/* Each thread blocks in a different call, with no timeout. */
static void block_until_loss(struct side *side)
{
    mcax_message_t message;
    switch (side->thread) {
    case 0:
        EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, UNUSED_TAG, NULL, 0, NULL, NULL));
        break;
    case 1:
        EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_probe(side->mcax, side->peer, UNUSED_TAG, &message, MCAX_FOREVER));
        break;
    default:
        OK(mcax_recv(side->mcax, side->peer, UNUSED_TAG, NULL, 0, NULL, side->done));
        EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_wait(side->done, MCAX_FOREVER));
    }
}

/* An emulated machine sets MCAX_TEST_SLOWDOWN to how many times slower it is than a real one. */
static int64_t detection_ms(void)
{
    const char *slowdown = getenv("MCAX_TEST_SLOWDOWN");
    return DETECTION_MS * (slowdown ? strtoll(slowdown, NULL, 10) : 1);
}

/* In a full run, this also checks that a kill is detected in that time. */
static void fail_unfinished_operations(struct side *side)
{
    struct side sender = *side;
    sender.done = new_completion(side);
    struct buffer *unfilled = start_recv(side, TAG, LARGE);
    start_send(&sender, UNRECEIVED_TAG, LARGE, 1);
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, sender.done));
    struct threads sleepers;
    start_threads(&sleepers, side, 3, block_until_loss);
    sleep_ms(3 * MOMENT_MS);

    int64_t start = now_ms();
    end_peer(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(sender.done));
    join_threads(&sleepers);
    EXPECT_BELOW(is_full_run() && this_case->variant == KILLED ? detection_ms() : patience_ms(), now_ms() - start);
    EXPECT(has_pattern(unfilled, BLANK));
}

/* A target that closes its context also revokes its regions, so MCAX_REVOKED is right too in that variant. */
static void expect_target_gone(mcax_status_t status)
{
    EXPECT_EITHER(MCAX_PEER_LOST, this_case->variant == CLOSED ? MCAX_REVOKED : MCAX_PEER_LOST, status);
}

static void fail_new_operations(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    end_peer(side);
    await_loss(side);

    for (size_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
        set_failure_note("size %zu", size);
        const mcax_span_t span = {0, 0, size};
        EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, buffer->data, size, NULL));
        EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, buffer->data, size, NULL, NULL));
        expect_target_gone(mcax_put(remote, 0, buffer->data, size, NULL));
        expect_target_gone(mcax_get(remote, 0, buffer->data, size, NULL));
        expect_target_gone(final_status(mcax_putv(remote, buffer->data, &span, 1, side->done), side->done));
        expect_target_gone(final_status(mcax_getv(remote, buffer->data, &span, 1, side->done), side->done));
    }
    mcax_message_t message;
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_probe(side->mcax, side->peer, TAG, &message, 0));
    EXPECT_STATUS(MCAX_PEER_LOST,
                  final_status(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done), side->done));
    expect_target_gone(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
    expect_target_gone(mcax_compare_swap(remote, 0, 8, 0, 1, NULL, NULL));
    EXPECT(has_pattern(buffer, BLANK));
    EXPECT_EQUAL(side->peer, mcax_remote_owner(remote));
    mcax_detach(remote);
}

/*
 * On a direct path, the get, put and atomic can succeed while the target is stopped. The attach always needs its reply.
 */
static void kill_stopped_target(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = attach_published(side), *unattached = NULL;
    channel_recv_text(side, key);
    struct buffer *read = buffer_new(side, LARGE, BLANK), *written = buffer_new(side, LARGE, TARGET_SEED);
    mcax_completion_t *got = new_completion(side), *attached = new_completion(side);
    stop_peer(side);
    OK(mcax_get(remote, 0, read->data, LARGE, got));
    OK(mcax_put(remote, 0, written->data, LARGE, side->done));
    if (side->memory != &gpu_memory)
        OK(mcax_atomic(remote, 0, 8, MCAX_OR, 0, NULL, side->done));
    OK(mcax_attach(side->mcax, key, &unattached, attached));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(attached, MOMENT_MS));

    kill_peer(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(attached));
    EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, await(side->done));
    if (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, await(got)) == MCAX_OK)
        EXPECT(has_pattern(read, TARGET_SEED));
}

static void own_two_regions(struct side *side)
{
    own_region(side);
    publish_new_region(side, SMALL, READ_WRITE);
}

static void read_until_loss(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    mcax_status_t status = MCAX_OK;
    for (unsigned round = 0; status == MCAX_OK; round++) {
        fill(buffer, BLANK);
        status = mcax_get(remote, 0, buffer->data, LARGE, side->done);
        if (round == 1)
            kill_peer(side);
        status = EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, final_status(status, side->done));
        EXPECT(status == MCAX_OK ? has_pattern(buffer, TARGET_SEED) : round > 0);
    }
}

/* ---- Messages that were sent before the loss ---- */

static void send_backlog_and_end(struct side *side)
{
    for (unsigned i = 0; i < BACKLOG; i++)
        send_pattern(side, TAG, SMALL, i);
    send_pattern(side, LAST_TAG, 0, 0);
    end_when_told(side);
}

/* A peer that dies may lose messages that are still in transit, so in those variants wait for the last one first. */
static void end_peer_after_backlog(struct side *side)
{
    if (is_death())
        await_arrival(side, LAST_TAG);
    end_peer(side);
}

static void receive_backlog(struct side *side)
{
    end_peer_after_backlog(side);
    await_loss(side);
    await_arrival(side, TAG);
    for (unsigned i = 0; i < BACKLOG; i++)
        recv_pattern(side, TAG, SMALL, i);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    recv_pattern(side, LAST_TAG, 0, 0);
}

struct callback_counts {
    mcax_peer_t peer;
    unsigned messages, losses;
};

static void count_message(void *arg, const mcax_message_t *message, const void *data)
{
    struct callback_counts *counts = arg;
    EXPECT_EQUAL(0, counts->losses);
    EXPECT(message->size == SMALL && host_has_pattern(data, SMALL, counts->messages));
    counts->messages++;
}

static void count_loss(void *arg, mcax_peer_t peer)
{
    struct callback_counts *counts = arg;
    EXPECT_EQUAL(counts->peer, peer);
    counts->losses++;
}

static void expect_callbacks_then_loss(struct side *side)
{
    struct callback_counts counts = {.peer = side->peer};
    OK(mcax_on_peer_lost(side->mcax, count_loss, &counts));
    OK(mcax_on_message(side->mcax, TAG, count_message, &counts));
    end_peer_after_backlog(side);
    await_loss(side);
    EXPECT_EQUAL(0, counts.messages + counts.losses);

    while (counts.losses == 0)
        OK(mcax_progress(side->mcax, patience_ms()));
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MOMENT_MS));
    EXPECT_EQUAL(BACKLOG, counts.messages);
    EXPECT_EQUAL(1, counts.losses);
}

static void send_until_killed(struct side *side)
{
    for (size_t i = 0; i < BACKLOG / 5; i++)
        start_send(side, TAG, mixed_size(i), i);
    channel_barrier(side);
    channel_recv(side);
}

/*
 * Kills the peer when its later eager messages have arrived, but it still has the data of earlier rendezvous messages.
 * The receives must succeed in order up to some message, and fail from there on.
 */
static void receive_until_gap(struct side *side)
{
    size_t index = 0;
    channel_barrier(side);
    for (; index < 4 + side->number; index++)
        recv_pattern(side, TAG, mixed_size(index), index);
    kill_peer(side);

    for (mcax_status_t status = MCAX_OK; status == MCAX_OK; index++) {
        set_failure_note("message %zu", index);
        struct buffer *buffer = buffer_new(side, mixed_size(index), BLANK);
        mcax_message_t message;
        status = EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST,
                               mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, &message, NULL));
        EXPECT(status != MCAX_OK || (message.size == buffer->size && has_pattern(buffer, index)));
        buffer_free(buffer);
    }
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
}

static void kill_sending_peers(struct side *side)
{
    receive_until_gap(side);
    for (unsigned number = 1; number < rounds(3); number++) {
        struct side next = start_peer(side, number);
        receive_until_gap(&next);
    }
}

/* ---- MCAX_ANY_PEER ---- */

static void outlive_peer_with_wildcard(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    mcax_message_t message, probed;
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, buffer->data, LARGE, &message, side->done));
    kill_peer(side);
    await_loss(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &probed, 0));

    *side = start_peer(side, 1);
    OK(await(side->done));
    EXPECT(message.from == side->peer && has_pattern(buffer, 1));
}

/* Peer 0 is the one that the lead kills, and sends nothing. */
static void send_unless_first(struct side *side)
{
    if (side->number > 0)
        send_pattern(side, TAG, LARGE, 1);
}

static void match_wildcard_with_dying_peer(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    await_arrival(side, TAG);
    stop_peer(side);
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, buffer->data, LARGE, NULL, side->done));
    kill_peer(side);
    if (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, await(side->done)) == MCAX_OK)
        EXPECT(has_pattern(buffer, 1));
}

static void start_large_send(struct side *side)
{
    start_send(side, TAG, LARGE, 1);
}

/* ---- Stopped peers ---- */

static void wait_for_stopped_peer(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *read = buffer_new(side, LARGE, BLANK), *reply = start_recv(side, TAG, LARGE);
    stop_peer(side);
    for (unsigned i = 0; i < BACKLOG; i++)
        start_send(side, TAG, SMALL, i);
    OK(mcax_get(remote, 0, read->data, LARGE, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 200));
    EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));

    resume_peer(side);
    OK(await(side->done));
    EXPECT(has_pattern(read, TARGET_SEED) && has_pattern(reply, 1));
}

static void reply_to_backlog(struct side *side)
{
    own_region(side);
    for (unsigned i = 0; i < BACKLOG; i++)
        recv_pattern(side, TAG, SMALL, i);
    send_pattern(side, TAG, LARGE, 1);
}

/* Makes four cases from one pair of functions: one for each way to lose a peer. */
/* clang-format off */
#define FOR_EACH_ENDING(name, description, lead, peer, flags)            \
    {name "_after_kill", description, lead, peer, flags, KILLED},        \
    {name "_after_exit", description, lead, peer, ONCE_PER_BTL, EXITED},     \
    {name "_after_close", description, lead, peer, flags, CLOSED},       \
    {name "_after_disconnect", description, lead, peer, flags, DISCONNECTED}
/* clang-format on */

const struct test_case loss_cases[] = {
    FOR_EACH_ENDING("unfinished_operations_fail", "Every wait on a lost peer gives MCAX_PEER_LOST, in every thread.",
                    fail_unfinished_operations, end_when_told, THREADED),
    FOR_EACH_ENDING("new_operations_fail", "Every new operation with a lost peer fails, and moves no byte.",
                    fail_new_operations, own_region_until_told, 0),
    FOR_EACH_ENDING("messages_are_received", "What a lost peer had delivered is still received, in order.",
                    receive_backlog, send_backlog_and_end, ONCE_PER_BTL),
    FOR_EACH_ENDING("loss_is_reported", "The lost-peer callback runs once, after the last message's callback.",
                    expect_callbacks_then_loss, send_backlog_and_end, ONCE_PER_BTL),
    {"one_sided_work_ends_with_its_owner",
     "Unfinished attaches, puts, gets and atomics end when their target is killed.", kill_stopped_target,
     own_two_regions},
    {"get_from_dying_owner_is_right_or_fails",
     "A get from a target that is being killed returns the right bytes, or fails.", read_until_loss, own_region},
    {"death_leaves_no_gap", "A dead peer's last messages may be missing, never earlier ones.", kill_sending_peers,
     send_until_killed, KILLS_MID_TRANSFER},
    {"wildcard_outlives_lost_peer", "An unmatched receive from MCAX_ANY_PEER keeps waiting after a peer is lost.",
     outlive_peer_with_wildcard, send_unless_first, ONCE_PER_BTL},
    {"wildcard_ends_with_its_message",
     "A receive from MCAX_ANY_PEER ends when the sender of the message that it matched dies.",
     match_wildcard_with_dying_peer, start_large_send},
    {"stopped_peer_is_slow_not_lost",
     "A stopped peer on this machine is not lost after peer_timeout, and its operations finish when it resumes.",
     wait_for_stopped_peer, reply_to_backlog, ONE_MACHINE, .settings = {"peer_timeout=50ms"}},
    {0},
};
