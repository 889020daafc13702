/*
 * Seeded property tests of mcax_read and mcax_write. The lead applies each call to a model of every region, with a
 * plain loop, and then compares all the regions' bytes with their models. An owner reports a digest of its own memory,
 * so the comparison does not depend on any transfer.
 *
 * The pieces of one call are copied in no particular order, so no two may have the same destination. Their sources may
 * overlap.
 */
#include "../harness.h"

enum { MAX_RANGES = 12, MAX_BATCHES = 4, MAX_SPANS = 1500, OWNERS = 3, LOCALS = 2 };
/* What the lead asks of an owner, on the channel. */
enum { NEW_REGION, SEND_DIGEST, FINISH };

/* ---- Regions, and their models ---- */

/* Cuts `size` bytes into ranges at random. Many of them are empty or tiny. */
static struct range_set random_ranges(const struct side *side, uint64_t seed, size_t size, unsigned access)
{
    uint64_t random = seed;
    size_t sizes[MAX_RANGES], count = 1 + random_below(&random, MAX_RANGES), left = size;
    bool is_even = random_below(&random, 4) == 0;
    for (size_t i = 0; i + 1 < count; left -= sizes[i++]) {
        const size_t bounds[] = {0, 20, left / 8, left / 2};
        sizes[i] = is_even ? size / count : random_below(&random, bounds[random_below(&random, COUNT_OF(bounds))] + 1);
    }
    sizes[count - 1] = left;
    return range_set_new(side, sizes, count, seed % 2 ? MIXED_KINDS : ONE_KIND, seed, access);
}

static uint64_t digest_of(const char *bytes, size_t size)
{
    uint64_t digest = 0;
    for (size_t at = 0; at < size; at += sizeof digest) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, size - at < sizeof word ? size - at : sizeof word);
        digest = (digest ^ word) * 0x9e3779b97f4a7c15;
        digest ^= digest >> 32;
    }
    return digest;
}

static uint64_t digest_of_ranges(const struct range_set *set)
{
    char *contents = range_set_contents(set);
    uint64_t digest = digest_of(contents, set->size);
    free(contents);
    return digest;
}

static void serve_lead(struct side *side)
{
    struct range_set set = {0};
    for (uint64_t request; (request = channel_recv(side)) != FINISH;) {
        if (request == SEND_DIGEST) {
            channel_send(side, digest_of_ranges(&set));
            continue;
        }
        uint64_t seed = channel_recv(side);
        range_set_free(&set);
        set = random_ranges(side, seed, channel_recv(side), READ_WRITE);
        channel_send_text(side, mcax_region_key(set.region));
    }
    range_set_free(&set);
}

/* The lead's view of a region. */
struct modelled_region {
    struct side *owner;    /* NULL if the region is the lead's own */
    struct range_set set;  /* only if it is the lead's own */
    mcax_remote_t *remote; /* NULL for a local region */
    struct buffer *model;
    size_t claimed; /* the bytes below this offset are destinations of the call that is being made up */
};

static struct side peers[OWNERS - 1];
static struct modelled_region remotes[OWNERS], locals[LOCALS];

static struct modelled_region new_peer_region(struct side *owner, uint64_t seed, size_t size)
{
    channel_send(owner, NEW_REGION);
    channel_send(owner, seed);
    channel_send(owner, size);
    mcax_remote_t *remote = (seed & 2 ? attach_published_later : attach_on_any_path)(owner);
    return (struct modelled_region){owner, .remote = remote, buffer_of(owner, &malloc_memory, size, seed)};
}

/* With any rights, the lead also attaches it. */
static struct modelled_region new_own_region(struct side *side, uint64_t seed, size_t size, unsigned access)
{
    struct modelled_region region = {.set = random_ranges(side, seed, size, access),
                                     .model = buffer_of(side, &malloc_memory, size, seed)};
    if (access)
        OK(mcax_attach(side->mcax, mcax_region_key(region.set.region), &region.remote, NULL));
    return region;
}

