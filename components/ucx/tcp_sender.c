/*
 * Creates the TCP sender: the worker that sends packets to the peers that UCX reaches by its own TCP transport.
 *
 * It avoids a use after free in that transport, which UCX 1.13 and 1.22 both have. When two workers each have an ep to
 * the other, UCX puts both directions on one socket, and keeps that socket for receiving after the ep is closed. If a
 * send was unfinished, UCX also goes on watching the socket for writes. The peer's own close then frees the socket's
 * state while UCX handles the read half of an event, and the write half uses the freed state.
 *
 * So no worker may have an ep to the TCP sender. Each of its sockets then carries one direction, and is closed with its
 * ep. Peers do not know its address, but any active message that is not short starts a wire-up handshake, in which the
 * receiver learns the address and makes an ep back. The sender therefore sends only short messages, which over TCP can
 * be as large as a segment. UCX takes them at that size only with thresholds that would not suit puts and gets, so the
 * sender has a UCX context of its own. That context has no other transport, and pins no memory.
 */
#include "gpu_modules.h"
#include "ucx.h"

#include <stdlib.h>

/* The user's values of these are meant for the pool's own context, and still hold there. */
static const char *const sender_settings[][2] = {
    {"TLS", "tcp"},          {"RESOLVE_REMOTE_EP_ID", "off"}, {"BCOPY_THRESH", "1M"},
    {"ZCOPY_THRESH", "inf"}, {"RNDV_THRESH", "inf"},
};
_Static_assert(MAX_PIECE_SIZE + MAX_HEADERS_SIZE <= 1 << 20, "BCOPY_THRESH must lie above every packet");

static mcax_status_t create_context(const struct pool *pool, ucp_context_h *context)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
    struct settings settings;
    mcax_status_t status = settings_read(&settings, pool->module->instance);
    if (status != MCAX_OK)
        return status;
    settings.is_quiet = true;
    status = settings_adapt(&settings, pool->network, false);
    if (status == MCAX_OK)
        status = packet_configure(&settings, pool->network);
    if (status == MCAX_OK)
        status = settings_force(&settings, "PROTOS", "all", "packets over TCP need the protocol for short messages");
    for (size_t i = 0; i < sizeof sender_settings / sizeof *sender_settings && status == MCAX_OK; i++)
        status = ucx_check(ucp.config_modify(settings.config, sender_settings[i][0], sender_settings[i][1]),
                           "cannot set up UCX's TCP transport");
    if (status == MCAX_OK)
        status = ucx_check(init_context_with_modules(false, &params, settings.config, context),
                           "cannot start UCX's TCP transport; see UCX_NET_DEVICES");
    settings_release(&settings);
    return status;
}

mcax_status_t tcp_sender_create(const struct pool *pool, struct packet_worker *worker)
{
    ucp_context_h context = NULL;
    mcax_status_t status = check_descriptors(descriptors_for_worker(pool));
    if (status == MCAX_OK)
        status = check_address_space(MIB_FOR_WORKER);
    if (status == MCAX_OK)
        status = create_context(pool, &context);
    if (status != MCAX_OK)
        return status;
    status = packet_worker_create(pool, context, worker);
    if (status == MCAX_OK)
        worker->own_context = context;
    else
        ucp.cleanup(context);
    return status;
}

/* ---- A pool with RDMA creates the sender only for a peer that needs it, and so in a job ---- */

struct sender_job {
    mcax_job_t job;
    struct pool *pool;
    struct packet_worker worker;
    mcax_status_t status;
};

static void run_sender_job(mcax_job_t *opaque)
{
    struct sender_job *job = (struct sender_job *)opaque;
    job->status = tcp_sender_create(job->pool, &job->worker);
}

static void finish_sender_job(mcax_job_t *opaque)
{
    struct sender_job *job = (struct sender_job *)opaque;
    struct pool *pool = job->pool;
    pool->packets.sender_job = NULL;
    if (job->status == MCAX_OK) {
        pool->packets.tcp_sender = job->worker;
        count_created(pool, COUNT_WORKERS);
    }
    packet_eps_use_tcp_sender(pool, job->status);
    free(job);
}

mcax_status_t tcp_sender_request(struct endpoint *endpoint)
{
    struct pool *pool = endpoint->pool;
    if (pool->packets.sender_job)
        return MCAX_OK;
    struct sender_job *job = malloc(sizeof *job);
    if (!job)
        return mcax_fail_errno("cannot create a UCX worker");
    *job = (struct sender_job){.job = {.run = run_sender_job, .finish = finish_sender_job}, .pool = pool};
    mcax_status_t status = mcax_btl_offload(endpoint->peer, &job->job);
    if (status == MCAX_OK)
        pool->packets.sender_job = job;
    else
        free(job);
    return status;
}
