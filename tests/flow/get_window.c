/* The window of unanswered gets, which bounds what an owner keeps for one initiator. The lead is the initiator. */
#include "numbered.h"

enum { WINDOW = 512, SPANS_PER_PACKET = 512, REGION_SIZE = 32 << 10 };

/* The first get sets the connection up, which needs the owner to run. */
static mcax_remote_t *attach_and_stop_owner(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    stop_peer(side);
    return remote;
}

/* ---- The bound ---- */

static void watch_queued_gets(struct side *side)
{
    uint64_t peak = 0;
    publish_new_region(side, REGION_SIZE, READ_WRITE);
    while (!channel_is_readable(side)) {
        uint64_t queued = polled_counter(side, "queued_gets");
        peak = queued > peak ? queued : peak;
    }
    channel_recv(side);
    EXPECT_BELOW(WINDOW + 1, peak);
    EXPECT_SOON(counter_of(side, "queued_gets") == 0);
}

static void post_many_gets(struct side *side)
{
    mcax_remote_t *remote = attach_and_stop_owner(side);
    struct buffer *buffer = buffer_new(side, REGION_SIZE, BLANK);
    for (size_t i = 0; i < rounds(6 * WINDOW); i++)
        OK(mcax_get(remote, 0, buffer->data, REGION_SIZE, side->done));
    resume_peer(side);
    OK(await(side->done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_send(side, 0);
}

/* The spans go through the region again and again in steps of two, so that no neighbours can be merged. */
static void post_long_getv(struct side *side)
{
    enum { COUNT = 2 * WINDOW * SPANS_PER_PACKET, SPAN = 128, PLACES = REGION_SIZE / SPAN - 1 };
    mcax_remote_t *remote = attach_and_stop_owner(side);
    struct buffer *buffer = buffer_new(side, (size_t)PLACES * SPAN, BLANK);
    mcax_span_t *spans = malloc(COUNT * sizeof *spans);
    EXPECT(spans);
    for (size_t i = 0; i < COUNT; i++)
        spans[i] = (mcax_span_t){2 * i % PLACES * SPAN, 2 * i % PLACES * SPAN, SPAN};
    OK(mcax_getv(remote, buffer->data, spans, COUNT, side->done));
    free(spans);
    resume_peer(side);
    OK(await(side->done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_send(side, 0);
}

/* ---- Gets that wait for the window ---- */

enum { GET_SIZE = 32, GETS = REGION_SIZE / GET_SIZE };
_Static_assert(GETS >= 2 * WINDOW, "half of the gets must wait");

static void post_get(mcax_remote_t *remote, struct buffer *buffer, size_t index, mcax_completion_t *done)
{
    OK(mcax_get(remote, index * GET_SIZE, buffer->data + index * GET_SIZE, GET_SIZE, done));
}

static void post_gets(mcax_remote_t *remote, struct buffer *buffer, mcax_completion_t *done)
{
    for (size_t i = 0; i < GETS; i++)
        post_get(remote, buffer, i, done);
}

static void own_small_region(struct side *side)
{
    publish_new_region(side, REGION_SIZE, READ_WRITE);
}

/* In the first round the owner is stopped. In the others, the cancel races with the answers that admit gets. */
static void cancel_waiting_gets(struct side *side)
{
    mcax_remote_t *remote = attach_and_stop_owner(side);
    mcax_completion_t *cancelled = new_completion(side);
    struct buffer *first = buffer_new(side, REGION_SIZE, BLANK), *unwanted = buffer_new(side, REGION_SIZE, BLANK),
                  *last = buffer_new(side, REGION_SIZE, BLANK);
    for (unsigned round = 0; round < rounds(5); round++) {
        fill(last, BLANK);
        post_gets(remote, first, side->done);
        for (size_t i = 0; i < GETS; i++) {
            post_get(remote, unwanted, i, cancelled);
            post_get(remote, last, i, side->done);
        }
        OK(mcax_cancel(cancelled));
        EXPECT_EITHER(MCAX_CANCELLED, round == 0 ? MCAX_CANCELLED : MCAX_OK, await(cancelled));
        if (round == 0)
            resume_peer(side);
        OK(await(side->done));
        EXPECT(has_pattern(first, TARGET_SEED) && has_pattern(last, TARGET_SEED));
        EXPECT(round > 0 || has_pattern(unwanted, BLANK));
    }
}

/* The gets of a second region wait behind those that will fail, and need the places that the failures free. */
static void get_during_revocation(struct side *side)
{
    mcax_remote_t *kept = attach_published(side), *revoked = attach_and_stop_owner(side);
    mcax_completion_t *failing = new_completion(side);
    struct buffer *buffer = buffer_new(side, REGION_SIZE, BLANK), *unwanted = buffer_new(side, REGION_SIZE, BLANK);
    for (size_t i = 0; i < 16 * WINDOW; i++)
        OK(mcax_get(revoked, 0, unwanted->data, REGION_SIZE, failing));
    post_gets(kept, buffer, side->done);
    channel_send(side, 0);
    resume_peer(side);
    EXPECT_EITHER(MCAX_REVOKED, MCAX_OK, await(failing)); /* the owner's progress thread might answer all first */
    OK(await(side->done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_barrier(side);
}

static void revoke_second_region(struct side *side)
{
    own_small_region(side);
    mcax_region_t *region = publish_new_region(side, REGION_SIZE, READ_WRITE).region;
    channel_recv(side);
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
    EXPECT_SOON(counter_of(side, "queued_gets") == 0);
}

static void get_during_death(struct side *side)
{
    mcax_remote_t *remote = attach_and_stop_owner(side);
    struct buffer *buffer = buffer_new(side, REGION_SIZE, BLANK);
    post_gets(remote, buffer, side->done);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT(has_pattern(buffer, BLANK));
    mcax_detach(remote);
    EXPECT_SOON(counter_of(side, "remotes") == 0);
}

const struct test_case get_window_cases[] = {
    {"many_gets_stay_within_window", "However many gets are posted, the owner queues no more than the window.",
     post_many_gets, watch_queued_gets, THREADED},
    {"long_getv_stays_within_window", "However many spans a getv has, the owner queues no more than the window.",
     post_long_getv, watch_queued_gets},
    {"cancelled_gets_strand_no_others", "Cancelling gets that wait for the window lets the others finish.",
     cancel_waiting_gets, own_small_region, THREADED},
    {"revocation_frees_the_window",
     "A revocation ends the gets that wait for the window, and those of other regions finish.", get_during_revocation,
     revoke_second_region, THREADED},
    {"owner_dies_while_gets_wait", "The owner's death fails the gets that wait for the window.", get_during_death,
     own_small_region, .settings = {"verbose=-1"}},
    {0},
};
