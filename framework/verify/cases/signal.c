/* mcax_put_signal and mcax_wait_signal. A region here is an inbox of the side's kind of memory, and then two words. */
#include "../harness.h"

#include <sched.h>

enum { INBOX_SIZE = 1200000, SIGNAL = INBOX_SIZE, OTHER_WORD = SIGNAL + 8, REGION_SIZE = OTHER_WORD + 8, THREADS = 3 };

struct inbox {
    struct buffer *data;
    _Atomic(uint64_t) *words;
    mcax_region_t *region;
};

/* With host memory, the region is one range unless `is_split`. Words cannot be in GPU memory. */
static struct inbox publish_inbox(struct side *side, bool is_split, unsigned access)
{
    is_split |= side->memory == &gpu_memory;
    struct inbox inbox = {.data = buffer_new(side, is_split ? INBOX_SIZE : REGION_SIZE, BLANK)};
    inbox.words = (void *)(is_split ? buffer_of(side, host_kind(side), 16, BLANK)->data : inbox.data->data + SIGNAL);
    inbox.words[0] = inbox.words[1] = 0;
    const mcax_range_t ranges[] = {{inbox.data->data, inbox.data->size}, {(void *)inbox.words, 16}};
    OK(mcax_register_ranges(side->mcax, ranges, is_split ? 2 : 1, access, &inbox.region));
    channel_send_text(side, mcax_region_key(inbox.region));
    return inbox;
}

static uint64_t await_change(const struct inbox *inbox, uint64_t offset, uint64_t value)
{
    OK(mcax_wait_signal(inbox->region, offset, &value, patience_ms()));
    return value;
}

/* ---- The signal follows the bytes ---- */

static size_t signalled_size(unsigned round)
{
    return round % 7 == 6 ? INBOX_SIZE : mixed_size(round);
}

/* Each operation takes the word from round - 1 to `round` in its own way. */
static void signal_round(struct side *side, mcax_remote_t *remote, struct buffer *source, unsigned round)
{
    static const mcax_atomic_op_t ops[] = {MCAX_ADD, MCAX_OR, MCAX_SWAP, MCAX_XOR};
    const uint64_t values[] = {1, 1, round, round ^ (round - 1)};
    mcax_completion_t *done = round % 3 ? side->done : NULL;
    fill_part(source, 0, signalled_size(round), round);
    OK(mcax_put_signal(remote, 0, source->data, signalled_size(round), SIGNAL, ops[round % 4], values[round % 4],
                       done));
}

/* Half of the time the owner makes no call, and reads the word itself. It checks the last bytes first. */
static void expect_round(const struct inbox *inbox, unsigned round)
{
    size_t size = signalled_size(round), tail = size < SMALL ? size : SMALL;
    if (round % 2)
        EXPECT_EQUAL(round, await_change(inbox, SIGNAL, round - 1));
    for (int64_t give_up = now_ms() + patience_ms(); inbox->words[0] != round; sched_yield())
        EXPECT(now_ms() < give_up);
    EXPECT(part_has_pattern(inbox->data, size - tail, tail, round, size - tail));
    EXPECT(part_has_pattern(inbox->data, 0, size, round, 0));
}

