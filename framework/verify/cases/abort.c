/*
 * mcax_abort on puts, gets and atomics; abort_message.c has sends and receives.
 *
 * Most cases stop the target, abort, and reuse the buffers. While the target is still stopped, they start further
 * operations, which may get the ids of the aborted ones. The target's late answers must reach neither.
 */
#include "../harness.h"

enum { TAG = 1, PAGE = 4096, PAGES = LARGE / PAGE / 2 };

/* Whether nothing but the core and this process's CPU or GPU can have the buffer of a get. */
static bool never_holds_gets(const struct side *side)
{
    return !is_direct(side) || has_method(side, "mapped") || has_method(side, "cma") || has_method(side, "cuda_ipc");
}

/* smcuda copies every packet. Another btl may hold the buffer of a put for a zero-copy send. */
static bool never_holds_puts(void)
{
    return strcmp(this_configuration->transport, "smcuda") == 0;
}

/*
 * Aborts side->done while the peer is stopped, and returns its result. If the btl may hold a buffer, the peer runs
 * during the wait. Only a direct path can have finished anything without the peer.
 */
static mcax_status_t abort_with_peer_stopped(struct side *side, bool may_be_held)
{
    OK(mcax_abort(side->done));
    if (may_be_held)
        resume_peer(side);
    mcax_status_t status =
        EXPECT_EITHER(is_direct(side) || may_be_held ? MCAX_OK : MCAX_CANCELLED, MCAX_CANCELLED, await(side->done));
    if (may_be_held)
        stop_peer(side);
    return status;
}

/* Resumes the peer behind a new get, and checks that this gets its own bytes. */
static void resume_behind_get(struct side *side, mcax_remote_t *remote, uint64_t offset)
{
    struct buffer *later = buffer_new(side, 100 * KIB, BLANK);
    OK(mcax_get(remote, offset, later->data, later->size, side->done));
    resume_peer(side);
    OK(await(side->done));
    EXPECT(part_has_pattern(later, 0, later->size, TARGET_SEED, offset));
    buffer_free(later);
}

/* Each way to move the first `size` bytes. The vector and the batch move only every other page of them. */
enum form { BLOCK, VECTOR, BATCH, FORMS };

static void start_transfer(struct side *side, bool is_put, enum form form, mcax_remote_t *remote,
                           const struct range_set *local, size_t size)
{
    static mcax_span_t spans[PAGES];
    char *base = local->buffers[0]->data;
    size_t page = size / 2 < PAGE ? size / 2 : PAGE, pages = size / page / 2;
    for (size_t i = 0; i < pages; i++)
        spans[i] = (mcax_span_t){2 * i * page, 2 * i * page, page};
    const mcax_batch_t batch = {local->region, remote, spans, 1, &(mcax_stride_t){pages, 2 * page, 2 * page}, 1};
    if (form == BLOCK)
        OK(is_put ? mcax_put(remote, 0, base, size, side->done) : mcax_get(remote, 0, base, size, side->done));
    else if (form == VECTOR)
        OK(is_put ? mcax_putv(remote, base, spans, pages, side->done)
                  : mcax_getv(remote, base, spans, pages, side->done));
    else
        OK(is_put ? mcax_write(&batch, 1, side->done) : mcax_read(&batch, 1, side->done));
}

/* The smallest fits a packet, and the largest is more than a btl buffers for a stopped peer. */
static const size_t sizes[] = {512, 64 * KIB, LARGE};

/* ---- Gets ---- */

static void abort_gets_from_stopped(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct range_set local = range_set_new(side, &sizes[i], 1, ONE_KIND, BLANK, 0);
        for (enum form form = BLOCK; form < FORMS; form++) {
            set_failure_note("%zu bytes, form %d", sizes[i], (int)form);
            OK(mcax_get(remote, 0, local.buffers[0]->data, SMALL, NULL));
            stop_peer(side);
            start_transfer(side, false, form, remote, &local, sizes[i]);
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0));
            mcax_status_t status = abort_with_peer_stopped(side, !never_holds_gets(side));
            EXPECT(status != MCAX_OK || form != BLOCK || range_set_has_pattern(&local, TARGET_SEED));
            range_set_fill(&local, BLANK);
            resume_behind_get(side, remote, 1000);
            EXPECT(range_set_has_pattern(&local, BLANK));
        }
        range_set_free(&local);
    }
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
}

