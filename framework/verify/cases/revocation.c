/* mcax_deregister: after MCAX_OK, no peer reads or writes another byte. */
#include "../harness.h"

enum { REGION_SIZE = 2 * MIB + 8, PEERS = 3 };

/* On the other paths the owner moves every byte itself, and so can revoke alone. */
static bool is_direct(const struct side *side)
{
    const char *method = strchr(expected_path(side), ':') + 1;
    return strcmp(method, "copy") != 0 && strcmp(method, "messages") != 0 && strcmp(method, "staged") != 0;
}

/* Gives the pages to their next user, who expects to find BLANK in them. */
static void revoke_and_reuse(struct offer offer)
{
    OK(mcax_deregister(offer.region, patience_ms()));
    fill(offer.buffer, BLANK);
}

/* ---- A holder at rest ---- */

static void use_after_revocation(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL, *refused = NULL;
    struct buffer *local = buffer_new(side, REGION_SIZE, HOLDERS);
    hear_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    read_and_write(side, remote);
    meet(side);
    meet(side);

    for (size_t size = 8; size <= REGION_SIZE; size *= 8) {
        note("%zu bytes", size);
        const mcax_span_t spans[] = {{0, 8, size}, {size, 0, 8}};
        EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_put(remote, 0, local->data, size, NULL));
        EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_get(remote, 0, local->data, size, NULL));
        EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_putv(remote, local->data, spans, COUNT_OF(spans), NULL));
        EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_getv(remote, local->data, spans, COUNT_OF(spans), NULL));
        EXPECT_STATUS(MCAX_REVOKED, outcome(mcax_put(remote, 0, local->data, size, side->done), side->done));
    }
    uint64_t old = 7;
    EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, &old, NULL));
    EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_compare_swap(remote, 0, 4, 0, 1, &old, NULL));
    EXPECT_REFUSAL(side, MCAX_REVOKED, mcax_attach(side->mcax, key, &refused, NULL));
    EXPECT(old == 7 && !refused && holds(local, HOLDERS));

    EXPECT_EQUAL(REGION_SIZE, mcax_remote_size(remote));
    EXPECT_EQUAL(side->peer, mcax_remote_owner(remote));
    mcax_detach(remote);
    exchange_messages(side, SMALL);
}

static void revoke_from_idle_holder(struct side *side)
{
    struct offer offer = offer_region(side, REGION_SIZE, READ_WRITE);
    meet(side);
    revoke_and_reuse(offer);
    meet(side);
    exchange_messages(side, SMALL);
    EXPECT(holds(offer.buffer, BLANK));
}

static void revoke_from_each_other(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        struct offer offer = offer_region(side, SMALL, READ_WRITE);
        mcax_remote_t *remote = attach_offer(side);
        meet(side);
        revoke_and_reuse(offer);
        meet(side);
        EXPECT_STATUS(MCAX_REVOKED, mcax_get(remote, 0, offer.buffer->data, SMALL, NULL));
        mcax_detach(remote);
    }
}

static void attach_during_revocation(struct side *side)
{
    struct buffer *local = buffer_new(side, SMALL, HOLDERS);
    for (unsigned round = 0; round < rounds(100); round++) {
        char key[MAX_TEXT];
        mcax_remote_t *remote = NULL;
        hear_text(side, key);
        mcax_status_t started = mcax_attach(side->mcax, key, &remote, side->done);
        tell(side, round);
        mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, outcome(started, side->done));
        meet(side);
        if (status == MCAX_OK)
            EXPECT_STATUS(MCAX_REVOKED, mcax_put(remote, 0, local->data, SMALL, NULL));
        mcax_detach(remote);
    }
}

static void revoke_during_attach(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SMALL, OWNERS);
    for (unsigned round = 0; round < rounds(100); round++) {
        mcax_region_t *region = share(side, buffer->data, SMALL, READ_WRITE);
        EXPECT_EQUAL(round, hear(side));
        OK(mcax_deregister(region, patience_ms()));
        meet(side);
    }
    EXPECT(holds(buffer, OWNERS));
}

/* ---- A holder in full flow ---- */

enum traffic { SMALL_PUTS, MEDIUM_PUTS, LARGE_PUTS, SCATTERED_PUTS, SMALL_GETS, LARGE_GETS, TRAFFIC_KINDS };

/* What the owner does before it deregisters. */
enum { REVOKE, DISCONNECT, STOP_AND_RESUME, STOP_AND_KILL, STOP_AND_DISCONNECT };

/* Each unfinished transfer of a holder has a lane of the region to itself, so that none races with another. */
enum { STREAMS = 3, BURST = 2, SPANS = 600, STRIDE = 1000, LANE = SPANS * STRIDE, FLOW_SIZE = STREAMS * BURST * LANE };

