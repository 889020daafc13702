/* mcax_read and mcax_write: their checks, their costs and their lifetimes. batch_property.c checks what they move. */
#include "../harness.h"

enum { TAG = 1, SIZE = 200000 };

typedef mcax_status_t batch_fn(const mcax_batch_t *batches, size_t count, mcax_completion_t *done);
static batch_fn *const read_and_write_fns[] = {mcax_read, mcax_write};

static struct range_set new_local(struct side *side, size_t size, uint64_t seed)
{
    return range_set_new(side, (size_t[]){size / 3, size - size / 3}, 2, ONE_KIND, seed, 0);
}

/* Registers a region with both rights and one with each, and checks afterwards that they still hold TARGET_SEED. */
static void own_unchanged_regions(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    publish_region(side, published.buffer->data, SIZE, MCAX_READ);
    publish_region(side, published.buffer->data, SIZE, MCAX_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
}

/* ---- Batches that are refused, or that move nothing ---- */

/*
 * 2^45 repeats, which no loop would ever get through. They overlap, so they reach only VAST_REACH bytes beyond a span,
 * and they step alike on both sides, so all that write one byte write the same value.
 */
static const mcax_stride_t vast_strides[] = {{1 << 15, 1, 1}, {1 << 15, 2, 2}, {1 << 15, 3, 3}};
enum { VAST_REACH = 6 * ((1 << 15) - 1) };

#define HALF ((uint64_t)1 << 63)
#define ROOT ((uint64_t)1 << 32)

/* Both regions have SIZE bytes. Each shape is used with all the strides that it lists. */
static const struct shape {
    mcax_status_t status;
    mcax_span_t span;
    size_t stride_count;
    mcax_stride_t strides[MCAX_MAX_STRIDES];
} shapes[] = {
    /* One byte too far, by the span, by one stride, and by the sum of several. */
    {MCAX_DENIED, {0, SIZE - 7, 8}},
    {MCAX_INVALID, {SIZE - 7, 0, 8}},
    {MCAX_DENIED, {0, 1, 100}, 1, {{SIZE / 100, 0, 100}}},
    {MCAX_INVALID, {1, 0, 100}, 1, {{SIZE / 100, 100, 0}}},
    {MCAX_DENIED, {0, 0, 1}, 4, {{2, 1, SIZE / 4}, {2, 2, SIZE / 4}, {2, 4, SIZE / 4}, {2, 8, SIZE / 4}}},
    {MCAX_INVALID, {0, 0, 1}, 4, {{2, SIZE / 4, 1}, {2, SIZE / 4, 2}, {2, SIZE / 4, 4}, {2, SIZE / 4, 8}}},
    /* Only the last of a vast number of repeats is outside. */
    {MCAX_DENIED, {0, SIZE - 3 * 0x7fff, 1}, 3, {{1 << 15, 1, 1}, {1 << 15, 1, 1}, {1 << 15, 1, 1}}},
    {MCAX_INVALID, {SIZE - 3 * 0x7fff, 0, 1}, 3, {{1 << 15, 1, 1}, {1 << 15, 1, 1}, {1 << 15, 1, 1}}},
    /* Products and sums that wrap around to an offset inside the region. */
    {MCAX_INVALID, {0, 0, 8}, 1, {{ROOT + 1, 0, ROOT}}},
    {MCAX_INVALID, {0, 0, 8}, 1, {{ROOT + 1, ROOT, 0}}},
    {MCAX_INVALID, {0, 0, 8}, 1, {{3, 8, HALF}}},
    {MCAX_INVALID, {0, 0, 8}, 2, {{2, 8, HALF}, {2, 16, HALF}}},
    {MCAX_INVALID, {0, 0, 8}, 2, {{2, HALF, 8}, {2, HALF, 16}}},
    {MCAX_INVALID, {16, 0, 8}, 1, {{2, (uint64_t)-8, 8}}},
    {MCAX_INVALID, {0, 16, 8}, 1, {{2, 8, (uint64_t)-8}}},
    /* Every repeat is inside, but their number, or the number of their bytes, wraps around to 0. */
    {MCAX_INVALID, {0, 0, 1}, 2, {{ROOT, 0, 0}, {ROOT, 0, 0}}},
    {MCAX_INVALID, {0, 0, 8}, 1, {{HALF / 4, 0, 0}}},
};

/* The bad batch comes alone, and then last: after a batch that would move every byte, and one that would never end. */
static void expect_refused(struct side *side, batch_fn *move, mcax_batch_t good, mcax_batch_t bad, mcax_status_t status)
{
    mcax_batch_t batches[] = {good, good, bad};
    batches[1].spans = &(mcax_span_t){0, 0, 1};
    batches[1].strides = vast_strides;
    batches[1].stride_count = COUNT_OF(vast_strides);
    EXPECT_ERROR(side, status, move(&bad, 1, NULL));
    EXPECT_ERROR(side, status, move(batches, COUNT_OF(batches), side->done));
    EXPECT_STATUS(status, mcax_wait(side->done, 0));
}

static void pass_bad_shapes(struct side *side, batch_fn *move, mcax_batch_t good)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        set_failure_note("shape %zu", i);
        const mcax_span_t spans[] = {{0, 0, 1}, shapes[i].span};
        const mcax_batch_t bad = {good.local, good.remote, spans, 2, shapes[i].strides, shapes[i].stride_count};
        expect_refused(side, move, good, bad, shapes[i].status);
    }
}