/* The side that goes first has the region of one range. */
static void play_ping_pong(struct side *side, bool goes_first)
{
    struct inbox inbox = publish_inbox(side, !goes_first, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    struct buffer *source = buffer_new(side, INBOX_SIZE, BLANK);
    for (unsigned round = 1; round <= rounds(42); round++) {
        set_failure_note("round %u", round);
        if (!goes_first)
            expect_round(&inbox, round);
        OK(await(side->done));
        signal_round(side, remote, source, round);
        if (goes_first)
            expect_round(&inbox, round);
    }
    OK(await(side->done));
    channel_barrier(side);
}

static void ping(struct side *side)
{
    play_ping_pong(side, true);
}

static void pong(struct side *side)
{
    play_ping_pong(side, false);
}

enum { PUTS = 20, SLOT_SIZE = INBOX_SIZE / THREADS / PUTS };

static mcax_remote_t *shared_remote;

/* Each put has a slot of the inbox, and a bit of the word. */
static void signal_own_slots(struct side *side)
{
    struct buffer *source = buffer_new(side, PUTS * SLOT_SIZE, BLANK);
    fill_from(source, INITIATOR_SEED, side->thread * source->size);
    for (size_t i = 0, slot = side->thread * PUTS; i < PUTS; i++, slot++)
        OK(mcax_put_signal(shared_remote, slot * SLOT_SIZE, source->data + i * SLOT_SIZE, SLOT_SIZE, SIGNAL, MCAX_ADD,
                           (uint64_t)1 << slot, side->done));
    OK(await(side->done));
}

static void signal_from_threads(struct side *side)
{
    shared_remote = attach_published(side);
    in_threads(side, THREADS, signal_own_slots);
}

static void check_slots_as_signalled(struct side *side)
{
    struct inbox inbox = publish_inbox(side, false, READ_WRITE);
    for (uint64_t seen = 0, now; seen != ((uint64_t)1 << THREADS * PUTS) - 1; seen = now) {
        now = await_change(&inbox, SIGNAL, seen);
        EXPECT((now & seen) == seen);
        for (size_t slot = 0; slot < THREADS * PUTS; slot++)
            if ((now & ~seen) >> slot & 1)
                EXPECT(part_has_pattern(inbox.data, slot * SLOT_SIZE, SLOT_SIZE, INITIATOR_SEED, slot * SLOT_SIZE));
    }
}

/* With spin_time=0 each side sleeps in every round. If only its timer woke it, a round would take a millisecond. */
static void take_turns_asleep(struct side *side)
{
    enum { ROUNDS = 1000 };
    struct inbox inbox = publish_inbox(side, false, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    const int64_t start = now_ms();
    for (uint64_t round = 0; round < ROUNDS; round++) {
        if (!is_lead(side))
            await_change(&inbox, SIGNAL, round);
        OK(mcax_put_signal(remote, 0, NULL, 0, SIGNAL, MCAX_ADD, 1, NULL));
        if (is_lead(side))
            await_change(&inbox, SIGNAL, round);
    }
    EXPECT_BELOW(ROUNDS / 2, now_ms() - start);
    channel_barrier(side);
}

/* ---- One trip ---- */

/* The initiator is stopped before the owner has seen anything, so it cannot wait for the put before it signals. */
static void stop_each_in_turn(struct side *owner)
{
    char key[MAX_TEXT];
    struct side initiator = start_peer(owner, 1);
    channel_recv_text(owner, key);
    channel_send_text(&initiator, key);
    channel_barrier(&initiator);
    stop_peer(owner);
    channel_barrier(&initiator);
    bool is_in_packets = channel_recv(&initiator);
    if (is_in_packets)
        stop_peer(&initiator);
    resume_peer(owner);
    channel_barrier(owner);
    resume_peer(&initiator);
    dismiss_peer(&initiator);
}

/* Both use host memory from malloc. A first put lets the btl finish whatever it sets up at first use. */
static void own_or_signal_once(struct side *side)
{
    side->memory = &malloc_memory;
    if (side->number == 0) {
        struct inbox inbox = publish_inbox(side, false, READ_WRITE);
        EXPECT_EQUAL(1, await_change(&inbox, SIGNAL, 0));
        EXPECT(part_has_pattern(inbox.data, 0, 100, INITIATOR_SEED, 0));
        channel_barrier(side);
        return;
    }
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *source = buffer_new(side, 100, INITIATOR_SEED);
    OK(mcax_put(remote, 100, source->data, source->size, NULL));
    channel_barrier(side);
    channel_barrier(side);
    OK(mcax_put_signal(remote, 0, source->data, source->size, SIGNAL, MCAX_ADD, 1, side->done));
    EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 1));
    channel_send(side, strstr(mcax_remote_path(remote), ":copy") || strstr(mcax_remote_path(remote), ":messages"));
    OK(await(side->done));
}

/* ---- Other changes, and bad arguments ---- */

/* What ends the last wait. */
enum { BY_SHUTDOWN, BY_REVOCATION };

static struct inbox shared_inbox;

static void wait_for_each_change(struct side *side)
{
    for (uint64_t value = 0; value < 3;)
        value = await_change(&shared_inbox, side->thread ? OTHER_WORD : SIGNAL, value);
}

static void wait_until_revoked(struct side *side)
{
    (void)side;
    EXPECT_STATUS(MCAX_REVOKED, mcax_wait_signal(shared_inbox.region, SIGNAL, &(uint64_t){3}, MCAX_FOREVER));
}

static void wait_until_shutdown(struct side *side)
{
    (void)side;
    EXPECT_STATUS(MCAX_INVALID, mcax_wait_signal(shared_inbox.region, SIGNAL, &(uint64_t){3}, MCAX_FOREVER));
}

/* Two threads wait for one word, and one for the other. Each change comes when they have had time to fall asleep. */
static void wait_for_plain_changes(struct side *side)
{
    struct threads waiters;
    uint64_t value = 0;
    shared_inbox = publish_inbox(side, true, READ_WRITE);
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_wait_signal(shared_inbox.region, SIGNAL, &value, 0));
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_wait_signal(shared_inbox.region, SIGNAL, &value, 3));
    EXPECT_EQUAL(0, value);

    uint64_t sleeps = counter_of(side, "sleeps");
    start_threads(&waiters, side, THREADS, wait_for_each_change);
    EXPECT_SOON(counter_of(side, "sleeps") >= sleeps + THREADS);
    channel_barrier(side);
    EXPECT_EQUAL(1, await_change(&shared_inbox, OTHER_WORD, 0));
    channel_barrier(side);
    EXPECT_EQUAL(2, await_change(&shared_inbox, OTHER_WORD, 1));
    channel_barrier(side);
    sleep_ms(3);
    shared_inbox.words[0] = shared_inbox.words[1] = 3;
    join_threads(&waiters);
    OK(mcax_wait_signal(shared_inbox.region, SIGNAL, &value, 0));
    EXPECT_EQUAL(3, value);

    channel_barrier(side);
    start_threads(&waiters, side, 1, this_case->variant == BY_REVOCATION ? wait_until_revoked : wait_until_shutdown);
    sleep_ms(3);
    OK(this_case->variant == BY_REVOCATION ? mcax_revoke(shared_inbox.region, NULL)
                                           : mcax_shutdown(side->mcax, patience_ms()));
    join_threads(&waiters);
}

