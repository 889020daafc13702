/* mcax_register_ranges: many ranges that peers see as one region. batch_property.c tries random sets of ranges. */
#include "../harness.h"

#define INVALID(call) EXPECT_ERROR(side, MCAX_INVALID, call)

/* Most of the bytes are in ranges 3 and 6, which are of the side's own kind of memory even with MIXED_KINDS. */
static const size_t uneven_sizes[] = {0, 1, 4096, 70001, 0, 0, 300000, 7, 20000, 0};

static mcax_region_t *publish_ranges(struct side *side, const mcax_range_t *ranges, size_t count, unsigned access)
{
    mcax_region_t *region = NULL;
    OK(mcax_register_ranges(side->mcax, ranges, count, access, &region));
    channel_send_text(side, mcax_region_key(region));
    return region;
}

/* ---- Offsets ---- */

/* Gets blocks that end at, begin at and cross each boundary between two ranges: one at a time, and then as a vector. */
static void get_around_boundaries(struct side *side, mcax_remote_t *remote)
{
    enum { REACH = 9 };
    mcax_span_t spans[3 * COUNT_OF(uneven_sizes)];
    size_t count = 0, size = mcax_remote_size(remote);
    for (size_t i = 0, boundary = 0; i < COUNT_OF(uneven_sizes); boundary += uneven_sizes[i++]) {
        size_t before = boundary < REACH ? boundary : REACH, after = size - boundary < REACH ? size - boundary : REACH;
        const mcax_span_t blocks[] = {
            {0, boundary - before, before}, {0, boundary, after}, {0, boundary - before, before + after}};
        for (size_t j = 0; j < COUNT_OF(blocks); j++, count++)
            spans[count] = (mcax_span_t){count * 2 * REACH, blocks[j].remote, blocks[j].size};
    }

    struct buffer *singly = buffer_new(side, count * 2 * REACH, BLANK), *vector = buffer_new(side, singly->size, BLANK);
    OK(mcax_getv(remote, vector->data, spans, count, NULL));
    for (const mcax_span_t *span = spans; span < spans + count; span++) {
        set_failure_note("%zu bytes at offset %zu", (size_t)span->size, (size_t)span->remote);
        OK(mcax_get(remote, span->remote, singly->data + span->local, span->size, NULL));
        EXPECT(part_has_pattern(singly, span->local, span->size, TARGET_SEED, span->remote));
        EXPECT(part_has_pattern(vector, span->local, span->size, TARGET_SEED, span->remote));
    }
}

static void use_uneven_ranges(struct side *side)
{
    for (enum range_kinds kinds = ONE_KIND; kinds <= MIXED_KINDS; kinds++) {
        mcax_remote_t *remote = attach_published(side);
        size_t size = channel_recv(side);
        EXPECT_EQUAL(size, mcax_remote_size(remote));
        EXPECT_EQUAL(COUNT_OF(uneven_sizes), mcax_remote_range_count(remote));
        EXPECT_EQUAL(0, mcax_remote_range_size(remote));
        read_and_write(side, remote);
        get_around_boundaries(side, remote);

        struct buffer *local = buffer_new(side, size, INITIATOR_SEED);
        const mcax_span_t halves[] = {{size / 2, size / 2, size - size / 2}, {0, 0, size / 2}};
        OK(mcax_putv(remote, local->data, halves, COUNT_OF(halves), NULL));
        EXPECT_ERROR(side, MCAX_DENIED, mcax_put(remote, 1, local->data, size, NULL));
        channel_barrier(side);

        channel_barrier(side);
        for (size_t offset = 0; offset < size; offset += 4000)
            EXPECT_STATUS(MCAX_REVOKED, mcax_put(remote, offset, local->data + offset, 1, NULL));
        mcax_detach(remote);
        channel_barrier(side);
    }
}