static void pass_bad_fields(struct side *side, batch_fn *move, mcax_batch_t good, mcax_region_t *foreign)
{
    static const mcax_stride_t too_many[MCAX_MAX_STRIDES + 1] = {{1}, {1}, {1}, {1}, {1}};
    const mcax_batch_t bad[] = {
        {NULL, good.remote, good.spans, 1},
        {foreign, good.remote, good.spans, 1},
        {good.local, good.remote, NULL, 1},
        {good.local, good.remote, good.spans, 1, NULL, 1},
        {good.local, good.remote, good.spans, 1, too_many, COUNT_OF(too_many)},
        {good.local, NULL, good.spans, 1},
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        set_failure_note("bad field %zu", i);
        expect_refused(side, move, good, bad[i], MCAX_INVALID);
    }
    expect_refused(side, move, good, (mcax_batch_t){good.local, good.remote, good.spans, SIZE_MAX}, MCAX_NO_RESOURCE);
    EXPECT_ERROR(side, MCAX_INVALID, move(NULL, 1, NULL));
}

static void pass_empty_batches(batch_fn *move, mcax_batch_t good, mcax_completion_t *done)
{
    const mcax_batch_t empty[] = {
        {good.local, good.remote, NULL, 0},
        {good.local, good.remote, NULL, 0, vast_strides, COUNT_OF(vast_strides)},
        {good.local, good.remote, &(mcax_span_t){0, 0, 0}, 1, vast_strides, COUNT_OF(vast_strides)},
        {good.local, good.remote, good.spans, 1, (mcax_stride_t[]){{1, HALF, HALF}, {0, 1, 1}}, 2},
    };
    for (size_t i = 0; i < COUNT_OF(empty); i++) {
        set_failure_note("empty batch %zu", i);
        OK(move(&empty[i], 1, NULL));
    }
    OK(move(empty, COUNT_OF(empty), done));
    OK(move(empty, 0, done));
    OK(await(done));
}

static void refuse_bad_batches(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    mcax_remote_t *read_only = attach_published(side), *write_only = attach_published(side);
    struct range_set local = new_local(side, SIZE, BLANK);
    const mcax_batch_t good = {local.region, remote, &(mcax_span_t){0, 0, SIZE}, 1};
    mcax_t *other = NULL;
    mcax_region_t *foreign = NULL;
    OK(mcax_open((const char *[]){"btl=self", NULL}, &other));
    OK(mcax_register(other, buffer_of(side, &malloc_memory, SIZE, BLANK)->data, SIZE, READ_WRITE, &foreign));

    for (size_t i = 0; i < COUNT_OF(read_and_write_fns); i++) {
        batch_fn *move = read_and_write_fns[i];
        pass_bad_shapes(side, move, good);
        pass_bad_fields(side, move, good, foreign);
        const mcax_batch_t forbidden = {local.region, move == mcax_read ? write_only : read_only, good.spans, 1};
        expect_refused(side, move, good, forbidden, MCAX_DENIED);
        pass_empty_batches(move, good, side->done);
    }
    channel_barrier(side);
    EXPECT(range_set_has_pattern(&local, BLANK));
    OK(mcax_deregister(local.region, 0)); /* no refused batch still uses it */
    local.region = NULL;
    range_set_free(&local);
    OK(mcax_close(other, patience_ms()));
}

