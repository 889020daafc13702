/*
 * Which way the bytes go, and who copies them, by the counters of both sides.
 *
 * A waiting thread offers its help only while it believes that it has a core. With adaptive_spin=false it always does,
 * so these cases do not depend on the machine's load.
 */
#include "observe.h"
#include "shared_steps.h"

#define ALWAYS_HAS_CORE "adaptive_spin=false"
#define NO_RING "btl_smcuda_prefer_ring=false"

static void skip_without_cma(const struct side *side)
{
    if (strcmp(expected_path(side), "smcuda:cma") != 0)
        skip_case("the kernel does not allow CMA");
}

/* ---- An owner that is away ---- */

static void count_bytes_on_path(struct side *side)
{
    static const struct {
        const char *path, *counter;
        bool is_zero_copy;
    } paths[] = {{"smcuda:mapped", "btl_smcuda_mapped_bytes", true},
                 {"smcuda:cma", "btl_smcuda_cma_bytes", true},
                 {"smcuda:copy", "packet_bytes", false},
                 {"tcp:messages", "packet_bytes", false},
                 {"ucx:messages", "packet_bytes", false},
                 {"ucx:rma", "btl_ucx_rma_bytes", true}};
    size_t i = 0;
    while (strcmp(paths[i].path, expected_path(side)) != 0)
        EXPECT(++i < COUNT_OF(paths));

    read_and_write(side, attach_published(side)); /* two gets and two puts */
    EXPECT_EQUAL(4 * LARGE, counter_of(side, paths[i].counter));
    EXPECT_EQUAL(paths[i].is_zero_copy ? 4 * LARGE : 0, counter_of(side, "zero_copy_bytes"));
    EXPECT_EQUAL(paths[i].is_zero_copy ? 0 : 4 * LARGE, counter_of(side, "packet_bytes"));
}

/* The signal is the region's last whole word. */
static void count_bytes_with_signal(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    const bool is_mapped = strcmp(expected_path(side), "smcuda:mapped") == 0;
    const bool is_direct = !strstr(expected_path(side), ":copy") && !strstr(expected_path(side), ":messages");
    const uint64_t word = LARGE / 8 * 8 - 8;
    struct buffer *local = buffer_new(side, MIB, INITIATOR_SEED);
    OK(mcax_put_signal(remote, 0, local->data, KIB, word, MCAX_ADD, 1, NULL));
    EXPECT_EQUAL(is_mapped ? 0 : KIB, counter_of(side, "packet_bytes"));
    OK(mcax_put_signal(remote, 0, local->data, MIB, word, MCAX_ADD, 1, NULL));
    EXPECT_EQUAL(is_direct ? MIB : 0, counter_of(side, "zero_copy_bytes"));
}

/* ---- An owner that waits ---- */

/* A scattered get has to be larger than a core's share of the caches for the ring to be preferred. */
#define REGION_SIZE (32 * MIB)
#define BLOCK_SIZE (32 * KIB)

enum { OWNER_IN_EVENT_LOOP = 1 << 0, OWNER_WITHOUT_HELPER = 1 << 1, INITIATOR_WITHOUT_HELPER = 1 << 2 };

static void connect_for_variant(struct side *side)
{
    bool has_helper = !(this_case->variant & (is_lead(side) ? INITIATOR_WITHOUT_HELPER : OWNER_WITHOUT_HELPER));
    open_and_connect(side, has_helper ? NULL : "btl_smcuda_use_helper=false");
}

static void own_region_and_wait(struct side *side)
{
    connect_for_variant(side);
    publish_new_region(side, REGION_SIZE, READ_WRITE);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, side->done));
    channel_barrier(side);
    channel_send(side, 0);
    if (this_case->variant & OWNER_IN_EVENT_LOOP)
        await_in_event_loop(side);
    else
        OK(await(side->done));
    channel_send(side, counter_of(side, "btl_smcuda_helped_bytes"));
}

/* Returns once the owner is asleep in its wait. */
static mcax_remote_t *attach_to_waiting_owner(struct side *side)
{
    connect_for_variant(side);
    skip_without_cma(side);
    mcax_remote_t *remote = attach_published(side);
    channel_barrier(side);
    channel_recv(side);
    await_other_side_asleep(side);
    return remote;
}

