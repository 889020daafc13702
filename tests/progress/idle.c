/* What it costs to have nothing to do: who wakes for a message, and that nobody wakes without one. */
#include "observe.h"
#include "shared_steps.h"

#include <signal.h>

enum { MESSAGES = 80, GAP_MS = 3 };

/* The gap is longer than the default lease, so a lease's alarm that was left set would ring in each. */
static void send_to_sleeper(struct side *side)
{
    channel_barrier(side);
    for (unsigned i = 0; i < rounds(MESSAGES); i++) {
        await_other_side_asleep(side);
        sleep_ms(GAP_MS);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    }
}

static void sleep_for_each_message(struct side *side)
{
    for (unsigned i = 0; i < rounds(MESSAGES); i++)
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
}

static void count_wakeups(struct side *side)
{
    channel_barrier(side);
    int64_t switches = progress_thread_sleeps();
    uint64_t wakeups = counter_of(side, "progress_wakeups"), sleeps = counter_of(side, "sleeps");
    sleep_for_each_message(side);
    EXPECT(counter_of(side, "sleeps") - sleeps > rounds(MESSAGES) / 2);
    EXPECT_BELOW(rounds(MESSAGES) / 4, counter_of(side, "progress_wakeups") - wakeups);
    EXPECT_BELOW(rounds(MESSAGES) / 2, progress_thread_sleeps() - switches);
}

static void count_barriers(struct side *side)
{
    channel_barrier(side);
    sleep_for_each_message(side);
    EXPECT_BELOW(3, counter_of(side, "btl_smcuda_barriers"));
}

static void ignore_signal(int number)
{
    (void)number;
}

/* A waiter that took a signal for a wake-up would spin again after each, as under a profiler. */
static void sleep_through_signals(struct side *side)
{
    EXPECT(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL) == 0);
    uint64_t sleeps = counter_of(side, "sleeps");
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT_BELOW(MESSAGES / 4, counter_of(side, "sleeps") - sleeps);
}

static void signal_sleeper(struct side *side)
{
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    for (unsigned i = 0; i < MESSAGES; i++) {
        await_other_side_asleep(side);
        EXPECT(kill(side->pid, SIGUSR1) == 0);
        sleep_ms(1);
    }
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

/* The time is longer than the second between two calls of the btl's `tidy`. */
static bool progress_thread_stays_asleep(void)
{
    int64_t before = progress_thread_sleeps();
    sleep_ms(1200);
    return progress_thread_sleeps() == before;
}

/* The send buffer is given back on a timer, which must then stop. */
static void fall_silent(struct side *side)
{
    play_ping_pong(side, 4 * KIB, 50);
    EXPECT_SOON(counter_of(side, "btl_smcuda_buffer_bytes") == 0);
    EXPECT_SOON(progress_thread_stays_asleep());
}

static bool yields_in_wait(struct side *side)
{
    int64_t before = own_yields();
    take_lease(side);
    return own_yields() > before;
}

static void expect_yields(struct side *side)
{
    EXPECT_SOON(yields_in_wait(side));
}

/* A thread may also yield while it waits for the lock, so a few waits may. */
static void expect_no_yields(struct side *side)
{
    unsigned yielding_waits = 0;
    for (unsigned i = 0; i < 20; i++)
        yielding_waits += yields_in_wait(side);
    EXPECT_BELOW(3, yielding_waits);
}

const struct test_case idle_cases[] = {
    {"message_wakes_one_thread", "A message wakes the thread that waits for it, and not the progress thread.",
     count_wakeups, send_to_sleeper, ONCE_PER_BTL | THREADED},
    {"sleeper_issues_no_barriers", "A process that sleeps for each message does not interrupt other cores.",
     count_barriers, send_to_sleeper, FIRST_ONLY},
    {"signals_do_not_wake_a_waiter", "A sleeping waiter goes straight back to sleep after a signal.", signal_sleeper,
     sleep_through_signals, FIRST_ONLY},
    {"idle_context_never_wakes", "Soon after its last message, a context with a local peer stops waking.", fall_silent,
     fall_silent, FIRST_ONLY},
    {"adaptive_spin_yields", "A spinning thread yields now and then, to learn whether its core is shared.",
     expect_yields, stand_by, FIRST_ONLY},
    {"fixed_spin_never_yields", "With adaptive_spin=false, a waiting thread only spins and sleeps.", expect_no_yields,
     stand_by, FIRST_ONLY, .settings = {"adaptive_spin=false"}},
    {0},
};