static void own_uneven_ranges(struct side *side)
{
    for (enum range_kinds kinds = ONE_KIND; kinds <= MIXED_KINDS; kinds++) {
        struct range_set set =
            range_set_new(side, uneven_sizes, COUNT_OF(uneven_sizes), kinds, TARGET_SEED, READ_WRITE);
        channel_send_text(side, mcax_region_key(set.region));
        channel_send(side, set.size);
        channel_barrier(side);
        EXPECT(range_set_has_pattern(&set, INITIATOR_SEED));

        OK(mcax_deregister(set.region, patience_ms()));
        set.region = NULL;
        range_set_fill(&set, BLANK);
        channel_barrier(side);
        channel_barrier(side);
        EXPECT(range_set_has_pattern(&set, BLANK));
        range_set_free(&set);
    }
}

/* ---- Many ranges, ranges that overlap, and none at all ---- */

/* So many that their rkeys cannot fit in one frame. */
enum { TILES = 3000, TILE_SIZE = 40 };

static void read_tiles_and_aliases(struct side *side)
{
    mcax_remote_t *tiles = attach_published(side), *aliases = attach_published(side);
    struct buffer *local = buffer_new(side, TILES * TILE_SIZE, BLANK);
    EXPECT_EQUAL(TILES, mcax_remote_range_count(tiles));
    EXPECT_EQUAL(TILE_SIZE, mcax_remote_range_size(tiles));
    OK(mcax_get(tiles, 0, local->data, local->size, NULL));
    for (size_t i = 0; i < TILES; i++)
        EXPECT(part_has_pattern(local, i * TILE_SIZE, TILE_SIZE, TARGET_SEED, (TILES - 1 - i) * TILE_SIZE));

    /* The second range of `aliases` begins half-way through the first. */
    fill(local, INITIATOR_SEED);
    OK(mcax_put(aliases, 0, local->data, TILE_SIZE, NULL));
    OK(mcax_get(aliases, TILE_SIZE, local->data, TILE_SIZE, NULL));
    EXPECT(part_has_pattern(local, 0, TILE_SIZE / 2, INITIATOR_SEED, TILE_SIZE / 2));
    EXPECT(part_has_pattern(local, TILE_SIZE / 2, TILE_SIZE / 2, TARGET_SEED, TILE_SIZE));

    for (size_t count = 0; count < 3; count++) {
        mcax_remote_t *empty = attach_on_any_path(side);
        EXPECT_EQUAL(count, mcax_remote_range_count(empty));
        EXPECT_EQUAL(0, mcax_remote_size(empty));
        OK(mcax_get(empty, 0, local->data, 0, NULL));
        EXPECT_ERROR(side, MCAX_DENIED, mcax_get(empty, 0, local->data, 1, NULL));
    }
}

/* The tiles are one buffer, backwards. */
static void own_tiles_and_aliases(struct side *side)
{
    static mcax_range_t tiles[TILES];
    char *data = buffer_new(side, TILES * TILE_SIZE, TARGET_SEED)->data;
    for (size_t i = 0; i < TILES; i++)
        tiles[i] = (mcax_range_t){data + (TILES - 1 - i) * TILE_SIZE, TILE_SIZE};
    publish_ranges(side, tiles, TILES, MCAX_READ);
    memset(tiles, 0, sizeof tiles);
    publish_ranges(side, (mcax_range_t[]){{data, TILE_SIZE}, {data + TILE_SIZE / 2, TILE_SIZE}}, 2, READ_WRITE);
    for (size_t count = 0; count < 3; count++)
        publish_ranges(side, (mcax_range_t[]){{NULL, 0}, {data, 0}}, count, READ_WRITE);
}