/* ---- Strides stay compact ---- */

/* Both regions hold the same pattern, so no byte may change, however far the batches get. */
static void start_vast_batches(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct range_set local = new_local(side, SIZE, TARGET_SEED);
    const mcax_span_t span = {0, 0, SIZE - VAST_REACH};
    const mcax_batch_t vast = {local.region, remote, &span, 1, vast_strides, COUNT_OF(vast_strides)};
    for (size_t i = 0; i < COUNT_OF(read_and_write_fns); i++) {
        set_failure_note("%s", i == 0 ? "reading" : "writing");
        OK(read_and_write_fns[i](&vast, 1, side->done));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 5));
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
        EXPECT(range_set_has_pattern(&local, TARGET_SEED));
        OK(mcax_read(&(mcax_batch_t){local.region, remote, &span, 1}, 1, NULL));
    }
    channel_barrier(side);
    range_set_free(&local);
}

/* An owner that went on serving an aborted read would never fall idle. */
static void own_then_fall_idle(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    channel_barrier(side);
    EXPECT_SOON(counter_of(side, "queued_gets") == 0);
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
}

/* Moves the first 8 of every 16 bytes, and returns how many bytes of description that sent. */
static uint64_t describe_slices(struct side *side, batch_fn *move, mcax_region_t *local, mcax_remote_t *remote,
                                uint64_t repeats)
{
    const mcax_span_t spans[] = {{0, 0, 8}, {16, 16, 8}};
    const mcax_stride_t strides[] = {{2, 32, 32}, {repeats, 64, 64}};
    uint64_t before = counter_of(side, "described_bytes");
    OK(move(&(mcax_batch_t){local, remote, spans, COUNT_OF(spans), strides, COUNT_OF(strides)}, 1, NULL));
    return counter_of(side, "described_bytes") - before;
}

/* A list of these 12,500 pieces would take at least 100,000 bytes. */
static void count_described_bytes(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct range_set local = new_local(side, SIZE, TARGET_SEED);
    for (size_t i = 0; i < COUNT_OF(read_and_write_fns); i++) {
        set_failure_note("%s", i == 0 ? "reading" : "writing");
        uint64_t described = describe_slices(side, read_and_write_fns[i], local.region, remote, SIZE / 64);
        EXPECT_BELOW(512, described);
        EXPECT(described > 0 || is_direct(side) || has_method(side, "gpu_staged")); /* a relay lists the pieces */
    }
    channel_barrier(side);
    range_set_free(&local);
}

/* ---- Lifetimes ---- */

/* The batch waits for its attach, which keeps it unfinished on every path while the owner is stopped. */
static void deregister_local_in_use(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL, *other = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach_later(side->mcax, key, &remote));
    OK(mcax_attach_later(side->mcax, key, &other));
    struct range_set local = new_local(side, SIZE, BLANK);
    mcax_span_t spans[] = {{0, 0, 400}, {400, 400, 600}};
    mcax_stride_t stride = {SIZE / 1000, 1000, 1000};
    mcax_batch_t batch = {local.region, remote, spans, COUNT_OF(spans), &stride, 1};
    mcax_completion_t *revoked = new_completion(side);
    stop_peer(side);
    OK(mcax_read(&batch, 1, side->done));
    memset(spans, 0xff, sizeof spans);
    memset(&stride, 0xff, sizeof stride);
    memset(&batch, 0xff, sizeof batch);
    mcax_detach(remote);

    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_deregister(local.region, 0));
    OK(mcax_revoke(local.region, revoked));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(revoked, MOMENT_MS));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_read(&(mcax_batch_t){local.region, other}, 1, NULL));
    resume_peer(side);
    OK(await(revoked));
    OK(mcax_deregister(local.region, 0));
    local.region = NULL;
    EXPECT(range_set_has_pattern(&local, TARGET_SEED));
    OK(await(side->done));
    range_set_free(&local);
    channel_barrier(side);
}

