/* The ep on which an endpoint sends its packets: creating it and closing it. */
#include "ucx.h"

#include <stdlib.h>

/* How often one call of packet_ep_close may poll the ep's worker. */
enum { POLLS_PER_CLOSE = 8 };

static void handle_ep_error(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    endpoint_set_error(((struct packet_ep *)arg)->endpoint, error);
}

mcax_status_t packet_ep_create(struct endpoint *endpoint)
{
    struct packet_ep *ep = malloc(sizeof *ep);
    if (!ep)
        return mcax_fail_errno("cannot create a UCX endpoint");
    *ep = (struct packet_ep){.endpoint = endpoint, .worker = &endpoint->pool->packets.published};
    const ucp_ep_params_t params = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = endpoint->their_address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {handle_ep_error, ep},
    };
    mcax_status_t status =
        ucx_check(ucp.ep_create(ep->worker->handle, &params, &ep->handle), "UCX cannot create an endpoint");
    if (status != MCAX_OK) {
        free(ep);
        return status;
    }
    endpoint->packets.ep = ep;
    count_created(endpoint->pool, COUNT_EPS);
    mcax_btl_need_progress(endpoint->peer);
    return MCAX_OK;
}

static bool is_closed(const struct packet_ep *ep)
{
    return !ep->handle && ep->sends == 0 &&
           (!ep->close_request || ucp.request_check_status(ep->close_request) != UCS_INPROGRESS);
}

/* A forced close does not wait for the peer, but the worker must be progressed a few times to complete it. */
bool packet_ep_close(struct endpoint *endpoint)
{
    struct packet_ep *ep = endpoint->packets.ep;
    if (!ep || is_closed(ep))
        return true;
    if (ep->handle) {
        packets_retry(endpoint->pool); /* with the endpoint's error set, this fails the sends that were never posted */
        const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
        ucp_ep_h handle = ep->handle;
        ep->handle = NULL;
        ucs_status_ptr_t request = ucp.ep_close_nbx(handle, &force);
        ep->close_request = UCS_PTR_IS_PTR(request) ? request : NULL;
    }
    int polls = 0;
    do
        ucp.worker_progress(ep->worker->handle);
    while (++polls < POLLS_PER_CLOSE && !is_closed(ep));
    mcax_btl_need_progress(endpoint->peer); /* those polls may have consumed the worker's event */
    return is_closed(ep);
}

void packet_ep_release(struct endpoint *endpoint)
{
    struct packet_ep *ep = endpoint->packets.ep;
    if (!ep)
        return;
    if (ep->close_request)
        ucp.request_free(ep->close_request);
    update_counter(endpoint->pool, COUNT_EPS, -1);
    ep->endpoint = NULL;
    if (ep->sends == 0)
        free(ep);
}

void packet_ep_end_send(struct packet_ep *ep)
{
    if (--ep->sends == 0 && !ep->endpoint)
        free(ep);
}
