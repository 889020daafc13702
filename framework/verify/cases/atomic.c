/* Remote atomics, alone and under contention. Bad widths, offsets and access rights are tested in argument.c. */
#include "../harness.h"

#include <sched.h>

#define AT(field) offsetof(struct words, field)

/*
 * The target's region. `narrow` and `neighbour` are adjacent, so an operation that is too wide on one corrupts the
 * other. `guarded` is a plain counter that `lock` protects.
 */
struct words {
    _Atomic(uint64_t) wide;
    _Atomic(uint32_t) narrow, neighbour;
    _Atomic(uint64_t) lock;
    uint64_t guarded;
};

enum { PEERS = 3, THREADS = 2 };

static struct words *words;
static mcax_remote_t *remote;
static _Atomic(uint64_t) local_total; /* what this process's threads have added up, for the lead to check */

static void create_words(const struct side *side)
{
    words = host_kind(side)->allocate(side->mcax, sizeof *words);
    EXPECT(words);
    *words = (struct words){0};
}

static void attach_words(struct side *side)
{
    remote = attach_on_any_path(side);
    if (host_kind(side) == side->memory)
        EXPECT_TEXT(expected_path(side), mcax_remote_path(remote));
}

static void own_words(struct side *side)
{
    create_words(side);
    publish_region(side, words, sizeof *words, READ_WRITE);
}

/* ---- One at a time ---- */

/*
 * Operations to apply in order to a word that starts at 0, each with the word's value afterwards. The table also works
 * for 4-byte words, with the upper halves masked off.
 */
static const struct {
    mcax_atomic_op_t op;
    uint64_t value, result;
} steps[] = {
    {MCAX_SWAP, 0x80000001fffffffe, 0x80000001fffffffe},
    {MCAX_ADD, 0x0000000100000003, 0x8000000300000001},
    {MCAX_OR, 0x8f0000018f000001, 0x8f0000038f000001},
    {MCAX_AND, 0xf3fffffef3fffffe, 0x8300000283000000},
    {MCAX_XOR, 0x0600000306000003, 0x8500000185000003},
    {MCAX_ADD, UINT64_MAX, 0x8500000185000002},
    {MCAX_ADD, 0x7afffffe7afffffe, 0},
};

/* Checks that the word at `offset` has `value`, and that the rest of the region is zero. */
static void expect_only_word(size_t offset, size_t width, uint64_t value)
{
    unsigned char expected[sizeof(struct words)] = {0}, actual[sizeof expected];
    uint32_t narrow = (uint32_t)value;
    memcpy(expected + offset, width == 4 ? (void *)&narrow : (void *)&value, width);
    OK(mcax_get(remote, 0, actual, sizeof actual, NULL));
    EXPECT(memcmp(expected, actual, sizeof actual) == 0);
}

static void apply_steps(size_t offset, size_t width, bool wants_old)
{
    const uint64_t mask = UINT64_MAX >> (64 - 8 * width);
    uint64_t before = 0;
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        set_failure_note("step %zu on %zu bytes at %zu", i, width, offset);
        uint64_t old = UINT64_MAX, after = steps[i].result & mask;
        OK(mcax_atomic(remote, offset, width, steps[i].op, steps[i].value & mask, wants_old ? &old : NULL, NULL));
        EXPECT_EQUAL(wants_old ? before : UINT64_MAX, old);
        expect_only_word(offset, width, after);
        before = after;
    }
}

static void apply_every_operation(struct side *side)
{
    attach_words(side);
    for (int wants_old = 0; wants_old <= 1; wants_old++) {
        apply_steps(AT(wide), 8, wants_old);
        apply_steps(AT(narrow), 4, wants_old);
        apply_steps(AT(neighbour), 4, wants_old);
        apply_steps(sizeof(struct words) - 8, 8, wants_old);
    }
}

static void compare_and_swap_word(size_t offset, size_t width)
{
    const uint64_t top_bit = (uint64_t)1 << (8 * width - 1), value = top_bit | 5;
    uint64_t old = UINT64_MAX;
    set_failure_note("%zu bytes", width);
    OK(mcax_compare_swap(remote, offset, width, 0, value, &old, NULL));
    EXPECT_EQUAL(0, old);
    OK(mcax_compare_swap(remote, offset, width, value ^ top_bit, 7, &old, NULL));
    EXPECT_EQUAL(value, old);
    OK(mcax_compare_swap(remote, offset, width, value ^ 1, 7, NULL, NULL));
    expect_only_word(offset, width, value);
    OK(mcax_compare_swap(remote, offset, width, value, 0, NULL, NULL));
    expect_only_word(offset, width, 0);
}

