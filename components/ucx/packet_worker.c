/* The workers that carry packets, which are the published worker and the TCP sender: creating, polling and arming. */
#include "ucx.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>

/* How long UCX may go on failing to allocate memory before the pool's peers are dropped; see check_memory. */
enum { SHORTAGE_MS = 1000, SHORTAGE_POLLS = 100 };

/* ---- UCX's settings ---- */

mcax_status_t packet_configure(struct settings *settings, const struct network *network)
{
    /* Over TCP a packet must be a short message, and so fit in one segment; see tcp_sender.c. */
    static const char reason[] = "a peer's death could abort this process inside UCX";
    char segment[32];
    snprintf(segment, sizeof segment, "%d", MAX_PIECE_SIZE + MAX_HEADERS_SIZE);
    mcax_status_t status = MCAX_OK;
    if (network->has_tcp)
        status = settings_force(settings, "TCP_TX_SEG_SIZE", segment, reason);
    if (status == MCAX_OK && network->has_tcp)
        status = settings_force(settings, "TCP_RX_SEG_SIZE", segment, reason);

    /*
     * For its keepalives, UCX 1.13 gives each ep on verbs a UD lane, and then queues the wire-up request on that lane
     * until the peer answers. If the ep is closed or times out before that, an assertion aborts the process. Without
     * keepalives the request waits where UCX can drop it. The control link notices a dead peer in any case.
     */
    if (status == MCAX_OK && ucp.minor == 13)
        status = settings_force(settings, "KEEPALIVE_INTERVAL", "inf", reason);
    else if (network->rdma_ports == 0) /* UCX never stops their timer, which would go on waking an idle context */
        settings_suggest(settings, "KEEPALIVE_INTERVAL", "inf");
    return status;
}

/* ---- Creating ---- */

/*
 * Creating the first worker starts UCX's async thread. Signals are blocked meanwhile, so that this thread inherits a
 * full mask and never receives the application's signals.
 */
static mcax_status_t create_handle(ucp_context_h context, ucp_worker_h *handle)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ucs_status_t result = ucp.worker_create(context, &params, handle);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return ucx_check(result, "cannot create a UCX worker");
}

static mcax_status_t watch_handle(const struct pool *pool, ucp_worker_h handle)
{
    int fd;
    mcax_status_t status = ucx_check(ucp.worker_get_efd(handle, &fd), "cannot get a UCX worker's event descriptor");
    if (status == MCAX_OK &&
        epoll_ctl(pool->module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
        return mcax_fail_errno("cannot watch a UCX worker's event descriptor");
    return status;
}

mcax_status_t packet_worker_create(const struct pool *pool, ucp_context_h context, struct packet_worker *worker)
{
    ucp_worker_h handle;
    mcax_status_t status = create_handle(context, &handle);
    if (status != MCAX_OK)
        return status;
    status = watch_handle(pool, handle);
    if (status == MCAX_OK)
        *worker = (struct packet_worker){.handle = handle};
    else
        ucp.worker_destroy(handle);
    return status;
}

/* Closing the worker's descriptor would leave it in the epoll set, and readable, if a forked child has a copy. */
static void destroy_worker(const struct pool *pool, struct packet_worker *worker)
{
    int fd;
    if (!worker->handle)
        return;
    if (ucp.worker_get_efd(worker->handle, &fd) == UCS_OK)
        epoll_ctl(pool->module->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    ucp.worker_destroy(worker->handle);
    if (worker->own_context)
        ucp.cleanup(worker->own_context);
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
    struct pool_packets *packets = &pool->packets;
    packets->has_only_tcp = pool->network->has_tcp && pool->network->rdma_ports == 0;
    mcax_status_t status = packet_worker_create(pool, pool->context, &packets->published);
    if (status != MCAX_OK)
        return status;
    count_created(pool, COUNT_WORKERS);
    if (packets->has_only_tcp && (status = tcp_sender_create(pool, &packets->tcp_sender)) == MCAX_OK)
        count_created(pool, COUNT_WORKERS);
    if (status == MCAX_OK)
        status = send_desc_create_datatype(&packets->desc_datatype);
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
    destroy_worker(pool, &packets->tcp_sender);
    destroy_worker(pool, &packets->published);
    if (packets->desc_datatype)
        ucp.dt_destroy(packets->desc_datatype);
    desc_cache_empty(&packets->descs);
    *packets = (struct pool_packets){0};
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
    worker->extra_polls = made_progress ? SENDER_EXTRA_POLLS : worker->extra_polls - (worker->extra_polls > 0);
    return made_progress;
}

bool packet_workers_progress(struct pool *pool, bool is_sweep)
{
    struct packet_worker *tcp_sender = &pool->packets.tcp_sender;
    bool made_progress = progress_worker(pool, &pool->packets.published);
    if (tcp_sender->handle && (tcp_sender->sends > 0 || tcp_sender->extra_polls > 0 || is_sweep))
        made_progress |= progress_worker(pool, tcp_sender);
    if (pool->packets.backlogged)
        made_progress |= packets_retry(pool);
    return made_progress;
}

/*
 * A verbs completion queue raises an event only for what arrives after it has been armed. UCX does not look for what
 * came just before, so a second poll must.
 */
static bool arm_worker(struct pool *pool, struct packet_worker *worker)
{
    if (!worker->handle || (!progress_worker(pool, worker) && ucp.worker_arm(worker->handle) == UCS_OK &&
                            (pool->packets.has_only_tcp || !progress_worker(pool, worker))))
        return true;
    worker->extra_polls = SENDER_EXTRA_POLLS;
    return false;
}

/* The published worker's handler may send, so the TCP sender comes after it. */
bool packet_workers_arm(struct pool *pool)
{
    return arm_worker(pool, &pool->packets.published) && arm_worker(pool, &pool->packets.tcp_sender) &&
           !packets_retry(pool);
}