static void change_words_without_signal(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    channel_barrier(side);
    sleep_ms(3);
    OK(mcax_put(remote, OTHER_WORD, "\1", 1, NULL));
    channel_barrier(side);
    sleep_ms(3);
    OK(mcax_atomic(remote, OTHER_WORD, 8, MCAX_ADD, 1, NULL, NULL));
    channel_barrier(side);
    channel_barrier(side);
}

static void pass_bad_signals(struct side *side)
{
    mcax_remote_t *remote = attach_published(side), *write_only = attach_published(side);
    const char *data = buffer_new(side, SMALL, INITIATOR_SEED)->data;
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(NULL, 0, data, SMALL, SIGNAL, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, 0, NULL, SMALL, SIGNAL, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, 0, data, SMALL, SIGNAL + 4, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, 0, data, SMALL, SIGNAL, MCAX_SWAP + 1, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, SIGNAL - 1, data, 2, SIGNAL, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_put_signal(remote, 0, data, SMALL, REGION_SIZE, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_put_signal(remote, OTHER_WORD, data, SMALL, SIGNAL, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_put_signal(write_only, 0, data, SMALL, SIGNAL, MCAX_ADD, 1, NULL));
    if (side->memory == &gpu_memory)
        EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, 0, data, SMALL, 800, MCAX_ADD, 1, NULL));
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_ERROR(side, MCAX_REVOKED, mcax_put_signal(remote, 0, data, SMALL, SIGNAL, MCAX_ADD, 1, NULL));
    channel_barrier(side);
}

static void pass_bad_waits(struct side *side)
{
    struct inbox inboxes[] = {publish_inbox(side, true, READ_WRITE), publish_inbox(side, false, MCAX_WRITE)};
    mcax_region_t *region = inboxes[0].region;
    uint64_t value = 7;
    EXPECT_ERROR(side, MCAX_INVALID, mcax_wait_signal(NULL, SIGNAL, &value, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_wait_signal(region, SIGNAL, NULL, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_wait_signal(region, SIGNAL + 4, &value, 0));
    EXPECT_EITHER(MCAX_INVALID, MCAX_DENIED, mcax_wait_signal(region, REGION_SIZE, &value, 0));
    EXPECT_EITHER(MCAX_INVALID, MCAX_DENIED, mcax_wait_signal(region, UINT64_MAX - 7, &value, 0));
    if (side->memory == &gpu_memory)
        EXPECT_ERROR(side, MCAX_INVALID, mcax_wait_signal(region, 0, &value, 0));
    EXPECT_EQUAL(7, value);

    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
    channel_barrier(side);
    for (size_t i = 0; i < COUNT_OF(inboxes); i++)
        EXPECT(part_has_pattern(inboxes[i].data, 0, INBOX_SIZE, BLANK, 0) && !inboxes[i].words[0] &&
               !inboxes[i].words[1]);
}

const struct test_case signal_cases[] = {
    {"signal_follows_its_bytes", "An owner that sees a signal, with or without a call, sees all the bytes of its put.",
     ping, pong, SELF},
    {"signals_of_threads_add_up", "Each of many unfinished puts signals once, and only after its own bytes.",
     signal_from_threads, check_slots_as_signalled, SELF | THREADED},
    {"signal_takes_one_trip", "Where the owner applies both the put and the signal, the initiator sends them together.",
     stop_each_in_turn, own_or_signal_once},
    {"signal_wait_sees_any_change",
     "A waiting owner sleeps, and wakes after a plain put, an atomic, its own store or mcax_shutdown.",
     wait_for_plain_changes, change_words_without_signal, THREADED},
    {"signal_wait_ends_with_its_region", "Revoking a region ends a wait for one of its words.", wait_for_plain_changes,
     change_words_without_signal, FIRST_ONLY | THREADED, BY_REVOCATION},
    {"signal_is_checked_before_any_byte_moves",
     "A signal needs an aligned host word and both rights; if it or its put is refused, neither happens.",
     pass_bad_signals, pass_bad_waits, SELF},
    {"signal_wakes_a_sleeper_at_once",
     "A thread that sleeps in mcax_wait_signal is woken by the signal, not by a timer.", take_turns_asleep,
     take_turns_asleep, FULL_ONLY, .settings = {"spin_time=0"}},
    {0},
};