static struct {
    mcax_remote_t *remote;
    struct buffer *local; /* the region's twin */
    enum traffic traffic;
    mcax_span_t spans[STREAMS * BURST * SPANS];
    atomic_uint flowing; /* the threads that have moved bytes */
} stream;

static mcax_status_t start_in_lane(size_t lane, mcax_completion_t *done)
{
    static const size_t sizes[] = {
        [SMALL_PUTS] = 8, [MEDIUM_PUTS] = 30000, [LARGE_PUTS] = LANE, [SMALL_GETS] = 1000, [LARGE_GETS] = LANE};
    const size_t offset = lane * LANE, size = sizes[stream.traffic];
    char *base = stream.local->data;
    if (stream.traffic == SCATTERED_PUTS)
        return mcax_putv(stream.remote, base, &stream.spans[lane * SPANS], SPANS, done);
    if (stream.traffic == SMALL_GETS || stream.traffic == LARGE_GETS)
        return mcax_get(stream.remote, offset, base + offset, size, done);
    return mcax_put(stream.remote, offset, base + offset, size, done);
}

static mcax_status_t move_burst(struct side *side)
{
    for (size_t i = 0; i < BURST; i++)
        if (start_in_lane((size_t)side->thread * BURST + i, side->done) != MCAX_OK)
            break;
    return await(side->done);
}

static void flow_until_refused(struct side *side)
{
    OK(move_burst(side));
    if (++stream.flowing == STREAMS)
        tell(side, stream.traffic);

    mcax_status_t status;
    while ((status = move_burst(side)) == MCAX_OK)
        continue;
    bool is_cut_off = this_case->variant == DISCONNECT || this_case->variant == STOP_AND_DISCONNECT;
    EXPECT_EITHER(MCAX_REVOKED, is_cut_off ? MCAX_PEER_LOST : MCAX_REVOKED, status);
}

/* A peer function: streams what it is told to, region after region. Writers put OWNERS, to run beside readers. */
static void stream_on_request(struct side *side)
{
    for (uint64_t i = 0; i < COUNT_OF(stream.spans); i++)
        stream.spans[i] = (mcax_span_t){i * STRIDE, i * STRIDE, STRIDE - 100};
    stream.local = buffer_new(side, FLOW_SIZE, OWNERS);
    while ((stream.traffic = hear(side)) != TRAFFIC_KINDS) {
        note("traffic %d", (int)stream.traffic);
        stream.remote = attach_offer(side);
        stream.flowing = 0;
        in_threads(side, STREAMS, flow_until_refused);
        EXPECT(holds(stream.local, OWNERS)); /* no get has seen what the owner wrote after revoking */
        mcax_detach(stream.remote);
        meet(side);
    }
}

static void start_stream(struct side *holder, struct offer offer, enum traffic traffic)
{
    note("traffic %d", (int)traffic);
    tell(holder, traffic);
    tell_text(holder, mcax_region_key(offer.region));
    EXPECT_EQUAL(traffic, hear(holder));
}

static struct offer new_offer(struct side *side)
{
    struct offer offer = {buffer_new(side, FLOW_SIZE, OWNERS), NULL};
    OK(mcax_register(side->mcax, offer.buffer->data, FLOW_SIZE, READ_WRITE, &offer.region));
    return offer;
}

static void expect_no_late_byte(struct offer offer)
{
    EXPECT(holds(offer.buffer, BLANK));
    buffer_free(offer.buffer);
}

static void revoke_in_full_flow(struct side *side)
{
    for (unsigned round = 0; round < rounds(2 * TRAFFIC_KINDS); round++) {
        struct offer offer = new_offer(side);
        start_stream(side, offer, round % TRAFFIC_KINDS);
        revoke_and_reuse(offer);
        meet(side);
        expect_no_late_byte(offer);
    }
    tell(side, TRAFFIC_KINDS);
}

static void revoke_from_several(struct side *side)
{
    static const enum traffic traffic[PEERS] = {LARGE_PUTS, SMALL_PUTS, LARGE_GETS};
    struct side holders[PEERS] = {*side};
    struct offer offer = new_offer(side);
    for (unsigned i = 1; i < PEERS; i++)
        holders[i] = start_peer(side, i);
    for (unsigned i = 0; i < PEERS; i++)
        start_stream(&holders[i], offer, traffic[i]);
    revoke_and_reuse(offer);
    for (unsigned i = 0; i < PEERS; i++) {
        meet(&holders[i]);
        tell(&holders[i], TRAFFIC_KINDS);
        if (i > 0)
            dismiss_peer(&holders[i]);
    }
    expect_no_late_byte(offer);
}

