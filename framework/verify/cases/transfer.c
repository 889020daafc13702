/*
 * Puts and gets, of one block or of many spans. The lead is the initiator, and the peer is the target (the "owner" in
 * the names of the cases). Bad spans and missing access rights are tested in argument.c.
 */
#include "../harness.h"

enum { FINISHED_TAG = 1, MARGIN = 67 };

/* Variants: while the bytes move, the target is outside the library, or is blocked in mcax_recv. */
enum { TARGET_IDLE, TARGET_WAITING };

/* Tells the target, which is in await_initiator, that the transfers are complete. */
static void wake_target(struct side *side)
{
    if (this_case->variant == TARGET_WAITING)
        OK(mcax_send(side->mcax, side->peer, FINISHED_TAG, NULL, 0, NULL));
    else
        channel_barrier(side);
}

static void await_initiator(struct side *side)
{
    if (this_case->variant == TARGET_WAITING)
        OK(mcax_recv(side->mcax, side->peer, FINISHED_TAG, NULL, 0, NULL, NULL));
    else
        channel_barrier(side);
}

/* Whether the bytes from `begin` to `end` still have the pattern that the whole buffer was filled with. */
static bool is_untouched(const struct buffer *buffer, size_t begin, size_t end, uint64_t seed)
{
    return part_has_pattern(buffer, begin, end - begin, seed, begin);
}

static void deregister_and_free(struct published_region published)
{
    OK(mcax_deregister(published.region, patience_ms()));
    buffer_free(published.buffer);
}

/* ---- One block ---- */

/*
 * Checks that `size` bytes at `offset` match the pattern `seed` from its byte `origin` on, and that the rest of the
 * buffer still has the pattern `background`.
 */
static void expect_block(const struct buffer *buffer, uint64_t background, size_t offset, size_t size, uint64_t seed,
                         size_t origin)
{
    EXPECT(is_untouched(buffer, 0, offset, background));
    EXPECT(part_has_pattern(buffer, offset, size, seed, origin));
    EXPECT(is_untouched(buffer, offset + size, buffer->size, background));
}

/* The transfer for one of the suite's sizes, at offsets that vary its alignment on both sides. */
static mcax_span_t block_at(size_t index)
{
    mcax_span_t block = {.local = index * 5 % 16, .remote = index * 11 % MARGIN, .size = size_at(index)};
    set_failure_note("%zu bytes, at local offset %zu and remote offset %zu", size_at(index), (size_t)block.local,
                     (size_t)block.remote);
    return block;
}

static void move_every_size(struct side *side)
{
    for (size_t i = 0; i < size_count(); i++) {
        const mcax_span_t block = block_at(i);
        struct buffer *local = buffer_new(side, block.size + MARGIN, BLANK);
        mcax_remote_t *remote = attach_published(side);
        OK(mcax_get(remote, block.remote, local->data + block.local, block.size, NULL));
        expect_block(local, BLANK, block.local, block.size, TARGET_SEED, block.remote);
        fill(local, INITIATOR_SEED);
        OK(mcax_put(remote, block.remote, local->data + block.local, block.size, NULL));
        wake_target(side);
        mcax_detach(remote);
        buffer_free(local);
    }
}

static void own_every_size(struct side *side)
{
    for (size_t i = 0; i < size_count(); i++) {
        const mcax_span_t block = block_at(i);
        struct published_region published = publish_new_region(side, block.size + MARGIN, READ_WRITE);
        await_initiator(side);
        expect_block(published.buffer, TARGET_SEED, block.remote, block.size, INITIATOR_SEED, block.local);
        deregister_and_free(published);
    }
}