/* The answer to each attach takes many frames, and the revocation comes before, among or after them. */
static void revoke_tiles_amid_attach(struct side *side)
{
    enum { COUNT = 20 * TILES };
    static mcax_range_t tiles[COUNT];
    struct buffer *buffer = buffer_new(side, 2 * COUNT, TARGET_SEED);
    for (size_t i = 0; i < COUNT; i++)
        tiles[i] = (mcax_range_t){buffer->data + 2 * i, 1};
    for (unsigned round = 0; round < rounds(3); round++) {
        fill(buffer, TARGET_SEED);
        mcax_region_t *region = publish_ranges(side, tiles, COUNT, READ_WRITE);
        channel_barrier(side);
        if (round % 3 > 0) /* a stopped initiator reads no frame, so the answer is left half sent */
            stop_peer(side);
        sleep_ms((int)(round % 3));
        OK(mcax_revoke(region, side->done));
        resume_peer(side);
        OK(await(side->done));
        OK(mcax_deregister(region, 0));
        fill(buffer, BLANK);
        channel_barrier(side);
        EXPECT(has_pattern(buffer, BLANK));
    }
}

static void put_while_attaching(struct side *side)
{
    for (unsigned round = 0; round < rounds(3); round++) {
        mcax_remote_t *remote = attach_published_later(side);
        OK(mcax_put(remote, TILES, "ab", 2, side->done));
        channel_barrier(side);
        EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, await(side->done));
        channel_barrier(side);
        EXPECT_ERROR(side, MCAX_REVOKED, mcax_put(remote, 0, "ab", 2, NULL));
        mcax_detach(remote);
    }
    EXPECT_EQUAL(0, counter_of(side, "remotes") + counter_of(side, "peers_lost"));
}

/* ---- Atomics ---- */

/*
 * The region's ranges, and where each begins:
 *    0  3 bytes of host memory, which shift every later offset
 *    3  words 0 and 1, and half of word 2
 *   23  the rest of word 2, and word 3; it adjoins the previous range in memory
 *   35  16 bytes of the side's own kind, which may be GPU memory
 */
enum { FIRST_WORD = 3, SPLIT_WORD = 19, LAST_WORD = 27, OWN_KIND = 35 };

static void change_words_in_ranges(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    uint64_t old = 0;
    OK(mcax_atomic(remote, FIRST_WORD, 8, MCAX_ADD, 5, &old, NULL));
    EXPECT_EQUAL(10, old);
    OK(mcax_compare_swap(remote, LAST_WORD, 8, 40, 45, &old, NULL));
    EXPECT_EQUAL(40, old);
    OK(mcax_atomic(remote, SPLIT_WORD, 4, MCAX_ADD, 5, &old, NULL));
    EXPECT_EQUAL(30, old);

    INVALID(mcax_atomic(remote, 0, 4, MCAX_ADD, 1, NULL, NULL));
    INVALID(mcax_atomic(remote, 8, 8, MCAX_ADD, 1, NULL, NULL));
    INVALID(mcax_atomic(remote, SPLIT_WORD, 8, MCAX_ADD, 1, NULL, NULL));
    INVALID(mcax_compare_swap(remote, SPLIT_WORD, 8, 35, 1, NULL, NULL));
    EXPECT_STATUS(side->memory == &gpu_memory ? MCAX_INVALID : MCAX_OK,
                  mcax_atomic(remote, OWN_KIND, 8, MCAX_OR, 0, NULL, NULL));
    channel_barrier(side);
}

