/* Getting a turn: beside busy processes, among many threads, and against a peer that never stops sending. */
#include "observe.h"
#include "shared_steps.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Beside a busy process ---- */

enum { EXCHANGES = 1000 };
enum { PING_PONG, ONE_WAY };

/* Threads and processes that start later inherit the core. */
static void stay_on_this_core(void)
{
    cpu_set_t cores;
    int core = sched_getcpu();
    EXPECT(core >= 0);
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    EXPECT(sched_setaffinity(0, sizeof cores, &cores) == 0);
}

static pid_t start_busy_process(void)
{
    pid_t parent = getpid(), pid = fork();
    EXPECT(pid >= 0);
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (getppid() == parent)
        continue;
    _exit(0);
}

static void exchange(struct side *side)
{
    char data[SMALL] = {0};
    if (this_case->variant == PING_PONG) {
        play_ping_pong(side, SMALL, rounds(EXCHANGES));
        return;
    }
    for (unsigned i = 0; i < rounds(EXCHANGES); i++)
        OK(is_lead(side) ? mcax_send(side->mcax, side->peer, TAG, data, SMALL, NULL)
                         : mcax_recv(side->mcax, side->peer, TAG, data, SMALL, NULL, NULL));
}

static void connect_and_exchange(struct side *side)
{
    open_and_connect(side, NULL);
    exchange(side);
}

/*
 * The scheduler gives the busy process about as much CPU time as each side takes, whatever else runs. But if the sides
 * keep yielding to it, it gets a whole time slice for each message.
 */
static void exchange_beside_busy_process(struct side *side)
{
    stay_on_this_core();
    open_and_connect(side, NULL);
    pid_t busy = start_busy_process();
    int64_t own_time = -cpu_time_of(0) - cpu_time_of(side->pid);
    uint64_t wakeups = counter_of(side, "progress_wakeups");
    exchange(side);
    own_time += cpu_time_of(0) + cpu_time_of(side->pid);
    int64_t busy_time = cpu_time_of(busy);
    EXPECT(kill(busy, SIGKILL) == 0 && waitpid(busy, NULL, 0) == busy);

    enum { TIME_TO_LEARN_US = 100000 }; /* each side loses some slices before it stops yielding */
    EXPECT_BELOW(3 * own_time + TIME_TO_LEARN_US, busy_time);
    EXPECT_BELOW(rounds(EXCHANGES) / (this_case->variant == ONE_WAY ? 1 : 4),
                 counter_of(side, "progress_wakeups") - wakeups);
    if (is_on_smcuda())
        EXPECT_BELOW(2 * rounds(EXCHANGES), counter_of(side, "btl_smcuda_wakeups"));
    if (this_case->variant == ONE_WAY)
        EXPECT(counter_of(side, "offered_messages") >= rounds(EXCHANGES));
}

/* ---- Among many threads ---- */

enum { PUTTERS = 32, SHARE = 1000, MOST_SHARES = 100 };

static struct {
    mcax_remote_t *remote;
    atomic_uint started, satisfied; /* threads that have begun, and that have made their share of puts */
} race;

/* Counts only the puts that it makes once every thread has begun. MOST_SHARES take many time slices. */
static void *put_until_all_have_their_share(void *unused)
{
    const uint64_t offset = sizeof offset * race.started++;
    for (unsigned puts = 0; race.satisfied < PUTTERS;) {
        OK(mcax_put(race.remote, offset, &offset, sizeof offset, NULL));
        if (race.started == PUTTERS && ++puts == rounds(SHARE))
            race.satisfied++;
        EXPECT_BELOW(MOST_SHARES * rounds(SHARE), puts);
    }
    return unused;
}

static void put_from_many_threads(struct side *side)
{
    pthread_t threads[PUTTERS];
    race.remote = attach_published(side);
    for (size_t i = 0; i < PUTTERS; i++)
        EXPECT_EQUAL(0, pthread_create(&threads[i], NULL, put_until_all_have_their_share, NULL));
    for (size_t i = 0; i < PUTTERS; i++)
        EXPECT_EQUAL(0, pthread_join(threads[i], NULL));
}

/* ---- Against a flood ---- */

static void flood(struct side *side)
{
    open_and_connect(side, NULL);
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL)) == MCAX_OK)
        continue;
}

static uint64_t messages_taken_in(const struct side *side)
{
    return counter_of(side, "queued_messages") + counter_of(side, "dropped_messages");
}

/* The long lease keeps the progress thread from taking in messages between the count and the call. */
static void disconnect_from_floods(struct side *side)
{
    enum { MOST_MESSAGES = 10000 }; /* a ring holds 256 */
    open_context(side, "progress_lease=1s");
    for (unsigned round = 0; round < rounds(3); round++) {
        struct side flooder = start_peer(side, round);
        connect_sides(&flooder);
        uint64_t before = messages_taken_in(side);
        while (messages_taken_in(side) < before + 1000)
            take_lease(&flooder);
        before = messages_taken_in(side);
        OK(mcax_disconnect(side->mcax, flooder.peer));
        EXPECT(messages_taken_in(side) >= before);
        EXPECT_BELOW(MOST_MESSAGES, messages_taken_in(side) - before);
        dismiss_peer(&flooder);
    }
}

const struct test_case contention_cases[] = {
    {"round_trips_beside_busy_process", "On a crowded core, a round trip does not give away a time slice.",
     exchange_beside_busy_process, connect_and_exchange, BARE | ONCE_PER_BTL, PING_PONG},
    {"sends_without_credit_beside_busy_process",
     "On a crowded core, a send that waits for its receiver does not give away a time slice.",
     exchange_beside_busy_process,
     connect_and_exchange,
     BARE | ONCE_PER_BTL,
     ONE_WAY,
     {"eager_budget=0"}},
    {"no_thread_starves", "Of 32 threads that make blocking puts, none gets a hundred times another's share.",
     put_from_many_threads, own_region, ONCE_PER_BTL | THREADED},
    {"disconnect_ends_despite_flood", "mcax_disconnect takes in only so many messages from a peer that keeps sending.",
     disconnect_from_floods, flood, BARE | FIRST_ONLY,
     .settings = {"eager_budget=1g", "backlog_patience=0", "leftover_budget=1g"}},
    {0},
};