static void move_at_every_alignment(struct side *side)
{
    static const size_t sizes[] = {1, 3, 4, 7, 8, 9, 16, 33};
    mcax_remote_t *remote = attach_published(side);
    struct buffer *original = buffer_new(side, MARGIN, TARGET_SEED), *source = buffer_new(side, MARGIN, INITIATOR_SEED);
    struct buffer *seen = buffer_new(side, MARGIN, BLANK);
    for (size_t step = 0; step < COUNT_OF(sizes) * 8 * 3; step++) {
        size_t size = sizes[step / 24], remote_offset = step % 8, local_offset = step % 3 * 2;
        set_failure_note("%zu bytes, at local offset %zu and remote offset %zu", size, local_offset, remote_offset);
        fill(seen, BLANK);
        OK(mcax_get(remote, remote_offset, seen->data + local_offset, size, NULL));
        expect_block(seen, BLANK, local_offset, size, TARGET_SEED, remote_offset);
        OK(mcax_put(remote, remote_offset, source->data + local_offset, size, NULL));
        OK(mcax_get(remote, 0, seen->data, MARGIN, NULL));
        expect_block(seen, TARGET_SEED, remote_offset, size, INITIATOR_SEED, local_offset);
        OK(mcax_put(remote, 0, original->data, MARGIN, NULL));
    }
}

static void move_nothing(struct side *side)
{
    static const mcax_span_t empty[] = {{0, 0, 0}, {SMALL, LARGE, 0}, {1, 1, 0}};
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, SMALL, BLANK);
    mcax_completion_t *const completions[] = {NULL, side->done};
    for (size_t i = 0; i < COUNT_OF(completions); i++) {
        OK(mcax_put(remote, 0, NULL, 0, completions[i]));
        OK(mcax_get(remote, LARGE, local->data, 0, completions[i]));
        OK(mcax_putv(remote, NULL, NULL, 0, completions[i]));
        OK(mcax_getv(remote, local->data, empty, 0, completions[i]));
        OK(mcax_putv(remote, local->data, empty, COUNT_OF(empty), completions[i]));
        OK(mcax_getv(remote, local->data, empty, COUNT_OF(empty), completions[i]));
    }
    OK(await(side->done));
    EXPECT(has_pattern(local, BLANK));
    read_and_write(side, remote);
}

static void move_with_every_kind_of_buffer(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct side other = *side;
    other.memory = &malloc_memory;
    read_and_write(&other, remote);
    other.memory = &library_memory;
    read_and_write(&other, remote);

    mcax_region_t *region = NULL;
    struct buffer *registered = buffer_new(side, LARGE, BLANK);
    OK(mcax_register(side->mcax, registered->data, LARGE / 2, MCAX_READ, &region));
    OK(mcax_get(remote, 0, registered->data, LARGE, NULL));
    EXPECT(has_pattern(registered, TARGET_SEED));
}

/* ---- Many blocks ---- */

/*
 * A recipe for a list of spans. Both buffers are cut into `count` slots, and each span joins a local slot to a remote
 * one. SCATTERED permutes whole slots. RAGGED also varies the sizes and alignments. ADJOINING keeps the slots in order,
 * so that the library can merge neighbouring spans.
 */
struct layout {
    size_t count, slot_size;
    enum { SCATTERED, RAGGED, ADJOINING } shape;
};

static const struct layout layouts[] = {
    {1, 5000, RAGGED},      {2, 8, SCATTERED},       {16, 100, SCATTERED},   {17, 100, SCATTERED},
    {256, 64, SCATTERED},   {257, 64, SCATTERED},    {1023, 300, SCATTERED}, {1024, 300, SCATTERED},
    {1025, 300, SCATTERED}, {2048, 4096, SCATTERED}, {20000, 8, RAGGED},     {5000, 1000, RAGGED},
    {9, 700001, RAGGED},    {3000, 333, ADJOINING},
};

/* Its offsets, and the sum of its sizes, overflow 32 bits. */
static const struct layout gigabyte_layout = {4200, MIB, SCATTERED};

static const struct layout *layout_at(size_t index)
{
    set_failure_note("layout %zu", index);
    if (this_case->flags & GIGABYTES)
        return index == 0 ? &gigabyte_layout : NULL;
    return index < COUNT_OF(layouts) ? &layouts[index] : NULL;
}

static mcax_span_t span_at(const struct layout *layout, size_t index)
{
    enum { PRIME = 7919 };
    size_t slot = layout->slot_size, partner = layout->shape == ADJOINING ? index : (index + 1) * PRIME % layout->count;
    mcax_span_t span = {index * slot, partner * slot, slot};
    if (layout->shape == RAGGED) { /* with gaps, unaligned, and some of them empty */
        span.size = index % 7 == 1 ? 0 : (index + 3) * PRIME * PRIME % (slot - 3);
        span.local += index % 3;
        span.remote += index % 4;
    } else if (layout->shape == ADJOINING && index % 100 == 99) { /* a one-byte gap ends each run of mergeable spans */
        span.size--;
    }
    return span;
}