/* Gives whether the region is gone. */
static bool revoke_from_stopped(struct side *side, struct offer offer)
{
    if (!is_direct(side)) {
        revoke_and_reuse(offer);
        return true;
    }
    char key[MAX_TEXT];
    mcax_remote_t *refused = NULL;
    memcpy(key, mcax_region_key(offer.region), strlen(mcax_region_key(offer.region)) + 1);
    EXPECT_REFUSAL(side, MCAX_TIMEOUT, mcax_deregister(offer.region, 0));
    EXPECT_REFUSAL(side, MCAX_TIMEOUT, mcax_deregister(offer.region, MOMENT_MS));
    EXPECT_STATUS(MCAX_REVOKED, mcax_attach(side->mcax, key, &refused, NULL));
    return false;
}

static void upset_one_holder(struct side *side, enum traffic traffic)
{
    const unsigned upset = this_case->variant;
    struct offer offer = new_offer(side);
    start_stream(side, offer, traffic);
    if (upset != DISCONNECT)
        stop_peer(side);
    if (upset == DISCONNECT || upset == STOP_AND_DISCONNECT)
        OK(mcax_disconnect(side->mcax, side->peer));
    bool is_gone = upset != DISCONNECT && revoke_from_stopped(side, offer);

    if (upset == STOP_AND_KILL)
        kill_peer(side);
    else
        resume_peer(side);
    if (!is_gone)
        revoke_and_reuse(offer);
    if (side->pid) {
        meet(side);
        tell(side, TRAFFIC_KINDS);
        dismiss_peer(side);
    }
    expect_no_late_byte(offer);
}

static void upset_holders(struct side *side)
{
    static const enum traffic traffic[] = {SMALL_PUTS, LARGE_PUTS, LARGE_GETS};
    for (unsigned round = 0; round < rounds(COUNT_OF(traffic)); round++) {
        if (round > 0)
            *side = start_peer(side, round);
        upset_one_holder(side, traffic[round % COUNT_OF(traffic)]);
    }
}

/* ---- A holder that has let go ---- */

static void revoke_past_bystander(struct side *side)
{
    struct offer detached = offer_region(side, SMALL, READ_WRITE), unknown = new_offer(side);
    share(side, detached.buffer->data, SMALL, READ_WRITE);
    meet(side);
    stop_peer(side);
    revoke_and_reuse(detached);
    revoke_and_reuse(unknown);
    resume_peer(side);
}

/* The second attach is a round trip, behind the news of the detach. */
static void detach_then_attach_another(struct side *side)
{
    mcax_detach(attach_offer(side));
    attach_offer(side);
    meet(side);
}

const struct behaviour revocation_cases[] = {
    {"revoked_region_refuses_everything",
     "A holder that makes no call is revoked; then its operations and the key give MCAX_REVOKED, and move no byte.",
     use_after_revocation, revoke_from_idle_holder, SELF},
    {"revocations_cross", "Two owners may each revoke what the other holds, at once.", revoke_from_each_other,
     revoke_from_each_other, SELF},
    {"revocation_catches_unfinished_attach", "An attach that races with a revocation fails, or is revoked too.",
     attach_during_revocation, revoke_during_attach, SELF},
    {"no_byte_moves_after_revocation", "After MCAX_OK, a holder in full flow reads and writes no other byte.",
     revoke_in_full_flow, stream_on_request, SELF | THREADED, REVOKE},
    {"revocation_reaches_every_holder", "After MCAX_OK, none of several holders moves another byte.",
     revoke_from_several, stream_on_request, THREADED, REVOKE},
    {"revocation_covers_disconnected_holder", "After MCAX_OK, a holder that was just disconnected moves no other byte.",
     upset_holders, stream_on_request, 0, DISCONNECT},
    {"stopped_holder_delays_revocation",
     "A stopped holder that writes directly gives MCAX_TIMEOUT until it resumes; any other holds nothing up.",
     upset_holders, stream_on_request, 0, STOP_AND_RESUME},
    {"death_confirms_revocation", "A stopped holder holds a revocation up no longer than it lives.", upset_holders,
     stream_on_request, KILLS_IN_FLOW, STOP_AND_KILL},
    {"hang_up_confirms_nothing", "Disconnecting a stopped holder that writes directly does not end its hold.",
     upset_holders, stream_on_request, KILLS_IN_FLOW, STOP_AND_DISCONNECT},
    {"only_holders_delay_revocation", "A stopped peer holds up no region that it has detached, or never attached.",
     revoke_past_bystander, detach_then_attach_another},
    {0},
};