static void free_region(struct modelled_region *region)
{
    mcax_detach(region->remote);
    range_set_free(&region->set);
    buffer_free(region->model);
}

static void expect_like_model(const struct modelled_region *region)
{
    if (region->owner) {
        channel_send(region->owner, SEND_DIGEST);
        EXPECT_EQUAL(digest_of(region->model->data, region->model->size), channel_recv(region->owner));
        return;
    }
    char *contents = range_set_contents(&region->set);
    if (memcmp(contents, region->model->data, region->set.size) != 0) {
        size_t wrong = 0;
        while (contents[wrong] == region->model->data[wrong])
            wrong++;
        fail_at(PLACE_AT(__LINE__), "byte %zu of the lead's %s region differs from the model", wrong,
                region->remote ? "attached" : "local");
    }
    free(contents);
}

/* ---- Making up batches ---- */

/* A batch has a dimension for its spans, and one for each stride. */
enum { MAX_DIMENSIONS = 1 + MCAX_MAX_STRIDES };

/* How many spans and repeats a batch has, and the most bytes in a span. */
struct shape {
    size_t dimensions;
    uint64_t counts[MAX_DIMENSIONS], span_size;
};

/* Where one side's pieces lie: the distance between neighbours in each dimension, and the bytes that all of them span.
 */
struct layout {
    uint64_t steps[MAX_DIMENSIONS], extent;
};

static struct shape random_shape(uint64_t *random)
{
    struct shape shape = {.dimensions = 1 + random_below(random, MAX_DIMENSIONS)};
    shape.span_size = 1 + random_below(random, (uint64_t)2 << random_below(random, 19 - 2 * shape.dimensions));
    for (size_t i = 0; i < shape.dimensions; i++)
        shape.counts[i] = random_below(random, 40) == 0 ? 0 : 1 + random_below(random, 24 / shape.dimensions);
    return shape;
}

/*
 * Nests the dimensions in a random order, often with no gaps, so that pieces adjoin and may be merged. In a source, a
 * step may also be so short that repeats overlap, or 0.
 */
