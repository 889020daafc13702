/*
 * The plugin has a progress thread of its own, apart from the one inside mcax. It does the work that NIXL's calls must
 * not wait for: it finishes connects, starts the transfers that have long lists, sends the notifications of transfers
 * that nobody checks, and receives those that nobody collects. Within a second of any change it also does the
 * housekeeping: it lets go of unusable peers, and writes the counters.
 *
 * It works in rounds that never wait. Between two rounds it sleeps on the descriptor of mcax_arm, so an idle engine
 * never wakes it. It does not block in an mcax wait, since peers would then ask this process to copy their large reads.
 *
 * An armed descriptor costs the next completion or message a system call and a wake-up, and arming slows a thread that
 * polls. So while there is traffic the thread stays unarmed where it can, and sleeps on a short timer instead.
 */
#ifndef MCAX_NIXL_PROGRESS_THREAD_H
#define MCAX_NIXL_PROGRESS_THREAD_H

#include "requests.h"

#include <thread>

namespace mcax_nixl
{

class ProgressThread
{
  public:
    ProgressThread(Context &context, ReceiveQueue &receive_queue, Peers &peers, Requests &requests)
        : context(context), receive_queue(receive_queue), peers(peers), requests(requests)
    {
    }

    void start();
    /* Returns once the thread has ended. It must be called before a started thread is destroyed. */
    void stop();

  private:
    void run();
    void run_round();
    uint64_t traffic() const;
    bool is_traffic_heavy(Clock::time_point now);
    void keep_house(Clock::time_point now);
    void await_event(Clock::time_point deadline);

    Context &context;
    ReceiveQueue &receive_queue;
    Peers &peers;
    Requests &requests;
    std::atomic<bool> must_stop{false};
    std::thread thread;

    /* Only the thread uses these. */
    Clock::time_point sample_start, next_drain;
    Clock::time_point next_housekeeping; /* `never` while nothing has changed; the first is due at once */
    uint64_t traffic_before_sample = 0, traffic_after_drain = 0;
};

} // namespace mcax_nixl

#endif