/* Like expect_block, but checks the background only within the span's own slot. */
static void expect_slot(const struct buffer *buffer, const struct layout *layout, uint64_t background, size_t offset,
                        size_t size, uint64_t seed, size_t origin)
{
    size_t slot = offset - offset % layout->slot_size;
    EXPECT(is_untouched(buffer, slot, offset, background));
    EXPECT(part_has_pattern(buffer, offset, size, seed, origin));
    EXPECT(is_untouched(buffer, offset + size, slot + layout->slot_size, background));
}

/* Overwrites the list of spans as soon as the call returns, which mcax.h allows. */
static void move_layout(struct side *side, mcax_remote_t *remote, const struct layout *layout, char *base, bool is_put)
{
    mcax_span_t *spans = calloc(layout->count, sizeof *spans);
    EXPECT(spans);
    for (size_t i = 0; i < layout->count; i++)
        spans[i] = span_at(layout, i);
    OK(is_put ? mcax_putv(remote, base, spans, layout->count, side->done)
              : mcax_getv(remote, base, spans, layout->count, side->done));
    memset(spans, 0, layout->count * sizeof *spans);
    OK(await(side->done));
    free(spans);
}

static void move_every_layout(struct side *side)
{
    const struct layout *layout;
    for (size_t i = 0; (layout = layout_at(i)); i++) {
        struct buffer *local = buffer_new(side, layout->count * layout->slot_size, BLANK);
        mcax_remote_t *remote = attach_published(side);
        move_layout(side, remote, layout, local->data, false);
        for (size_t j = 0; j < layout->count; j++) {
            const mcax_span_t span = span_at(layout, j);
            expect_slot(local, layout, BLANK, span.local, span.size, TARGET_SEED, span.remote);
        }
        fill(local, INITIATOR_SEED);
        move_layout(side, remote, layout, local->data, true);
        wake_target(side);
        mcax_detach(remote);
        buffer_free(local);
    }
}

static void own_every_layout(struct side *side)
{
    const struct layout *layout;
    for (size_t i = 0; (layout = layout_at(i)); i++) {
        struct published_region published = publish_new_region(side, layout->count * layout->slot_size, READ_WRITE);
        await_initiator(side);
        for (size_t j = 0; j < layout->count; j++) {
            const mcax_span_t span = span_at(layout, j);
            expect_slot(published.buffer, layout, TARGET_SEED, span.remote, span.size, INITIATOR_SEED, span.local);
        }
        deregister_and_free(published);
    }
}

static void copy_one_source_many_times(struct side *side)
{
    enum { COPIES = 500, SIZE = 3001 };
    static mcax_span_t fan_in[COPIES], fan_out[COPIES];
    for (size_t i = 0; i < COPIES; i++) {
        fan_in[i] = (mcax_span_t){i * SIZE, LARGE - SIZE, SIZE};
        fan_out[i] = (mcax_span_t){0, i * SIZE, SIZE};
    }
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, COPIES * SIZE, BLANK);
    OK(mcax_getv(remote, local->data, fan_in, COPIES, NULL));
    for (size_t i = 0; i < COPIES; i++)
        EXPECT(part_has_pattern(local, i * SIZE, SIZE, TARGET_SEED, LARGE - SIZE));

    fill(local, INITIATOR_SEED);
    OK(mcax_putv(remote, local->data, fan_out, COPIES, NULL));
    OK(mcax_get(remote, 0, local->data, local->size, NULL));
    for (size_t i = 0; i < COPIES; i++)
        EXPECT(part_has_pattern(local, i * SIZE, SIZE, INITIATOR_SEED, 0));
}

/* ---- Many operations at once ---- */

enum { THREADS = 4, SLICE_SIZE = LARGE / THREADS };

static mcax_remote_t *shared_remote;