/* Ends the owner's wait, and returns the bytes that it has helped to copy. */
static uint64_t release_owner(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    return channel_recv(side);
}

static void get_scattered(mcax_remote_t *remote, struct buffer *local)
{
    mcax_span_t spans[REGION_SIZE / BLOCK_SIZE];
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        size_t offset = i * 37 % COUNT_OF(spans) * BLOCK_SIZE;
        spans[i] = (mcax_span_t){offset, offset, BLOCK_SIZE};
    }
    OK(mcax_getv(remote, local->data, spans, COUNT_OF(spans), NULL));
}

/* The owner helps only if it gets a core before the get is over, so this may take several. */
static void get_until_helped(struct side *side)
{
    mcax_remote_t *remote = attach_to_waiting_owner(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, BLANK);
    uint64_t bytes = 0;
    for (int64_t give_up = now_ms() + patience_ms() / 2; counter_of(side, "btl_smcuda_cma_bytes") == bytes;) {
        EXPECT(now_ms() < give_up);
        fill(local, BLANK);
        OK(mcax_get(remote, 0, local->data, REGION_SIZE, NULL));
        bytes += REGION_SIZE;
    }
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(bytes, counter_of(side, "btl_smcuda_cma_bytes") + release_owner(side));
    EXPECT_EQUAL(bytes, counter_of(side, "zero_copy_bytes"));
}

static void get_scattered_by_ring(struct side *side)
{
    mcax_remote_t *remote = attach_to_waiting_owner(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, BLANK);
    get_scattered(remote, local);
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(REGION_SIZE, counter_of(side, "packet_bytes"));
    release_owner(side);
}

/* A scattered get, a whole one, and a stream of small ones: an owner that waits could take part in each. */
static void get_unaided(struct side *side)
{
    enum { WORDS = 1000 };
    mcax_remote_t *remote = attach_to_waiting_owner(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, BLANK);
    get_scattered(remote, local);
    EXPECT(has_pattern(local, TARGET_SEED));
    OK(mcax_get(remote, 0, local->data, REGION_SIZE, NULL));
    for (size_t i = 0; i < WORDS; i++)
        OK(mcax_get(remote, 0, local->data, sizeof(uint64_t), NULL));

    const uint64_t bytes = 2 * REGION_SIZE + WORDS * sizeof(uint64_t);
    EXPECT_EQUAL(0, release_owner(side));
    EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
    EXPECT_EQUAL(bytes, counter_of(side, "btl_smcuda_cma_bytes"));
    EXPECT_EQUAL(bytes, counter_of(side, "zero_copy_bytes"));
}

/* Returns whether all of them went through the ring. */
static bool put_burst(struct side *side, mcax_remote_t *remote)
{
    static const uint64_t word = 1;
    uint64_t before = counter_of(side, "btl_smcuda_cma_bytes");
    for (size_t i = 0; i < 200; i++)
        OK(mcax_put(remote, i * sizeof word, &word, sizeof word, side->done));
    OK(await(side->done));
    return counter_of(side, "btl_smcuda_cma_bytes") == before;
}

/* A lone put must leave the owner asleep. */
static void put_stream_to_sleeper(struct side *side)
{
    mcax_remote_t *remote = attach_to_waiting_owner(side);
    uint64_t wakeups = counter_of(side, "btl_smcuda_wakeups");
    OK(mcax_put(remote, 0, "", 1, NULL));
    EXPECT_EQUAL(1, counter_of(side, "btl_smcuda_cma_bytes"));
    EXPECT_EQUAL(wakeups, counter_of(side, "btl_smcuda_wakeups"));

    for (int64_t give_up = now_ms() + patience_ms() / 2; !put_burst(side, remote);)
        EXPECT(now_ms() < give_up);
    release_owner(side);
}

/* ---- Large messages ---- */

enum sender { BLOCKS, POSTS_AND_WAITS, POSTS_AND_LEAVES, SENDERS };
enum { RING_IS_PREFERRED, RING_IS_OFF };