static void own_words_in_ranges(struct side *side)
{
    char *shift = buffer_of(side, host_kind(side), 3, BLANK)->data;
    char *words = buffer_of(side, host_kind(side), 32, BLANK)->data;
    memcpy(words, (uint64_t[]){10, 20, 30, 40}, 32);
    const mcax_range_t ranges[] = {{shift, 3}, {words, 20}, {words + 20, 12}, {buffer_new(side, 16, BLANK)->data, 16}};
    mcax_region_t *region = publish_ranges(side, ranges, COUNT_OF(ranges), READ_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(memcmp(words, (uint64_t[]){15, 20, 35, 45}, 32) == 0 && host_has_pattern(shift, 3, BLANK));
}

/* ---- Rights, lifetimes and bad arguments ---- */

static void attach_without_access(struct side *side)
{
    char key[MAX_TEXT], byte;
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    EXPECT_ERROR(side, MCAX_DENIED, mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT(!remote);
    if (EXPECT_EITHER(MCAX_OK, MCAX_DENIED, mcax_attach_later(side->mcax, key, &remote)) == MCAX_OK)
        EXPECT_ERROR(side, MCAX_DENIED, mcax_get(remote, 0, &byte, 1, NULL));
}

static void own_ranges_without_access(struct side *side)
{
    publish_ranges(side, &(mcax_range_t){buffer_new(side, SMALL, TARGET_SEED)->data, SMALL}, 1, 0);
}

static void register_bad_ranges(struct side *side)
{
    mcax_t *mcax = side->mcax;
    mcax_region_t *region = NULL;
    char *blocks[] = {library_memory.allocate(mcax, SMALL), library_memory.allocate(mcax, SMALL)};
    mcax_range_t ranges[] = {{blocks[0], SMALL}, {blocks[1] + 1, 1}, {NULL, 1}};
    INVALID(mcax_register_ranges(NULL, ranges, 2, MCAX_READ, &region));
    INVALID(mcax_register_ranges(mcax, NULL, 2, MCAX_READ, &region));
    INVALID(mcax_register_ranges(mcax, ranges, 2, MCAX_READ, NULL));
    INVALID(mcax_register_ranges(mcax, ranges, 2, MCAX_READ | 4, &region));
    INVALID(mcax_register_ranges(mcax, ranges, 3, MCAX_READ, &region));
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_register_ranges(mcax, ranges, SIZE_MAX, MCAX_READ, &region));
    ranges[2] = (mcax_range_t){blocks[0], SIZE_MAX};
    INVALID(mcax_register_ranges(mcax, ranges, 3, MCAX_READ, &region));
    const mcax_range_t half = {&region, SIZE_MAX / 2 + 1};
    INVALID(mcax_register_ranges(mcax, (mcax_range_t[]){half, half}, 2, MCAX_READ, &region));
    EXPECT(!region && counter_of(side, "regions") == 0);
    EXPECT(mcax_remote_range_count(NULL) == 0 && mcax_remote_range_size(NULL) == 0);

    /* The failed calls hold no block, and one that succeeds holds each. */
    OK(mcax_register_ranges(mcax, ranges, 2, MCAX_READ, &region));
    EXPECT_EQUAL(1, counter_of(side, "regions"));
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        EXPECT_ERROR(side, MCAX_BUSY, mcax_free(mcax, blocks[i]));
    OK(mcax_deregister(region, 0));
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        OK(mcax_free(mcax, blocks[i]));
}

const struct test_case ranges_cases[] = {
    {"ranges_form_one_region",
     "Ranges of any sizes and kinds of memory have one key, one run of offsets and one revocation.", use_uneven_ranges,
     own_uneven_ranges, SELF},
    {"ranges_may_be_many_overlap_or_be_empty", "A region may have thousands of ranges, ranges that overlap, or none.",
     read_tiles_and_aliases, own_tiles_and_aliases, SELF},
    {"ranges_are_revoked_amid_an_attach", "A revocation ends the attach of very many ranges, and keeps the peer.",
     revoke_tiles_amid_attach, put_while_attaching, ONCE_PER_BTL},
    {"ranges_keep_atomics_whole", "An atomic's word must lie in one host range, and be aligned in memory.",
     change_words_in_ranges, own_words_in_ranges, SELF},
    {"ranges_without_access_deny_attach", "No peer can attach a region that has no rights.", attach_without_access,
     own_ranges_without_access, SELF | ONCE_PER_BTL},
    {"ranges_are_checked_and_held",
     "A bad range gives MCAX_INVALID, and mcax_free refuses a block that a registered range lies in.",
     register_bad_ranges, .flags = FIRST_ONLY},
    {0},
};