static void compare_and_swap(struct side *side)
{
    attach_words(side);
    compare_and_swap_word(AT(wide), 8);
    compare_and_swap_word(AT(narrow), 4);
}

static void use_shifted_region(struct side *side)
{
    attach_words(side);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_atomic(remote, 0, 4, MCAX_ADD, 1, NULL, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_atomic(remote, 8, 8, MCAX_ADD, 1, NULL, NULL));
    OK(mcax_atomic(remote, AT(neighbour) - 1, 4, MCAX_ADD, 2, NULL, NULL));
    OK(mcax_atomic(remote, AT(lock) - 1, 8, MCAX_ADD, 3, NULL, NULL));
    channel_barrier(side);
}

/* The region starts one byte into the struct, so offsets that look aligned are misaligned in the target's memory. */
static void own_shifted_region(struct side *side)
{
    create_words(side);
    publish_region(side, (char *)words + 1, sizeof *words - 1, READ_WRITE);
    channel_barrier(side);
    EXPECT(words->wide == 0 && words->narrow == 0 && words->neighbour == 2 && words->lock == 3);
}

/* ---- Many at once ---- */

/* Every fetch-and-add is started before the one wait, and each must return a different old value. */
static void start_many_atomics(struct side *side)
{
    enum { COUNT = 5000 };
    static uint64_t old_values[COUNT];
    static bool is_seen[COUNT];
    attach_words(side);
    for (size_t i = 0; i < COUNT; i++)
        OK(mcax_atomic(remote, AT(wide), 8, MCAX_ADD, 1, &old_values[i], side->done));
    OK(await(side->done));
    for (size_t i = 0; i < COUNT; i++) {
        EXPECT(old_values[i] < COUNT && !is_seen[old_values[i]]);
        is_seen[old_values[i]] = true;
    }
    expect_only_word(AT(wide), 8, COUNT);
}

/*
 * Runs in the lead, which is the target. Starts more peers and sends all of them the key, then repeats `step` on its
 * own words until every peer has finished. Adds the peers' totals to `local_total`, and returns how often `step` ran.
 */
static uint64_t contend_with_peers(struct side *side, void (*step)(void))
{
    struct side peers[PEERS] = {*side};
    for (unsigned i = 1; i < PEERS; i++)
        peers[i] = start_peer(side, i);
    create_words(side);
    for (unsigned i = 0; i < PEERS; i++)
        publish_region(&peers[i], words, sizeof *words, READ_WRITE);

    uint64_t count = 0;
    for (unsigned i = 0; i < PEERS; i++) {
        for (; !channel_is_readable(&peers[i]); sched_yield())
            for (uint64_t end = count + 100; count < end; count++)
                step();
        local_total += channel_recv(&peers[i]);
    }
    for (unsigned i = 1; i < PEERS; i++)
        dismiss_peer(&peers[i]);
    return count;
}

/* Runs `function` in several threads of an initiator, and sends their total to the lead. */
static void contend_in_threads(struct side *side, void (*function)(struct side *))
{
    attach_words(side);
    in_threads(side, THREADS, function);
    channel_send(side, local_total);
}

/* Increments two words and sums the old values. It runs for a minimum time, so that even fast atomics contend. */
static void fetch_and_add(struct side *side)
{
    int64_t end = now_ms() + rounds(100);
    for (unsigned batch = 0; batch < 3 || now_ms() < end; batch++) {
        uint64_t old_values[50];
        for (size_t i = 0; i < COUNT_OF(old_values); i++) {
            OK(mcax_atomic(remote, AT(wide), 8, MCAX_ADD, 1, &old_values[i], side->done));
            OK(mcax_atomic(remote, AT(narrow), 4, MCAX_ADD, 1, NULL, side->done));
        }
        OK(await(side->done));
        for (size_t i = 0; i < COUNT_OF(old_values); i++)
            local_total += old_values[i];
    }
}