/*
 * The owner is stopped, and puts fill the btl, so a batch in packets has sent nothing when it is cancelled. Puts of GPU
 * memory wait outside the send queue, so there earlier batches use up the owner's 256 turns instead. On any path the
 * batch must move all of its bytes or none.
 */
static void cancel_unsent_batch(struct side *side)
{
    enum { SPANS = 2000, MOST_PUTS = 2000, EARLIER_BATCHES = 300 };
    static mcax_span_t spans[SPANS];
    for (size_t i = 0; i < SPANS; i++)
        spans[i] = (mcax_span_t){i * (SIZE / SPANS), i * (SIZE / SPANS), 1};
    mcax_remote_t *remote = attach_published(side);
    struct range_set local = new_local(side, SIZE, BLANK), other = new_local(side, SIZE, BLANK);
    const struct buffer *filler = buffer_new(side, SIZE, TARGET_SEED);
    mcax_completion_t *puts = new_completion(side);
    const bool is_in_packets = !is_direct(side);
    stop_peer(side);
    for (size_t i = 0; i < MOST_PUTS && is_in_packets; i++)
        OK(mcax_put(remote, 0, filler->data, SIZE, puts));
    for (size_t i = 0; i < EARLIER_BATCHES && is_in_packets && side->memory == &gpu_memory; i++)
        OK(mcax_read(&(mcax_batch_t){other.region, remote, &spans[i], 1}, 1, puts));

    OK(mcax_read(&(mcax_batch_t){local.region, remote, spans, SPANS}, 1, side->done));
    OK(mcax_cancel(side->done));
    if (!is_in_packets)
        resume_peer(side);
    mcax_status_t status = EXPECT_EITHER(is_in_packets ? MCAX_CANCELLED : MCAX_OK, MCAX_CANCELLED, await(side->done));
    OK(mcax_abort(puts));
    resume_peer(side);
    EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(puts));
    OK(mcax_get(remote, 0, filler->data, SIZE, NULL));
    EXPECT(status == MCAX_OK || range_set_has_pattern(&local, BLANK));
    range_set_free(&local);
    range_set_free(&other);
    channel_barrier(side);
}

/*
 * An owner is asked for at most 256 batches at a time, so most of these two calls' batches wait for their turn. The
 * first call is left alone, aborted or cancelled while the owner is stopped. mcax_cancel takes all of it back, or none.
 */
static void queue_many_batches(struct side *side)
{
    enum { BATCHES = 400, BLOCK = SIZE / BATCHES };
    static mcax_status_t (*const take_back[])(mcax_completion_t *) = {NULL, mcax_abort, mcax_cancel};
    static mcax_span_t spans[BATCHES];
    static mcax_batch_t batches[BATCHES];
    mcax_remote_t *remote = attach_published(side);
    struct range_set locals[] = {new_local(side, SIZE, BLANK), new_local(side, SIZE, BLANK)};
    mcax_completion_t *done[] = {side->done, new_completion(side)};
    for (size_t round = 0; round < COUNT_OF(take_back); round++) {
        set_failure_note("round %zu", round);
        stop_peer(side);
        for (size_t call = 0; call < 2; call++) {
            range_set_fill(&locals[call], BLANK);
            for (size_t i = 0; i < BATCHES; i++) {
                spans[i] = (mcax_span_t){i * BLOCK, i * BLOCK, BLOCK};
                batches[i] = (mcax_batch_t){locals[call].region, remote, &spans[i], 1};
            }
            OK(mcax_read(batches, BATCHES, done[call]));
        }
        if (take_back[round])
            OK(take_back[round](done[0]));
        resume_peer(side);
        if (EXPECT_EITHER(MCAX_OK, round == 0 ? MCAX_OK : MCAX_CANCELLED, await(done[0])) == MCAX_OK)
            EXPECT(range_set_has_pattern(&locals[0], TARGET_SEED));
        else
            EXPECT(take_back[round] == mcax_abort || range_set_has_pattern(&locals[0], BLANK));
        OK(await(done[1]));
        EXPECT(range_set_has_pattern(&locals[1], TARGET_SEED));
    }
    channel_barrier(side);
    range_set_free(&locals[0]);
    range_set_free(&locals[1]);
}