/* Starts an operation for each piece of this thread's slice of the region, and only then waits. */
static void transfer_slice(struct side *side, struct buffer *local, unsigned round, bool is_put)
{
    for (size_t i = round, at = 0, size; at < SLICE_SIZE; i++, at += size) {
        size = round % 3 == 1 ? SLICE_SIZE : round % 3 == 2 ? 1000 : mixed_size(i);
        size = size < SLICE_SIZE - at ? size : SLICE_SIZE - at;
        uint64_t offset = (uint64_t)side->thread * SLICE_SIZE + at;
        OK(is_put ? mcax_put(shared_remote, offset, local->data + at, size, side->done)
                  : mcax_get(shared_remote, offset, local->data + at, size, side->done));
    }
    OK(await(side->done));
}

static void rewrite_slice(struct side *side)
{
    struct buffer *local = buffer_new(side, SLICE_SIZE, BLANK);
    for (unsigned round = 0; round < rounds(9); round++) {
        uint64_t seed = round * THREADS + side->thread;
        set_failure_note("thread %u, round %u", side->thread, round);
        fill(local, seed);
        transfer_slice(side, local, round, true);
        fill(local, BLANK);
        transfer_slice(side, local, round + 1, false);
        EXPECT(has_pattern(local, seed));
    }
}

/* Deregisters before reading, which orders the reads after the puts in a way that ThreadSanitizer can see. */
static void expect_last_slices(struct published_region published)
{
    OK(mcax_deregister(published.region, patience_ms()));

    for (unsigned thread = 0; thread < THREADS; thread++)
        EXPECT(part_has_pattern(published.buffer, (size_t)thread * SLICE_SIZE, SLICE_SIZE,
                                (rounds(9) - 1) * THREADS + thread, 0));
}

static void rewrite_from_threads(struct side *side)
{
    shared_remote = attach_published(side);
    in_threads(side, THREADS, rewrite_slice);
    wake_target(side);
}

static void own_slices(struct side *side)
{
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    await_initiator(side);
    expect_last_slices(published);
}

static void rewrite_each_other(struct side *side)
{
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    rewrite_from_threads(side);
    expect_last_slices(published);
}

const struct test_case transfer_cases[] = {
    {"every_size_moves", "Puts and gets of every size move their bytes and no others, while the target makes no call.",
     move_every_size, own_every_size, SELF, TARGET_IDLE},
    {"every_size_moves_past_waiting_owner", "Puts and gets of every size work while the target waits in the library.",
     move_every_size, own_every_size, SELF, TARGET_WAITING},
    {"gigabytes_move", "Puts and gets past 2 and 4 GiB move every byte.", move_every_size, own_every_size,
     SELF | GIGABYTES, TARGET_WAITING},
    {"every_alignment_moves", "Neither end of a put or a get needs any alignment.", move_at_every_alignment, own_region,
     SELF},
    {"empty_transfer_succeeds", "A transfer of no bytes, no spans or only empty spans succeeds, and moves nothing.",
     move_nothing, own_region, SELF},
    {"any_local_buffer_will_do", "The local buffer may be of any kind, registered or not.",
     move_with_every_kind_of_buffer, own_region, SELF},
    {"scattered_spans_move",
     "Any number of spans move their bytes and no others, and the list may be reused on return.", move_every_layout,
     own_every_layout, SELF, TARGET_IDLE},
    {"scattered_spans_move_past_waiting_owner", "Any number of spans move while the target waits in the library.",
     move_every_layout, own_every_layout, SELF, TARGET_WAITING},
    {"gigabytes_of_spans_move", "Spans that add up to over 4 GiB move every byte.", move_every_layout, own_every_layout,
     SELF | GIGABYTES, TARGET_IDLE},
    {"spans_may_share_their_source", "Many spans may read the same bytes.", copy_one_source_many_times, own_region,
     SELF},
    {"threads_share_one_remote", "Many threads may use one remote, each with many operations unfinished.",
     rewrite_from_threads, own_slices, SELF | THREADED, TARGET_WAITING},
    {"transfers_cross", "Two processes may read and write each other's regions at once.", rewrite_each_other,
     rewrite_each_other, THREADED, TARGET_IDLE},
    {0},
};
