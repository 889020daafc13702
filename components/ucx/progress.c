/* The operations that concern both the packets' workers and those for puts and gets: progress, arm and close. */
#include "ucx.h"

/* Over TCP, each poll is a system call. So an idle TCP sender, or a pool with no peer, is polled only this often. */
enum { POLLS_PER_SWEEP = 256 };
/* When ucx_close_endpoint stops waiting for UCX. */
enum { CLOSE_MS = 3000 };

static bool progress_pool(struct pool *pool, bool is_sweep)
{
    bool made_progress = packet_workers_progress(pool, is_sweep);
    if (pool->has_unreported_error && !made_progress) {
        endpoints_report_errors(pool);
        made_progress = true;
    }
    return made_progress;
}

bool ucx_progress(void *opaque)
{
    struct module *module = opaque;
    bool is_sweep = ++module->polls % POLLS_PER_SWEEP == 0, made_progress = workers_collect(module);
    for (struct pool *pool = module->pools; pool; pool = pool->next)
        if (pool_has_peers(pool) || is_sweep)
            made_progress |= progress_pool(pool, is_sweep);
    return made_progress;
}

mcax_status_t ucx_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    struct module *module = opaque;
    bool is_armed = true;
    *fd = module->has_started ? module->epoll_fd : -1;
    wakeup_before_arm(module);
    for (struct pool *pool = module->pools; pool; pool = pool->next) {
        is_armed &= packet_workers_arm(pool);
        is_armed &= !pool->has_unreported_error;
    }
    is_armed = is_armed && workers_arm(module);
    wakeup_after_arm(module, is_armed);
    return is_armed ? MCAX_OK : MCAX_BUSY;
}

bool ucx_close_endpoint(void *opaque)
{
    struct endpoint *endpoint = opaque;
    if (!endpoint->pool) {
        startup_forget(endpoint);
        return true;
    }
    if (endpoint->close_deadline == 0) {
        endpoint->close_deadline = monotonic_ms() + CLOSE_MS;
        if (endpoint->error == UCS_OK)
            endpoint->error = UCS_ERR_CANCELED;
        endpoint->is_reported = true;
    }
    const bool are_workers_done = workers_close_eps(endpoint);
    return (packet_ep_close(endpoint) || monotonic_ms() >= endpoint->close_deadline) && are_workers_done;
}
