/* What all parts of one engine share: the mcax context, the counters and the wake-up. It outlives them all. */
#ifndef MCAX_NIXL_CONTEXT_H
#define MCAX_NIXL_CONTEXT_H

#include "counters.h"
#include "error.h"
#include "wakeup.h"

namespace mcax_nixl
{

/*
 * How long a call waits for a peer before it logs the peer's name, and how long after the program's last collection the
 * receive queue may start to drop notifications.
 */
constexpr int peer_wait_ms = 5000;

class Context
{
  public:
    /* Passes on the parameters that begin with "mcax_". */
    explicit Context(const InitParameters &init);
    Context(const Context &) = delete;
    ~Context();

    /* Throws, with the reason, unless an accelerator is selected. Without one, the CPU would copy GPU memory. */
    void require_accelerator() const;

    /* To be called with each btl that comes into use. */
    void record_transport(const char *btl);
    /* Warns, once, if the btl ucx is in use and NIXL has loaded its own copy of UCX. */
    void warn_of_second_ucx();

    void write_counters()
    {
        counters.write(agent, mcax);
    }

    mcax_t *mcax = nullptr;
    const std::string agent;
    Counters counters;
    Wakeup wakeup;

  private:
    std::atomic<bool> uses_ucx{false}, has_warned_of_ucx{false};
};

/* Owns an mcax completion. One thread at a time may use it. */
class Completion
{
  public:
    explicit Completion(const Context &context)
    {
        require(mcax_completion_create(context.mcax, &done));
    }

    Completion(const Completion &) = delete;

    /* Nothing on it may be unfinished. */
    ~Completion()
    {
        mcax_completion_destroy(done);
    }

    operator mcax_completion_t *() const
    {
        return done;
    }

    /* Never waits. Throws the first failure among its operations, once they have all finished. */
    bool has_finished()
    {
        mcax_status_t status = mcax_wait(done, 0);
        if (status != MCAX_TIMEOUT)
            require(status);
        return status != MCAX_TIMEOUT;
    }

    /* Only for connects, which mcax cancels without waiting for the peer. */
    void cancel_and_wait() noexcept
    {
        mcax_cancel(done);
        mcax_wait(done, MCAX_FOREVER);
    }

  private:
    mcax_completion_t *done = nullptr;
};

} // namespace mcax_nixl

#endif
