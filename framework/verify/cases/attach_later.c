/* mcax_attach_later: a remote that can be used before its attach, or even its connection, has begun. */
#include "../harness.h"

enum { TAG = 1, SIZE = 200000, THREADS = 4 };

/* ---- Operations that wait for the attach ---- */

/* The data region is SIZE bytes. The second region is two words of host memory. */
static void own_data_and_words(struct side *side)
{
    struct published_region data = publish_new_region(side, SIZE, READ_WRITE);
    uint64_t *words = (uint64_t *)buffer_of(side, host_kind(side), 16, BLANK)->data;
    words[0] = 7;
    words[1] = 0;
    mcax_region_t *region = publish_region(side, words, 16, READ_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(data.region, patience_ms()));
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(part_has_pattern(data.buffer, 0, SIZE / 2, TARGET_SEED, 0));
    EXPECT(part_has_pattern(data.buffer, SIZE / 2, SIZE / 2, INITIATOR_SEED, SIZE / 2));
    EXPECT(words[0] == 8 && words[1] == 3);
}

/* Reads the first half of the data and writes the second, a quarter with each kind of call. */
static void start_before_attach(struct side *side)
{
    enum { QUARTER = SIZE / 4 };
    mcax_remote_t *data = attach_published_later(side), *words = attach_published_later(side);
    struct range_set local = range_set_new(side, &(size_t){SIZE}, 1, ONE_KIND, INITIATOR_SEED, 0);
    char *base = local.buffers[0]->data;
    mcax_span_t span = {QUARTER, QUARTER, QUARTER};
    uint64_t old = 0;
    stop_peer(side);

    OK(mcax_get(data, 0, base, QUARTER, side->done));
    OK(mcax_read(&(mcax_batch_t){local.region, data, &span, 1}, 1, side->done));
    span = (mcax_span_t){2 * QUARTER, 2 * QUARTER, QUARTER};
    OK(mcax_putv(data, base, &span, 1, side->done));
    span = (mcax_span_t){0};
    OK(mcax_put(data, 3 * QUARTER, base + 3 * QUARTER, QUARTER, side->done));
    OK(mcax_atomic(words, 0, 8, MCAX_ADD, 1, &old, side->done));
    OK(mcax_put_signal(words, 0, NULL, 0, 8, MCAX_ADD, 3, side->done));
    mcax_detach(words);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_TEXT("", mcax_remote_path(data));

    resume_peer(side);
    OK(await(side->done));
    EXPECT_TEXT(expected_path(side), mcax_remote_path(data));
    EXPECT(old == 7 && part_has_pattern(local.buffers[0], 0, SIZE / 2, TARGET_SEED, 0));
    range_set_free(&local);
    channel_barrier(side);
}

static mcax_remote_t *shared_remote;

