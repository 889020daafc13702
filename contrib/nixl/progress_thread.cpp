/* The rounds of the plugin's progress thread, and its choice of how to sleep after each. */
#include "progress_thread.h"

#include <algorithm>
#include <csignal>
#include <utility>

namespace mcax_nixl
{

using namespace std::chrono_literals;

constexpr Clock::duration pause_time = 1ms, pause_after_failure = 20ms, housekeeping_delay = 1s;
/* Traffic is heavy from this many calls and received notifications in each `pause_time`. */
constexpr uint64_t heavy_traffic = 8;
/*
 * The program's own collection drains too, so the thread's drains only give senders their credit back. More of them
 * would compete with the thread that polls, be it the program's or mcax's own.
 */
constexpr Clock::duration drain_interval = 20ms;

/* ---- Start and end ---- */

/* The program's signals are for its own threads. Faults stay deliverable, so that its handlers still see them. */
template <typename Body> static std::thread start_without_signals(Body body)
{
    struct Mask {
        Mask()
        {
            sigset_t blocked;
            sigfillset(&blocked);
            sigdelset(&blocked, SIGBUS);
            sigdelset(&blocked, SIGSEGV);
            pthread_sigmask(SIG_SETMASK, &blocked, &before);
        }

        ~Mask()
        {
            pthread_sigmask(SIG_SETMASK, &before, nullptr);
        }

        sigset_t before;
    } mask;
    return std::thread(body);
}

void ProgressThread::start()
{
    thread = start_without_signals([this] { run(); });
}

void ProgressThread::stop()
{
    must_stop = true;
    context.wakeup.wake(Reason::urgent);
    thread.join();
}

/* ---- The thread ---- */

void ProgressThread::run()
{
    pthread_setname_np(pthread_self(), "mcax-nixl");
    for (;;) {
        context.wakeup.begin_round();
        if (must_stop) /* only after begin_round, which may have forgotten the wake-up from `stop` */
            return;
        try {
            run_round();
        } catch (const std::exception &error) {
            log_failure("cannot advance unfinished work, and will try again", nullptr, error.what());
            context.wakeup.sleep(Reason::urgent, Clock::now() + pause_after_failure);
        }
    }
}

/*
 * Does the work that is due, and then sleeps in one of three ways:
 *
 *   Under heavy traffic it pauses, and only urgent work ends the pause.
 *   It arms the descriptor if some work waits for an event, or if there was no traffic between the last two drains.
 *   Otherwise it sleeps unarmed until the next drain, and any new work ends that sleep.
 *
 * No event announces the work that a round has left out, so the deadline of an armed sleep has to cover it.
 */
void ProgressThread::run_round()
{
    const Clock::time_point now = Clock::now();
    const bool is_heavy = is_traffic_heavy(now);
    const bool has_busy_peer = peers.advance();
    const Needs needs = requests.advance();

    Clock::time_point deadline = next_drain;
    bool is_quiet = false;
    if (now >= next_drain) {
        next_drain = now + drain_interval;
        deadline = std::max(receive_queue.drain(), next_drain);
        const uint64_t total = traffic();
        is_quiet = std::exchange(traffic_after_drain, total) == total;
        if (!is_quiet) /* the thread sees no events while it is unarmed, so assume that there were some */
            context.wakeup.has_changed = true;
    }
    keep_house(now);

    const Clock::time_point pause_end = Clock::now() + pause_time;
    deadline = std::min({deadline, next_housekeeping, needs.retry ? pause_end : never});
    if (is_heavy)
        context.wakeup.sleep(Reason::urgent, pause_end);
    else if (has_busy_peer || needs.event || is_quiet)
        await_event(deadline);
    else
        context.wakeup.sleep(Reason::posted, std::min(deadline, next_drain));
}

uint64_t ProgressThread::traffic() const
{
    return context.wakeup.calls.load(std::memory_order_relaxed) + context.counters.notifications_received;
}

/* A sample can span several rounds. Otherwise a thread that woke for every transfer would never count more than one. */
bool ProgressThread::is_traffic_heavy(Clock::time_point now)
{
    const uint64_t total = traffic(), pauses = (now - sample_start) / pause_time;
    const bool is_heavy = total - traffic_before_sample >= heavy_traffic * std::max<uint64_t>(pauses, 1);
    if (is_heavy || pauses > 0) {
        sample_start = now;
        traffic_before_sample = total;
    }
    return is_heavy;
}

void ProgressThread::keep_house(Clock::time_point now)
{
    if (now >= next_housekeeping) {
        context.wakeup.has_changed = false; /* first, so that a change which this pass misses sets it again */
        peers.sweep();
        context.write_counters(); /* servers often end by a signal or by _exit */
        next_housekeeping = never;
    }
    if (next_housekeeping == never && context.wakeup.has_changed)
        next_housekeeping = now + housekeeping_delay;
}

/*
 * mcax_arm refuses if there has been an event since its previous call, which covers every round and pause since then.
 * The thread then runs another round at once. Any event counts as a change, since it may be the loss of a peer.
 */
void ProgressThread::await_event(Clock::time_point deadline)
{
    int fd;
    if (mcax_arm(context.mcax, &fd) != MCAX_OK || context.wakeup.sleep(Reason::work, deadline, fd))
        context.wakeup.has_changed = true;
}

} // namespace mcax_nixl
