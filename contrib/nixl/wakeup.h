/* How the plugin's progress thread sleeps, and what other threads tell it. Any thread may call, unless noted. */
#ifndef MCAX_NIXL_WAKEUP_H
#define MCAX_NIXL_WAKEUP_H

#include <atomic>
#include <chrono>
#include <mutex>

namespace mcax_nixl
{

using Clock = std::chrono::steady_clock;
constexpr Clock::time_point never = Clock::time_point::max();

/* Why the progress thread should run a round, from the weakest reason to the strongest. */
enum class Reason {
    none,
    posted, /* a transfer is unfinished, and an event of mcax will follow when it can go on */
    work,   /* there is work that no event of mcax may announce */
    urgent, /* the same, and it should not wait even for the end of a pause */
};

/*
 * No wake-up is lost as long as a caller makes its work visible before it calls `wake`. Either the next `begin_round`
 * comes later, and that round finds the work, or the reason is still pending at the next `sleep`. A sleep that ignores
 * a reason must end by other means: by its deadline, or for `posted` by the armed descriptor.
 */
class Wakeup
{
  public:
    Wakeup();
    Wakeup(const Wakeup &) = delete;
    ~Wakeup();

    /* Makes a system call only if the thread is in a sleep that this reason ends, and only once for each sleep. */
    void wake(Reason reason);

    /* To be called after a counter has changed, or a reference to a peer has gone, so that housekeeping follows. */
    void record_change()
    {
        if (!has_changed && !has_changed.exchange(true))
            wake(Reason::work);
    }

    /* Counts a call in which the program has advanced its own work. */
    void record_call()
    {
        calls.fetch_add(1, std::memory_order_relaxed);
    }

    /* For the progress thread, before it looks for work. Forgets the pending reasons. */
    void begin_round();
    /*
     * For the progress thread. Sleeps until the deadline, until there is a reason of at least `weakest`, or until
     * `event_fd` is readable, unless that is -1. Returns whether it is readable. The sleep may also end early.
     */
    bool sleep(Reason weakest, Clock::time_point deadline, int event_fd = -1);

    /* The progress thread uses these directly. It clears `has_changed` just before each housekeeping. */
    std::atomic<bool> has_changed{false};
    std::atomic<uint64_t> calls{0};

  private:
    const int fd; /* an eventfd */

    std::mutex mutex;              /* no other is taken while it is held */
    Reason pending = Reason::none; /* the strongest since `begin_round` */
    Reason awaited = Reason::none; /* the weakest that ends the sleep; `none` if the thread is awake, or being woken */
};

} // namespace mcax_nixl

#endif