static void send_in_each_way(struct side *side)
{
    for (enum sender sender = 0; sender < SENDERS; sender++) {
        struct buffer *buffer = buffer_new(side, LARGE, sender);
        channel_barrier(side);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, LARGE, sender == BLOCKS ? NULL : side->done));
        if (sender == POSTS_AND_LEAVES)
            channel_barrier(side);
        OK(await(side->done));
    }
}

static void receive_from_each_sender(struct side *side)
{
    skip_without_cma(side);
    for (enum sender sender = 0; sender < SENDERS; sender++) {
        set_failure_note("sender %d", sender);
        uint64_t in_packets = counter_of(side, "packet_bytes"), direct = counter_of(side, "zero_copy_bytes");
        channel_barrier(side);
        await_arrival(side, TAG);
        await_other_side_asleep(side);
        recv_pattern(side, TAG, LARGE, sender);
        bool is_by_ring = sender != POSTS_AND_LEAVES && this_case->variant == RING_IS_PREFERRED;
        EXPECT_EQUAL(is_by_ring ? LARGE : 0, counter_of(side, "packet_bytes") - in_packets);
        EXPECT_EQUAL(is_by_ring ? 0 : LARGE, counter_of(side, "zero_copy_bytes") - direct);
        if (sender == POSTS_AND_LEAVES)
            channel_barrier(side);
    }
}

const struct test_case path_cases[] = {
    {"bytes_take_the_named_path", "While the owner is away, large puts and gets take the path that the remote names.",
     count_bytes_on_path, own_region},
    {"small_put_travels_with_its_signal", "Where the signal takes a packet, a small put goes ahead of it in packets.",
     count_bytes_with_signal, own_region},
    {"waiting_owner_shares_the_copy", "An owner that waits copies part of a large get, and no byte is copied twice.",
     get_until_helped, own_region_and_wait, BARE | FIRST_ONLY | THREADED, .settings = {ALWAYS_HAS_CORE}},
    {"waiting_owner_sends_scattered_blocks", "A large scattered get from an owner that waits goes through the ring.",
     get_scattered_by_ring, own_region_and_wait, BARE | FIRST_ONLY, .settings = {ALWAYS_HAS_CORE}},
    {"owner_in_event_loop_copies_nothing",
     "Gets from an owner that sleeps on mcax_arm's descriptor go by CMA alone.",
     get_unaided,
     own_region_and_wait,
     BARE | FIRST_ONLY,
     OWNER_IN_EVENT_LOOP,
     {ALWAYS_HAS_CORE}},
    {"owner_can_refuse_to_help",
     "Without prefer_ring, and without use_helper in the owner, gets go by CMA alone.",
     get_unaided,
     own_region_and_wait,
     BARE | FIRST_ONLY,
     OWNER_WITHOUT_HELPER,
     {ALWAYS_HAS_CORE, NO_RING}},
    {"initiator_can_refuse_help",
     "Without prefer_ring and use_helper in the initiator, gets go by CMA alone.",
     get_unaided,
     own_region_and_wait,
     BARE | FIRST_ONLY,
     INITIATOR_WITHOUT_HELPER,
     {ALWAYS_HAS_CORE, NO_RING}},
    {"stream_of_puts_moves_to_the_ring", "A stream of small puts wakes an owner that waits, and then takes the ring.",
     put_stream_to_sleeper, own_region_and_wait, BARE | FIRST_ONLY, .settings = {ALWAYS_HAS_CORE, "spin_time=100ms"}},
    {"message_path_follows_the_sender",
     "A large message takes the ring while its sender waits, in whichever call, and CMA while the sender is away.",
     receive_from_each_sender,
     send_in_each_way,
     FIRST_ONLY,
     RING_IS_PREFERRED,
     {ALWAYS_HAS_CORE}},
    {"messages_can_avoid_the_ring",
     "Without prefer_ring, a large message goes by CMA even while its sender waits.",
     receive_from_each_sender,
     send_in_each_way,
     FIRST_ONLY,
     RING_IS_OFF,
     {ALWAYS_HAS_CORE, NO_RING}},
    {0},
};