/* One batch of a call fails after the call has returned. The call's result is that error, once all are over. */
static void lose_one_of_two_owners(struct side *side)
{
    struct side doomed = start_peer(side, 1);
    mcax_remote_t *kept = attach_published(side), *lost = attach_published_later(&doomed);
    struct range_set local = new_local(side, 2 * SIZE, BLANK);
    const mcax_batch_t batches[] = {{local.region, kept, &(mcax_span_t){0, 0, SIZE}, 1},
                                    {local.region, lost, &(mcax_span_t){SIZE, 0, SIZE}, 1}};
    stop_peer(&doomed);
    OK(mcax_read(batches, COUNT_OF(batches), side->done));
    kill_peer(&doomed);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    OK(mcax_read(batches, 1, NULL));
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_read(batches, COUNT_OF(batches), NULL));
    range_set_free(&local);
    channel_barrier(side);
}

/* What ends a read and a write that would otherwise never finish. */
enum { BY_REVOCATION, BY_LOSS, BY_SHUTDOWN };

static void expect_no_new_work(struct side *side, const mcax_batch_t *batch)
{
    mcax_remote_t *remote = NULL;
    EXPECT(mcax_read(batch, 1, NULL) != MCAX_OK && mcax_write(batch, 1, NULL) != MCAX_OK);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach_later(side->mcax, mcax_region_key(batch->local), &remote));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_later(side->mcax, MCAX_ANY_PEER, TAG, NULL, NULL));
}

/* The read and the write use different local regions. Afterwards both sides refill their memory, and watch it. */
static void interrupt_vast_batches(struct side *side)
{
    const mcax_status_t result = this_case->variant == BY_REVOCATION ? MCAX_REVOKED : MCAX_PEER_LOST;
    mcax_remote_t *remotes[] = {attach_published(side), attach_published(side)};
    const mcax_span_t span = {0, 0, SIZE - VAST_REACH};
    struct range_set locals[2];
    mcax_completion_t *done[2];
    for (size_t i = 0; i < 2; i++) {
        locals[i] = range_set_new(side, (size_t[]){SIZE / 2, SIZE / 2}, 2, ONE_KIND, TARGET_SEED, MCAX_READ);
        const mcax_batch_t vast = {locals[i].region, remotes[i], &span, 1, vast_strides, COUNT_OF(vast_strides)};
        OK(read_and_write_fns[i](&vast, 1, done[i] = new_completion(side)));
    }
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(done[0], 5));
    if (this_case->variant == BY_LOSS)
        kill_peer(side);
    if (this_case->variant == BY_SHUTDOWN) {
        OK(mcax_shutdown(side->mcax, patience_ms()));
        expect_no_new_work(side, &(mcax_batch_t){locals[0].region, remotes[0], &span, 1});
    }
    if (this_case->variant != BY_LOSS)
        channel_barrier(side);

    for (size_t i = 0; i < 2; i++) {
        EXPECT_EITHER(result, this_case->variant == BY_SHUTDOWN ? MCAX_CANCELLED : result, await(done[i]));
        EXPECT(range_set_has_pattern(&locals[i], TARGET_SEED));
        range_set_fill(&locals[i], BLANK);
    }
    if (this_case->variant != BY_LOSS)
        channel_barrier(side);
    for (size_t i = 0; i < 2; i++) {
        EXPECT(range_set_has_pattern(&locals[i], BLANK));
        range_set_free(&locals[i]);
    }
}

static void revoke_amid_batches(struct side *side)
{
    const struct published_region published[] = {publish_new_region(side, SIZE, MCAX_READ),
                                                 publish_new_region(side, SIZE, MCAX_WRITE)};
    channel_barrier(side);
    for (size_t i = 0; i < 2; i++) {
        OK(mcax_deregister(published[i].region, patience_ms()));
        EXPECT(has_pattern(published[i].buffer, TARGET_SEED));
        fill(published[i].buffer, INITIATOR_SEED);
    }
    channel_barrier(side);
    EXPECT(has_pattern(published[1].buffer, INITIATOR_SEED));
}

