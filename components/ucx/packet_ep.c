/* The ep on which an endpoint sends its packets: creating it, choosing its worker, and closing it. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/* How often one call of packet_ep_close may poll the ep's worker. */
enum { POLLS_PER_CLOSE = 8 };

/* ---- Creating ---- */

static void handle_ep_error(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    endpoint_set_error(((struct packet_ep *)arg)->endpoint, error);
}

static ucs_status_t open_ep(struct packet_ep *ep)
{
    ucp_ep_h handle;
    ucs_status_t result = ucx_create_ep(ep->worker->handle, ep->endpoint->their_address,
                                        (ucp_err_handler_t){handle_ep_error, ep}, &handle);
    if (result != UCS_OK)
        return result;
    ep->handle = handle;
    ep->worker->extra_polls = SENDER_EXTRA_POLLS;
    mcax_btl_need_progress(ep->endpoint->peer);
    return UCS_OK;
}

/* UCX fails the ep's queued sends before this returns, and frees the ep in a later poll. It calls no error handler. */
static void begin_close(struct packet_ep *ep)
{
    ucp_ep_h handle = ep->handle;
    ep->handle = NULL;
    void *request = ucx_close_ep(handle);
    if (request)
        ucp.request_free(request); /* UCX completes it all the same */
    ep->worker->extra_polls = SENDER_EXTRA_POLLS;
}

mcax_status_t packet_ep_create(struct endpoint *endpoint)
{
    struct pool_packets *packets = &endpoint->pool->packets;
    struct packet_ep *ep = malloc(sizeof *ep);
    if (!ep)
        return mcax_fail_errno("cannot create a UCX endpoint");
    *ep = (struct packet_ep){.endpoint = endpoint,
                             .worker = packets->has_only_tcp ? &packets->tcp_sender : &packets->published};
    mcax_status_t status = ucx_check(open_ep(ep), "UCX cannot create an endpoint");
    if (status != MCAX_OK) {
        free(ep);
        return status;
    }
    endpoint->packets.ep = ep;
    count_created(endpoint->pool, COUNT_EPS);
    return MCAX_OK;
}

/* ---- TCP ---- */

/* The description has a line for each of the ep's lanes, which names its transport and ends with its uses. */
static bool sends_by_tcp(const char *description)
{
    for (const char *line = description; (line = strstr(line, "lane[")); line++) {
        size_t length = strcspn(line, "\n") + 1;
        if (memmem(line, length, " am ", 4) || memmem(line, length, " am\n", 4))
            return memmem(line, length, ":tcp/", 5) != NULL;
    }
    return false;
}

void packet_adapt_to_transports(struct endpoint *endpoint, const char *description)
{
    endpoint->packets.uses_tcp = endpoint->pool->packets.has_only_tcp || sends_by_tcp(description);
}

/* If `status` is an error, there is no TCP sender, and mcax_last_error says why. */
static void use_tcp_sender(struct endpoint *endpoint, mcax_status_t status)
{
    if (status != MCAX_OK) {
        endpoint_fail_wire_up(endpoint);
        return;
    }
    ucs_status_t result = open_ep(endpoint->packets.ep);
    if (result == UCS_OK)
        packet_send_control(endpoint, CONTROL_HELLO);
    else
        endpoint_set_error(endpoint, result);
    endpoint_check_connected(endpoint);
}

/* The first ep has sent nothing, so it is safe to close although its socket may serve both directions. */
void packet_send_hello(struct endpoint *endpoint)
{
    struct packet_worker *tcp_sender = &endpoint->pool->packets.tcp_sender;
    struct packet_ep *ep = endpoint->packets.ep;
    if (!endpoint->packets.uses_tcp || ep->worker == tcp_sender) {
        packet_send_control(endpoint, CONTROL_HELLO);
        return;
    }
    begin_close(ep);
    ep->worker = tcp_sender;
    mcax_status_t status = tcp_sender->handle ? MCAX_OK : tcp_sender_request(endpoint);
    if (status != MCAX_OK || tcp_sender->handle)
        use_tcp_sender(endpoint, status);
}

void packet_eps_use_tcp_sender(struct pool *pool, mcax_status_t status)
{
    for (size_t i = 0; i < pool->endpoints.used; i++) {
        struct endpoint *endpoint = pool->endpoints.array.items[i];
        const struct packet_ep *ep = endpoint ? endpoint->packets.ep : NULL;
        if (ep && ep->worker == &pool->packets.tcp_sender && endpoint->error == UCS_OK && !endpoint->is_reported)
            use_tcp_sender(endpoint, status);
    }
}

/* ---- Closing ---- */

/* A forced close does not wait for the peer, but the worker must be polled to complete it. */
bool packet_ep_close(struct endpoint *endpoint)
{
    struct packet_ep *ep = endpoint->packets.ep;
    if (!ep)
        return true;
    if (ep->handle || ep->sends > 0) {
        packets_retry(endpoint->pool); /* with the endpoint's error set, this fails the sends that were never posted */
        if (ep->handle)
            begin_close(ep);
        int polls = 0;
        do
            ucp.worker_progress(ep->worker->handle);
        while (++polls < POLLS_PER_CLOSE && ep->sends > 0);
        mcax_btl_need_progress(endpoint->peer); /* those polls may have consumed the worker's event */
    }
    packets_return_unsent(endpoint);
    return ep->sends == 0;
}

void packet_ep_release(struct endpoint *endpoint)
{
    struct packet_ep *ep = endpoint->packets.ep;
    if (!ep)
        return;
    update_counter(endpoint->pool, COUNT_EPS, -1);
    ep->endpoint = NULL;
    if (ep->sends == 0)
        free(ep);
}

void packet_ep_end_send(struct packet_ep *ep)
{
    ep->worker->sends--;
    if (--ep->sends == 0 && !ep->endpoint)
        free(ep);
}
