/* The published worker, which carries packets: creating it, polling it and arming it. */
#include "ucx.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>

/* How long UCX may go on failing to allocate memory before the pool's peers are dropped; see check_memory. */
enum { SHORTAGE_MS = 1000, SHORTAGE_POLLS = 100 };

/* ---- Creating ---- */

/*
 * Creating the first worker starts UCX's async thread. Signals are blocked meanwhile, so that this thread inherits a
 * full mask and never receives the application's signals.
 */
static mcax_status_t create_worker(const struct pool *pool, struct packet_worker *worker)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h handle;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ucs_status_t result = ucp.worker_create(pool->context, &params, &handle);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != UCS_OK)
        return ucx_check(result, "cannot create a UCX worker");
    *worker = (struct packet_worker){.handle = handle};
    count_created(pool, COUNT_WORKERS);

    int fd;
    mcax_status_t status = ucx_check(ucp.worker_get_efd(handle, &fd), "cannot get a UCX worker's event descriptor");
    if (status == MCAX_OK &&
        epoll_ctl(pool->module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
        return mcax_fail_errno("cannot watch a UCX worker's event descriptor");
    return status;
}

static void destroy_worker(const struct pool *pool, struct packet_worker *worker)
{
    if (!worker->handle)
        return;
    ucp.worker_destroy(worker->handle);
    worker->handle = NULL;
    update_counter(pool, COUNT_WORKERS, -1);
}

/* Installs the receive handler, and gets the address that peers are sent. */
static mcax_status_t publish_worker(struct pool *pool)
{
    struct pool_packets *packets = &pool->packets;
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = PACKET_AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = packet_am_handler,
        .arg = pool,
    };
    ucs_status_t result = ucp.worker_set_am_recv_handler(packets->published.handle, &handler);
    if (result == UCS_OK)
        result = ucp.worker_get_address(packets->published.handle, &packets->address, &packets->address_size);
    return ucx_check(result, "cannot set up the UCX worker that receives");
}

mcax_status_t packet_workers_create(struct pool *pool)
{
    mcax_status_t status = create_worker(pool, &pool->packets.published);
    if (status == MCAX_OK)
        status = publish_worker(pool);
    if (status != MCAX_OK)
        packet_workers_destroy(pool);
    return status;
}

void packet_workers_destroy(struct pool *pool)
{
    struct pool_packets *packets = &pool->packets;
    if (packets->address)
        ucp.worker_release_address(packets->published.handle, packets->address);
    packets->address = NULL;
    destroy_worker(pool, &packets->published);
    send_descs_destroy(pool);
}

/* ---- Progress ---- */

/*
 * When UCX's TCP transport cannot allocate a buffer, it leaves the data in the socket and tries again in every poll,
 * and reports that only in its log. errno shows it too. A buffer may yet come free, but if the shortage lasts, the
 * pool's connections are failed, since there is no telling which of them waits.
 */
static void check_memory(struct pool *pool, struct packet_worker *worker)
{
    int64_t now = monotonic_ms();
    if (worker->short_polls++ == 0)
        worker->short_since = now;
    if (worker->short_polls < SHORTAGE_POLLS || now - worker->short_since < SHORTAGE_MS)
        return;
    worker->short_polls = 0;
    for (size_t i = 0; i < pool->endpoints.used; i++)
        endpoint_set_error(pool->endpoints.array.items[i], UCS_ERR_NO_MEMORY);
}

static bool progress_worker(struct pool *pool, struct packet_worker *worker)
{
    errno = 0;
    bool made_progress = ucp.worker_progress(worker->handle) != 0;
    if (errno == ENOMEM)
        check_memory(pool, worker);
    else
        worker->short_polls = 0;
    return made_progress;
}

bool packet_workers_progress(struct pool *pool)
{
    bool made_progress = progress_worker(pool, &pool->packets.published);
    if (pool->packets.backlogged)
        made_progress |= packets_retry(pool);
    return made_progress;
}

bool packet_workers_arm(struct pool *pool)
{
    struct packet_worker *published = &pool->packets.published;
    return !progress_worker(pool, published) && ucp.worker_arm(published->handle) == UCS_OK && !packets_retry(pool);
}
