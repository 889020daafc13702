/*
 * The target's ends of the connections from a peer's workers.
 *
 * Left alone, UCX makes such an end by itself and shows it to nobody. Its queue pair would then outlive the peer, and a
 * peer that has been cut off could go on using it. So an initiator sends each worker's address over the control link,
 * and the target creates an ep back to it. UCX pairs the nth ep of one worker to another with the nth in the opposite
 * direction, whichever comes first. That makes one connection of the two, which the target can close.
 *
 * Everything here needs the context's lock, and uses the published worker.
 */
#include "ucx.h"

#include <stdlib.h>

struct reverse_ep {
    ucp_ep_h handle;
    struct reverse_ep *next;
};

/* A socket ends with its peer by itself. And it must not serve both directions; see tcp_sender.c. */
bool has_reverse_eps(const struct endpoint *endpoint)
{
    return !endpoint->packets.uses_tcp;
}

void reverse_ep_request(struct endpoint *endpoint, const struct worker *worker)
{
    if (has_reverse_eps(endpoint))
        mcax_btl_send_blob(endpoint->peer, worker->address, worker->address_size, -1);
}

/* The peer closes its end when it likes, and a failure that matters shows on the ep for packets too. */
static void ignore_error(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)arg, (void)handle, (void)error;
}

/* If this fails, UCX's own end still carries the peer's puts and gets. */
void reverse_ep_create(struct endpoint *endpoint, const void *address)
{
    if (endpoint->workers.is_closing || check_room_for_ep() != MCAX_OK)
        return;
    struct reverse_ep *ep = malloc(sizeof *ep);
    if (!ep || ucx_create_ep(endpoint->pool->packets.published.handle, address, (ucp_err_handler_t){.cb = ignore_error},
                             &ep->handle) != UCS_OK) {
        free(ep);
        return;
    }
    LL_PREPEND(endpoint->workers.reverse_eps, ep);
    count_created(endpoint->pool, COUNT_EPS);
    mcax_btl_need_progress(endpoint->peer);
}

/* They carry no request of ours, so nothing has to wait for the close. Later polls of the worker complete it. */
void reverse_eps_close(struct endpoint *endpoint)
{
    struct reverse_ep *ep, *next;
    LL_FOREACH_SAFE(endpoint->workers.reverse_eps, ep, next) {
        void *request = ucx_close_ep(ep->handle);
        if (request)
            ucp.request_free(request);
        update_counter(endpoint->pool, COUNT_EPS, -1);
        free(ep);
    }
    endpoint->workers.reverse_eps = NULL;
}