/* ---- Notifications ---- */

/* The remote is new each round, so the first batch waits for its attach. An aborted batch suppresses the message. */
static void write_then_notify(struct side *side)
{
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    struct range_set local = range_set_new(side, (size_t[]){SIZE, 1, SIZE - 1}, 3, MIXED_KINDS, BLANK, 0);
    const mcax_span_t halves[] = {{0, 0, 1000}, {SIZE, SIZE, 1000}};
    const mcax_stride_t stride = {SIZE / 1000, 1000, 1000};
    for (uint64_t round = 0; round < rounds(5); round++) {
        mcax_remote_t *remote = NULL;
        range_set_fill(&local, round);
        OK(mcax_attach_later(side->mcax, key, &remote));
        const mcax_batch_t batches[] = {{local.region, remote, &halves[0], 1, &stride, 1},
                                        {local.region, remote, &halves[1], 1, &stride, 1}};
        OK(mcax_write(batches, COUNT_OF(batches), side->done));
        OK(mcax_notify(side->mcax, side->peer, TAG, &round, sizeof round, side->done));
        OK(await(side->done));

        const mcax_batch_t vast = {local.region, remote, halves, 1, vast_strides, COUNT_OF(vast_strides)};
        OK(mcax_read(&vast, 1, side->done));
        OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
        mcax_detach(remote);
        channel_barrier(side);
    }
    range_set_free(&local);
}

static void check_ranges_when_notified(struct side *side)
{
    struct range_set set = range_set_new(side, (size_t[]){SIZE / 2, SIZE, SIZE / 2}, 3, MIXED_KINDS, BLANK, READ_WRITE);
    channel_send_text(side, mcax_region_key(set.region));
    for (uint64_t round = 0; round < rounds(5); round++) {
        uint64_t notified = UINT64_MAX;
        OK(mcax_recv(side->mcax, side->peer, TAG, &notified, sizeof notified, NULL, NULL));
        EXPECT(notified == round && range_set_has_pattern(&set, round));
        channel_barrier(side);
    }
    range_set_free(&set);
}

const struct test_case batch_cases[] = {
    {"batch_is_checked_before_any_byte_moves",
     "A batch that overflows or leaves a region fails the whole call, at once whatever its repeats.",
     refuse_bad_batches, own_unchanged_regions, SELF},
    {"batch_starts_without_expanding", "A batch of 2^45 repeats starts at once, and stops when it is aborted.",
     start_vast_batches, own_then_fall_idle, SELF},
    {"batch_travels_unexpanded", "The bytes that describe a batch to its owner do not grow with its repeats.",
     count_described_bytes, own_then_fall_idle},
    {"batch_holds_its_local_region",
     "A batch copies its lists, and deregistering its local region waits until it has finished.",
     deregister_local_in_use, own_then_fall_idle},
    {"batch_that_has_not_begun_is_cancelled",
     "mcax_cancel withdraws a batch that has sent nothing, with no byte moved.", cancel_unsent_batch,
     own_then_fall_idle},
    {"batch_waits_for_its_turn",
     "Hundreds of batches to one owner all move, also behind a call that is aborted or cancelled.", queue_many_batches,
     own_then_fall_idle},
    {"batch_reports_a_lost_owner", "A call whose batches have several owners fails if one of them is lost.",
     lose_one_of_two_owners, own_then_fall_idle, ONCE_PER_BTL},
    {"batch_stops_at_revocation", "A revocation does not wait for a running batch to finish, and no byte follows it.",
     interrupt_vast_batches, revoke_amid_batches, SELF | THREADED, BY_REVOCATION},
    {"batch_stops_when_owner_dies", "A running batch fails when its owner dies, and frees its local region.",
     interrupt_vast_batches, revoke_amid_batches, KILLS_MID_TRANSFER, BY_LOSS},
    {"batch_stops_at_shutdown", "mcax_shutdown ends a running batch, and no new one starts.", interrupt_vast_batches,
     revoke_amid_batches, KILLS_MID_TRANSFER, BY_SHUTDOWN},
    {"batch_precedes_its_notification", "A notification follows every byte of a batch, and never an aborted one.",
     write_then_notify, check_ranges_when_notified, SELF},
    {0},
};