static struct layout random_layout(uint64_t *random, const struct shape *shape, bool is_source)
{
    size_t order[MAX_DIMENSIONS] = {0};
    for (size_t i = 0; i < shape->dimensions; i++) {
        size_t other = random_below(random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    struct layout layout = {.extent = shape->span_size};
    for (size_t i = 0; i < shape->dimensions; i++) {
        uint64_t step = layout.extent + (random_below(random, 2) ? 0 : random_below(random, 9)),
                 count = shape->counts[order[i]];
        if (is_source && random_below(random, 5) == 0)
            step = random_below(random, 2) * random_below(random, step);
        layout.steps[order[i]] = step;
        layout.extent += count ? (count - 1) * step : 0;
    }
    return layout;
}

/* One call's batches, with their lists and regions. */
static struct {
    bool is_write;
    size_t count;
    mcax_batch_t batches[MAX_BATCHES];
    mcax_span_t spans[MAX_BATCHES][MAX_SPANS];
    mcax_stride_t strides[MAX_BATCHES][MCAX_MAX_STRIDES];
    struct modelled_region *local[MAX_BATCHES], *remote[MAX_BATCHES];
} call;

static void begin_call(bool is_write)
{
    call.is_write = is_write;
    call.count = 0;
    for (size_t i = 0; i < OWNERS; i++)
        remotes[i].claimed = 0;
    for (size_t i = 0; i < LOCALS; i++)
        locals[i].claimed = 0;
}

/* A random place for `extent` bytes in the region, from `lowest` on. It is often the first or the last possible. */
static uint64_t random_start(uint64_t *random, const struct modelled_region *region, uint64_t lowest, uint64_t extent)
{
    uint64_t room = region->model->size - lowest - extent, choice = random_below(random, 8);
    return lowest + (choice == 0 ? 0 : choice == 1 ? room : random_below(random, room / choice * 2 + 1));
}

/* Adds a batch of this shape to the call, with random layouts, and returns false if they do not fit the regions. */
static bool add_batch(uint64_t *random, const struct shape *shape, struct modelled_region *local,
                      struct modelled_region *remote)
{
    struct layout here = random_layout(random, shape, call.is_write),
                  there = random_layout(random, shape, !call.is_write);
    if (local->claimed + here.extent > local->model->size || remote->claimed + there.extent > remote->model->size)
        return false;
    uint64_t local_start = random_start(random, local, local->claimed, here.extent),
             remote_start = random_start(random, remote, remote->claimed, there.extent);
    if (call.is_write)
        remote->claimed = remote_start + there.extent;
    else
        local->claimed = local_start + here.extent;

    mcax_span_t *spans = call.spans[call.count];
    mcax_stride_t *strides = call.strides[call.count];
    bool is_ragged = random_below(random, 2), is_reversed = random_below(random, 4) == 0;
    for (uint64_t i = 0; i < shape->counts[0]; i++) {
        uint64_t slack = is_ragged ? random_below(random, shape->span_size + 1) : 0;
        uint64_t remote_index = is_reversed ? shape->counts[0] - 1 - i : i;
        spans[i].local = local_start + i * here.steps[0] + random_below(random, slack + 1);
        spans[i].remote = remote_start + remote_index * there.steps[0] + random_below(random, slack + 1);
        spans[i].size = shape->span_size - slack;
    }
    for (size_t i = 1; i < shape->dimensions; i++)
        strides[i - 1] = (mcax_stride_t){shape->counts[i], here.steps[i], there.steps[i]};

    call.local[call.count] = local;
    call.remote[call.count] = remote;
    call.batches[call.count++] =
        (mcax_batch_t){local->set.region, remote->remote, spans, shape->counts[0], strides, shape->dimensions - 1};
    return true;
}

/* ---- Making the call, and checking it ---- */

/* The plain loop. */
static void apply_to_models(const mcax_batch_t *batch, char *local, char *remote)
{
    uint64_t repeats = 1;
    for (size_t i = 0; i < batch->stride_count; i++)
        repeats *= batch->strides[i].count;
    for (uint64_t repeat = 0; repeat < repeats; repeat++) {
        char *here = local, *there = remote;
        for (uint64_t i = 0, rest = repeat; i < batch->stride_count; rest /= batch->strides[i++].count) {
            here += rest % batch->strides[i].count * batch->strides[i].local;
            there += rest % batch->strides[i].count * batch->strides[i].remote;
        }
        for (const mcax_span_t *span = batch->spans; span < batch->spans + batch->span_count; span++) {
            if (call.is_write)
                memcpy(there + span->remote, here + span->local, span->size);
            else
                memcpy(here + span->local, there + span->remote, span->size);
        }
    }
}

/* `done` may be NULL. The lists are overwritten as soon as the call returns. */
static void make_call_and_compare(mcax_completion_t *done)
{
    for (size_t i = 0; i < call.count; i++)
        apply_to_models(&call.batches[i], call.local[i]->model->data, call.remote[i]->model->data);
    OK((call.is_write ? mcax_write : mcax_read)(call.batches, call.count, done));
    for (size_t i = 0; i < call.count; i++)
        memset(call.spans[i], 0xff, call.batches[i].span_count * sizeof(mcax_span_t));
    memset(call.strides, 0xff, sizeof call.strides);
    memset(call.batches, 0xff, sizeof call.batches);
    if (done)
        OK(await(done));
    for (size_t i = 0; i < call.count; i++) {
        expect_like_model(call.local[i]);
        expect_like_model(call.remote[i]);
    }
}

/* ---- The cases ---- */

static void try_random_calls(struct side *side, uint64_t seed)
{
    uint64_t random = seed;
    for (size_t i = 0; i < OWNERS + LOCALS; i++) {
        const uint64_t pattern = random_below(&random, BLANK), size = 100000 + random_below(&random, 200000);
        if (i >= OWNERS)
            locals[i - OWNERS] = new_own_region(side, pattern, size, 0);
        else if (i < COUNT_OF(peers) && peers[i].mcax)
            remotes[i] = new_peer_region(&peers[i], pattern, size);
        else
            remotes[i] = new_own_region(side, pattern, size, READ_WRITE);
    }

    for (unsigned i = 0; i < 15; i++) {
        set_failure_note("seed %llu, call %u", (unsigned long long)seed, i);
        begin_call(random_below(&random, 2));
        for (size_t wanted = 1 + random_below(&random, MAX_BATCHES), tries = 0; call.count < wanted && tries < 50;
             tries++) {
            struct shape shape = random_shape(&random);
            struct modelled_region *local = &locals[random_below(&random, LOCALS)];
            add_batch(&random, &shape, local, &remotes[random_below(&random, OWNERS)]);
        }
        make_call_and_compare(random_below(&random, 2) ? side->done : NULL);
    }

    for (size_t i = 0; i < OWNERS; i++)
        free_region(&remotes[i]);
    for (size_t i = 0; i < LOCALS; i++)
        free_region(&locals[i]);
}

/* The owners are two peers, and the lead itself. Where the peer is a thread, the lead stands in for the second. */
static void compare_random_batches(struct side *side)
{
    peers[0] = *side;
    if (!this_configuration->is_self)
        peers[1] = start_peer(side, 1);
    for (uint64_t seed = 0; seed < rounds(4) * (is_full_run() ? 5 : 1); seed++)
        try_random_calls(side, seed);
    for (size_t i = 0; i < COUNT_OF(peers) && peers[i].mcax; i++)
        channel_send(&peers[i], FINISH);
    if (peers[1].mcax)
        dismiss_peer(&peers[1]);
}

/*
 * The core describes at most 512 spans in a packet. It expands a batch in windows of at most 8,192 pieces, or 65,536
 * for GPU memory. These shapes fall just short of those sizes, meet them and cross them.
 */
static const struct shape boundary_shapes[] = {
    {1, {511}, 90},     {2, {512, 2}, 40},    {2, {513, 3}, 40},    {3, {MAX_SPANS, 2, 3}, 9},
    {2, {1, 8191}, 9},  {3, {4, 64, 32}, 9},  {3, {3, 1, 2731}, 9}, {5, {7, 5, 11, 3, 15}, 5},
    {2, {16, 4096}, 3}, {3, {3, 7, 3121}, 3},
};
enum { GPU_SHAPES = 2 }; /* the last ones */

static void compare_long_batches(struct side *side)
{
    enum { SIZE = 1200000 };
    for (uint64_t seed = 0; seed < rounds(1) * 2; seed++) {
        uint64_t random = seed;
        remotes[0] = new_peer_region(side, 2 * random_below(&random, BLANK / 2) + seed % 2, SIZE);
        locals[0] = new_own_region(side, 2 * random_below(&random, BLANK / 2) + seed % 2, SIZE, 0);
        for (size_t i = 0; i < COUNT_OF(boundary_shapes); i++) {
            const struct shape *shape = &boundary_shapes[i];
            if (i >= COUNT_OF(boundary_shapes) - GPU_SHAPES && side->memory != &gpu_memory && !is_full_run())
                continue;
            set_failure_note("seed %llu, shape %zu", (unsigned long long)seed, i);
            begin_call((seed / 2 + seed + i) % 2);
            EXPECT(add_batch(&random, shape, &locals[0], &remotes[0]));
            make_call_and_compare(side->done);
        }
        free_region(&remotes[0]);
        free_region(&locals[0]);
    }
    channel_send(side, FINISH);
}

const struct test_case batch_property_cases[] = {
    {"batch_moves_what_a_loop_would",
     "Random batches over random ranges, with several owners, move the bytes that a plain loop would.",
     compare_random_batches, serve_lead, SELF},
    {"batch_of_many_pieces_moves_what_a_loop_would",
     "So do batches of more spans than one packet describes, and of more pieces than are expanded at once.",
     compare_long_batches, serve_lead, SELF},
    {0},
};