static void get_once(struct side *side)
{
    struct buffer *local = buffer_new(side, mixed_size(side->thread) % SIZE, BLANK);
    OK(mcax_get(shared_remote, 0, local->data, local->size, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    buffer_free(local);
}

static void race_to_first_use(struct side *side)
{
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    for (unsigned round = 0; round < rounds(10); round++) {
        OK(mcax_attach_later(side->mcax, key, &shared_remote));
        in_threads(side, THREADS, get_once);
        mcax_detach(shared_remote);
    }
    EXPECT_SOON(counter_of(side, "remotes") == 0);
}

static void own_data(struct side *side)
{
    publish_new_region(side, SIZE, MCAX_READ);
}

/* ---- What the key alone tells ---- */

static void check_at_the_call(struct side *side)
{
    char key[MAX_TEXT], byte = 0;
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    stop_peer(side);
    struct resource_usage before = count_resources();

    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(NULL, key, &remote));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(side->mcax, NULL, &remote));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(side->mcax, key, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(side->mcax, key + 1, &remote));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(side->mcax, side->address, &remote));
    EXPECT(!remote);

    OK(mcax_attach_later(side->mcax, key, &remote));
    EXPECT_EQUAL(SIZE, mcax_remote_size(remote));
    EXPECT_EQUAL(1, mcax_remote_range_count(remote));
    EXPECT_EQUAL(SIZE, mcax_remote_range_size(remote));
    EXPECT_TEXT("", mcax_remote_path(remote));
    sleep_ms(MOMENT_MS);
    EXPECT_EQUAL(before.descriptors, count_resources().descriptors); /* a dial would have opened a socket */

    EXPECT_ERROR(side, MCAX_DENIED, mcax_get(remote, SIZE, &byte, 1, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_put(remote, 0, &byte, 1, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
    mcax_detach(remote);
    EXPECT_EQUAL(0, counter_of(side, "remotes"));
    resume_peer(side);
}

static void talk_while_connecting(struct side *side)
{
    mcax_remote_t *remote = attach_published_later(side);
    stop_peer(side);
    side->peer = mcax_remote_owner(remote);
    EXPECT(side->peer != MCAX_ANY_PEER);
    for (size_t i = 0; i < 4; i++)
        start_send(side, TAG, mixed_size(i), i);
    struct buffer *answer = start_recv(side, TAG, SMALL);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    resume_peer(side);
    OK(await(side->done));
    EXPECT(has_pattern(answer, 9));

    mcax_peer_t connected = MCAX_ANY_PEER;
    OK(mcax_connect(side->mcax, side->address, &connected, NULL));
    EXPECT(connected == side->peer && mcax_remote_owner(remote) == side->peer);
}

static void own_data_and_answer(struct side *side)
{
    mcax_message_t first;
    own_data(side);
    OK(mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &first, patience_ms()));
    side->peer = first.from;
    for (size_t i = 0; i < 4; i++)
        recv_pattern(side, TAG, mixed_size(i), i);
    send_pattern(side, TAG, SMALL, 9);
}

/* ---- An attach that fails, or that nobody waits for any more ---- */

/* The lead has sent no attach yet, so the revocation has nobody to wait for. */
static void revoke_before_first_use(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    own_data(side);
    own_data(side);
    channel_barrier(side);
    OK(mcax_deregister(published.region, 0));
    channel_barrier(side);
}

static void fail_with_the_attach(struct side *side)
{
    mcax_remote_t *revoked = attach_published_later(side), *waiting = attach_published_later(side),
                  *unused = attach_published_later(side);
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_completion_t *other = new_completion(side);
    channel_barrier(side);
    channel_barrier(side);

    stop_peer(side);
    OK(mcax_get(revoked, 0, local->data, SIZE, side->done));
    OK(mcax_put(revoked, 0, local->data, SMALL, other));
    resume_peer(side);
    EXPECT_ERROR(side, MCAX_REVOKED, await(side->done));
    EXPECT_ERROR(side, MCAX_REVOKED, await(other));
    EXPECT_ERROR(side, MCAX_REVOKED, mcax_get(revoked, 0, local->data, SMALL, NULL));

    stop_peer(side);
    OK(mcax_get(waiting, 0, local->data, SIZE, side->done));
    kill_peer(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    EXPECT_EITHER(MCAX_UNREACHABLE, MCAX_PEER_LOST, mcax_get(unused, 0, local->data, SMALL, NULL));
    EXPECT_EITHER(MCAX_UNREACHABLE, MCAX_PEER_LOST, mcax_get(unused, 0, local->data, SMALL, NULL));
    EXPECT(has_pattern(local, BLANK));

    mcax_detach(revoked);
    mcax_detach(waiting);
    mcax_detach(unused);
    EXPECT_EQUAL(0, counter_of(side, "remotes"));
}

/* No operation has begun to move data, so mcax_cancel withdraws as much as mcax_abort does. */
static void withdraw_before_attach(struct side *side)
{
    mcax_remote_t *remote = attach_published_later(side);
    struct buffer *withdrawn = buffer_new(side, SIZE, BLANK), *kept = buffer_new(side, SIZE, BLANK);
    mcax_completion_t *other = new_completion(side);
    stop_peer(side);
    OK(mcax_get(remote, 0, withdrawn->data, SIZE, side->done));
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    OK(mcax_get(remote, 0, kept->data, SIZE, other));
    OK(mcax_get(remote, 0, withdrawn->data, SIZE, side->done));
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    resume_peer(side);
    OK(await(other));
    EXPECT(has_pattern(kept, TARGET_SEED) && has_pattern(withdrawn, BLANK));
}

/* The connection is still being made, but its id is known, so it ends as any other would. */
static void disconnect_while_connecting(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_completion_t *got = new_completion(side);
    channel_recv_text(side, key);
    stop_peer(side);
    OK(mcax_attach_later(side->mcax, key, &remote));
    side->peer = mcax_remote_owner(remote);
    OK(mcax_get(remote, 0, local->data, SIZE, got));
    start_send(side, TAG, LARGE, 1);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(got));
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_get(remote, 0, local->data, SIZE, NULL));
    mcax_detach(remote);
    resume_peer(side);

    OK(mcax_attach_later(side->mcax, key, &remote));
    OK(mcax_get(remote, 0, local->data, SIZE, NULL));
    EXPECT(mcax_remote_owner(remote) != side->peer && has_pattern(local, TARGET_SEED));
}

const struct test_case attach_later_cases[] = {
    {"attach_later_holds_operations", "Every kind of operation may start before the attach, and finishes after it.",
     start_before_attach, own_data_and_words, UNCONNECTED},
    {"attach_later_is_shared_by_threads", "Several threads may make a remote's first use at once.", race_to_first_use,
     own_data, SELF | ONCE_PER_BTL | THREADED | UNCONNECTED},
    {"attach_later_sends_nothing", "The key is checked, and gives the size and the rights, without a connection.",
     check_at_the_call, own_data, FIRST_ONLY | UNCONNECTED},
    {"attach_later_names_owner_at_once", "Messages to and from a remote's owner may start before the connection is up.",
     talk_while_connecting, own_data_and_answer, ONCE_PER_BTL | UNCONNECTED},
    {"attach_later_fails_its_operations", "If the region is revoked or its owner dies, each waiting operation fails.",
     fail_with_the_attach, revoke_before_first_use, ONCE_PER_BTL},
    {"attach_later_lets_operations_withdraw",
     "Operations that wait for an attach can be cancelled or aborted, and the others go on.", withdraw_before_attach,
     own_data, ONCE_PER_BTL | UNCONNECTED},
    {"attach_later_ends_with_a_disconnect",
     "Disconnecting from an owner before the connection is up gives MCAX_PEER_LOST, and the key can be used again.",
     disconnect_while_connecting, own_data, ONCE_PER_BTL | UNCONNECTED},
    {0},
};