/* It is stopped inside a wait, in which it has told its peers that it would serve their packets quickly. */
static void own_region_and_wait(struct side *side)
{
    own_region(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
}

/* More requests than the window for gets admits. Their places in it must come back. */
static void abort_full_window(struct side *side)
{
    enum { GETS = 700, SIZE = 100 };
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, GETS * SIZE, BLANK);
    for (unsigned round = 0; round < 2; round++) {
        stop_peer(side);
        for (size_t i = 0; i < GETS; i++)
            OK(mcax_get(remote, i * SIZE, local->data + i * SIZE, SIZE, side->done));
        abort_with_peer_stopped(side, !never_holds_gets(side));
        fill(local, BLANK);
        resume_behind_get(side, remote, round);
        EXPECT(has_pattern(local, BLANK));
    }
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

/* ---- Puts ---- */

/* After the wait, the source is overwritten. The region may get any of the earlier bytes, but none of the later. */
static void abort_puts_to_stopped(struct side *side)
{
    mcax_remote_t *witness = attach_published(side);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        mcax_remote_t *remote = attach_published(side);
        struct range_set local = range_set_new(side, &sizes[i], 1, ONE_KIND, INITIATOR_SEED, 0);
        set_failure_note("%zu bytes", sizes[i]);
        stop_peer(side);
        for (enum form form = BLOCK; form < FORMS; form++)
            start_transfer(side, true, (form + i) % FORMS, remote, &local, sizes[i]);
        mcax_status_t status = abort_with_peer_stopped(side, !never_holds_puts());
        range_set_fill(&local, BLANK);
        resume_behind_get(side, witness, 0);
        channel_send(side, status == MCAX_OK);
        range_set_free(&local);
        mcax_detach(remote);
    }
    read_and_write(side, witness);
}

static void own_region_for_each_size(struct side *side)
{
    publish_new_region(side, 200 * KIB, READ_WRITE);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        set_failure_note("%zu bytes", sizes[i]);
        struct published_region published = publish_new_region(side, sizes[i], READ_WRITE);
        bool has_succeeded = channel_recv(side);
        OK(mcax_deregister(published.region, patience_ms()));
        EXPECT(has_either_pattern(published.buffer, has_succeeded ? INITIATOR_SEED : TARGET_SEED, INITIATOR_SEED));
    }
}

/* Whatever the btl still holds of an aborted put and get, a disconnect frees it with no help from the peer. */
static void abort_and_disconnect(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *source = buffer_new(side, LARGE, TARGET_SEED), *destination = buffer_new(side, LARGE, BLANK);
    stop_peer(side);
    OK(mcax_put(remote, 0, source->data, LARGE, side->done));
    OK(mcax_get(remote, 0, destination->data, LARGE, side->done));
    OK(mcax_abort(side->done));
    OK(mcax_disconnect(side->mcax, side->peer));
    mcax_status_t status = await(side->done);
    EXPECT(status == MCAX_CANCELLED || status == MCAX_PEER_LOST || (status == MCAX_OK && is_direct(side)));
    fill(source, BLANK);
    fill(destination, BLANK);
    resume_peer(side);
    channel_barrier(side);
    EXPECT(has_pattern(destination, BLANK));
}

static void own_region_until_disconnected(struct side *side)
{
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    await_loss(side);
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
    channel_barrier(side);
}

/* ---- Atomics and signals ---- */

static void abort_atomics(struct side *side)
{
    enum { ADDS = 5 };
    mcax_remote_t *remote = attach_on_any_path(side);
    uint64_t olds[ADDS], later = 0, sum = 0;
    OK(mcax_atomic(remote, 0, 8, MCAX_SWAP, 0, NULL, NULL));
    OK(mcax_atomic(remote, 8, 8, MCAX_SWAP, 99, NULL, NULL));
    stop_peer(side);
    for (size_t i = 0; i < ADDS; i++)
        OK(mcax_atomic(remote, 0, 8, MCAX_ADD, (uint64_t)1 << 8 * i, &olds[i], side->done));
    bool has_succeeded = abort_with_peer_stopped(side, false) == MCAX_OK;
    memset(olds, 0xff, sizeof olds);
    OK(mcax_atomic(remote, 8, 8, MCAX_OR, 0, &later, side->done));
    resume_peer(side);
    OK(await(side->done));
    EXPECT_EQUAL(99, later);

    OK(mcax_atomic(remote, 0, 8, MCAX_OR, 0, &sum, NULL));
    for (size_t i = 0; i < ADDS; i++) {
        EXPECT_EQUAL(UINT64_MAX, olds[i]);
        uint8_t times_applied = (uint8_t)(sum >> 8 * i);
        EXPECT(times_applied == 1 || (times_applied == 0 && !has_succeeded));
    }
}