static void fetch_and_add_in_threads(struct side *side)
{
    contend_in_threads(side, fetch_and_add);
}

static void fetch_and_add_locally(void)
{
    local_total += atomic_fetch_add(&words->wide, 1);
    atomic_fetch_add(&words->narrow, 1);
}

/* The old values of n increments are 0 to n - 1. A lost update would return one twice, and change their sum. */
static void check_sum_of_old_values(struct side *side)
{
    uint64_t owner_steps = contend_with_peers(side, fetch_and_add_locally), all = words->wide;
    EXPECT(all > owner_steps);
    EXPECT_EQUAL(all * (all - 1) / 2, local_total);
    EXPECT_EQUAL((uint32_t)all, words->narrow);
    EXPECT_EQUAL(0, words->neighbour);
}

/* Takes a spin lock with compare-and-swap, increments `guarded` with a get and a put, and unlocks with a swap. */
static void count_under_lock(struct side *side)
{
    const uint64_t lock_id = 2 + side->number * THREADS + side->thread;
    for (unsigned round = 0; round < rounds(30); round++, local_total++) {
        uint64_t lock_owner, count;
        while (OK(mcax_compare_swap(remote, AT(lock), 8, 0, lock_id, &lock_owner, NULL)), lock_owner != 0)
            sched_yield();
        OK(mcax_get(remote, AT(guarded), &count, sizeof count, NULL));
        count++;
        OK(mcax_put(remote, AT(guarded), &count, sizeof count, NULL));
        OK(mcax_atomic(remote, AT(lock), 8, MCAX_SWAP, 0, &lock_owner, NULL));
        EXPECT_EQUAL(lock_id, lock_owner);
    }
}

static void count_under_lock_in_threads(struct side *side)
{
    contend_in_threads(side, count_under_lock);
}

/* The target's own attempt on the same lock, with C11 atomics. */
static void count_if_unlocked(void)
{
    if (!atomic_compare_exchange_strong(&words->lock, &(uint64_t){0}, 1))
        return;
    words->guarded++;
    local_total++;
    EXPECT_EQUAL(1, atomic_exchange(&words->lock, 0));
}

static void add_up_guarded_counts(struct side *side)
{
    contend_with_peers(side, count_if_unlocked);
    EXPECT_EQUAL(0, words->lock);
    EXPECT_EQUAL(local_total, words->guarded);
}

/* A target that calls the library all the time but never has to wait, since each receive finds its message queued. */
static void talk_to_self(struct side *side)
{
    mcax_peer_t self;
    OK(mcax_connect(side->mcax, mcax_address(side->mcax), &self, NULL));
    own_region(side);
    while (!channel_is_readable(side)) {
        for (int i = 0; i < 1000; i++) {
            OK(mcax_send(side->mcax, self, 1, NULL, 0, NULL));
            OK(mcax_recv(side->mcax, self, 1, NULL, 0, NULL, NULL));
        }
    }
    channel_recv(side);
}

static void change_word_of_busy_owner(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    for (int i = 0; i < 100; i++)
        OK(final_status(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, side->done), side->done));
    channel_send(side, 0);
}

const struct test_case atomic_cases[] = {
    {"atomic_changes_its_word", "Each atomic operation changes its word and no other byte, and gives the old value.",
     apply_every_operation, own_words, SELF},
    {"compare_swap_compares_whole_word", "mcax_compare_swap stores only if every bit is as expected.", compare_and_swap,
     own_words, SELF},
    {"alignment_is_the_owners", "A word's address must be aligned in the target's memory, wherever the region starts.",
     use_shifted_region, own_shifted_region, SELF},
    {"unfinished_atomics_keep_their_results", "Each of many unfinished atomics gives its own old value.",
     start_many_atomics, own_words, SELF},
    {"atomics_add_up", "Atomics from several peers and threads, and the owner's C11 atomics, lose no update.",
     check_sum_of_old_values, fetch_and_add_in_threads, THREADED},
    {"atomics_make_a_lock",
     "A lock made of atomics orders the initiators' puts and gets, and the target's own accesses.",
     add_up_guarded_counts, count_under_lock_in_threads, THREADED},
    {"owner_that_never_waits_serves", "A target whose receives all complete at once still serves its peers' atomics.",
     change_word_of_busy_owner, talk_to_self, ONCE_PER_BTL},
    {0},
};