static void own_words(struct side *side)
{
    publish_region(side, buffer_of(side, host_kind(side), 16, BLANK)->data, 16, READ_WRITE);
}

/* ---- Aborts that race with a running target ---- */

enum { RACED_SIZE = 1500000, RACES = 12 };

/* Lets the operation get some way, which differs from round to round. */
static void poll_briefly(struct side *side, unsigned round)
{
    for (unsigned i = 0; i < round * round % 37; i++)
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0));
}

/* The region is the data, and then a signal word. Each round has a region of its own. */
static void abort_amid_transfers(struct side *side)
{
    struct range_set local = range_set_new(side, &(size_t){RACED_SIZE}, 1, ONE_KIND, BLANK, 0);
    struct buffer *buffer = local.buffers[0];
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        mcax_remote_t *remote = attach_published(side);
        bool is_put = round % 2;
        fill(buffer, INITIATOR_SEED);
        if (is_put && round % FORMS == BLOCK)
            OK(mcax_put_signal(remote, 0, buffer->data, RACED_SIZE, RACED_SIZE, MCAX_SWAP, 1, side->done));
        else
            start_transfer(side, is_put, round % FORMS, remote, &local, RACED_SIZE);
        poll_briefly(side, round);
        mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, abort_and_wait(side->done));
        bool is_whole = status == MCAX_OK && round % FORMS == BLOCK;
        EXPECT(has_either_pattern(buffer, is_put ? INITIATOR_SEED : TARGET_SEED,
                                  is_whole && !is_put ? TARGET_SEED : INITIATOR_SEED));
        fill(buffer, BLANK);
        OK(mcax_get(remote, RACED_SIZE, &(uint64_t){0}, 8, NULL));
        channel_send(side, is_whole && is_put);
        channel_barrier(side);
        EXPECT(has_pattern(buffer, BLANK));
        mcax_detach(remote);
    }
    range_set_free(&local);
}

static void own_region_for_each_race(struct side *side)
{
    struct buffer *data = buffer_new(side, RACED_SIZE, BLANK);
    uint64_t *word = (uint64_t *)buffer_of(side, host_kind(side), 8, BLANK)->data;
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        mcax_region_t *region = NULL;
        fill(data, TARGET_SEED);
        *word = 0;
        OK(mcax_register_ranges(side->mcax, (mcax_range_t[]){{data->data, RACED_SIZE}, {word, 8}}, 2, READ_WRITE,
                                &region));
        channel_send_text(side, mcax_region_key(region));
        bool has_signalled = channel_recv(side);
        OK(mcax_deregister(region, patience_ms()));
        EXPECT(*word == 1 || !has_signalled);
        EXPECT(has_either_pattern(data, *word ? INITIATOR_SEED : TARGET_SEED, INITIATOR_SEED));
        channel_barrier(side);
    }
}

const struct test_case abort_cases[] = {
    {"aborted_get_gives_its_buffer_back",
     "An aborted get ends while its target is stopped, no byte lands afterwards, and the peer stays usable.",
     abort_gets_from_stopped, own_region_and_wait, .settings = {"spin_time=2ms"}},
    {"aborted_gets_leave_room_for_more", "Aborting more gets than may be unanswered holds up no later get.",
     abort_full_window, own_region_and_wait},
    {"aborted_put_gives_its_buffer_back", "Once the wait for an aborted put has returned, nobody reads its buffer.",
     abort_puts_to_stopped, own_region_for_each_size},
    {"abort_and_disconnect_free_every_buffer",
     "mcax_disconnect ends the wait for buffers that the btl holds, while the peer is still stopped.",
     abort_and_disconnect, own_region_until_disconnected, KILLS_MID_TRANSFER},
    {"aborted_atomic_gives_its_output_back",
     "An aborted atomic ends while its target is stopped, is applied at most once, and writes no late result.",
     abort_atomics, own_words},
    {"aborted_transfer_stops_anywhere",
     "A transfer that is aborted as it runs moves only its own bytes, and signals only if it has moved them all.",
     abort_amid_transfers, own_region_for_each_race, SELF | THREADED},
    {0},
};
