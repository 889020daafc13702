/* An endpoint's life: the wire-up, getting its stripes, its failure and its end. */
#include "tcp.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

/* One each for the input and the output, so that small messages never need malloc. */
enum { IDLE_SPARES = 2 };

/* ---- Failing ---- */

void endpoint_fail(struct endpoint *endpoint)
{
    if (!endpoint->has_failed)
        mcax_btl_failed(endpoint->peer);
    endpoint->has_failed = true;
}

void endpoint_fail_call(struct endpoint *endpoint, int error)
{
    if (error == END_OF_STREAM || error == ECONNRESET || error == EPIPE)
        mcax_fail(MCAX_UNREACHABLE,
                  "a data connection was %s: either the peer has died or dropped it, or the network has cut it",
                  error == END_OF_STREAM ? "closed" : "reset");
    else if (error == EFAULT)
        mcax_fail(MCAX_SYSTEM, "this process cannot access memory that it was to send or receive: it is unmapped or "
                               "read-only, or belongs to a file that has shrunk or whose disk is full; reserve a "
                               "file's space with fallocate, and do not truncate it while it is in use");
    else
        mcax_fail(MCAX_UNREACHABLE, "a data connection has failed: %s", strerrordesc_np(error));
    endpoint_fail(endpoint);
}

void endpoint_fail_protocol(struct endpoint *endpoint)
{
    mcax_fail(MCAX_UNREACHABLE, "the peer has sent a frame that breaks the protocol");
    endpoint_fail(endpoint);
}

/* ---- Stripes ---- */

static mcax_status_t send_greeting(const struct endpoint *endpoint)
{
    struct greeting greeting = {.version = TCP_WIRE_VERSION,
                                .stripes = endpoint->bulk ? endpoint->bulk->own_stripes : 0};
    memcpy(greeting.magic, GREETING_MAGIC, sizeof greeting.magic);
    return mcax_btl_send_blob(endpoint->peer, &greeting, sizeof greeting, -1);
}

/* NULL when out of memory. The endpoint then goes on with the primary alone. */
static struct bulk *ensure_bulk(struct endpoint *endpoint)
{
    struct bulk *bulk = endpoint->bulk ? NULL : calloc(1, sizeof *bulk);
    if (!bulk)
        return endpoint->bulk;
    bulk->endpoint = endpoint;
    for (size_t i = 0; i < MAX_STRIPES; i++)
        bulk->stripes[i].socket = (struct socket){.fd = -1, .stripe = 1U << i, .endpoint = endpoint};
    round_init(&bulk->round);
    return endpoint->bulk = bulk;
}

uint32_t endpoint_use_stripes(struct endpoint *endpoint)
{
    struct bulk *bulk = ensure_bulk(endpoint);
    if (!bulk)
        return 0;
    for (int i = 0; i < endpoint->module->config.links && !bulk->has_requested; i++)
        mcax_btl_request_socket(endpoint->peer, (unsigned)i + 1);
    bulk->has_requested = true;
    return bulk->own_stripes & bulk->their_stripes;
}

/*
 * Small packets wait behind all that the stripes hold, so the kernel may keep little that it has not sent yet. And a
 * new connection's receive buffer is smaller than a slice, which would slow the first transfers. Setting SO_RCVLOWAT
 * for a moment enlarges it, and unlike SO_RCVBUF leaves the kernel free to enlarge it further. Only the last step must
 * succeed, since epoll would otherwise not report a short slice.
 */
static bool size_stripe_buffers(int fd)
{
    enum { MOST_UNSENT = 256 << 10 };
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MOST_UNSENT}, sizeof(int));
    if (setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){USUAL_SLICE_SIZE}, sizeof(int)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int)) == 0)
        return true;
    mcax_fail_errno("cannot set up a data connection");
    return false;
}

static void take_stripe(struct endpoint *endpoint, unsigned number, int fd)
{
    struct module *module = endpoint->module;
    struct bulk *bulk = ensure_bulk(endpoint);
    if (!bulk)
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left");
    if (bulk && fd >= 0 && size_stripe_buffers(fd) && poll_add_socket(&bulk->stripes[number].socket, fd)) {
        bulk->own_stripes |= 1U << number;
        if (send_greeting(endpoint) == MCAX_OK)
            return;
    }
    mcax_log(module->instance, module->has_warned_of_stripe ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s: large transfers may be slower, with fewer connections than btl_tcp_links: %s", endpoint->name,
             mcax_last_error());
    module->has_warned_of_stripe = true;
}

static void destroy_bulk(struct endpoint *endpoint)
{
    struct bulk *bulk = endpoint->bulk;
    while (bulk->outgoing)
        packet_finish(endpoint, bulk->outgoing);
    if (bulk->incoming)
        packet_finish(endpoint, bulk->incoming);
    for (size_t i = 0; i < MAX_STRIPES; i++)
        poll_remove_socket(&bulk->stripes[i].socket);
    pthread_mutex_destroy(&bulk->round.mutex);
    free(bulk);
}

/* ---- The wire-up. It needs the primary and the peer's greeting, which come in either order ---- */

mcax_status_t tcp_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection)
{
    struct module *module = opaque;
    const struct config *config = &module->config;
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return mcax_fail_errno("cannot create an endpoint");
    *endpoint = (struct endpoint){module, peer, info->name, .primary = {.fd = -1, .endpoint = endpoint}};
    const mcax_status_t status = send_greeting(endpoint);
    if (status != MCAX_OK) {
        free(endpoint);
        return status;
    }

    if (module->listen.settings)
        mcax_btl_listen_apart(peer, &module->listen);
    mcax_btl_request_socket(peer, 0);
    module->endpoint_count++;
    *connection = (mcax_btl_connection_t){.endpoint = endpoint,
                                          .max_send_size = config->max_send_size,
                                          .eager_limit = config->eager_limit,
                                          .min_gather_size = MAX_INLINE_SIZE + 1,
                                          .min_piece_size = config->min_piece_size};
    return MCAX_BUSY;
}

static void check_connected(struct endpoint *endpoint)
{
    if (endpoint->is_connected || endpoint->has_failed || !endpoint->is_greeted || endpoint->primary.fd < 0)
        return;
    endpoint->is_connected = true;
    warn_of_ucx_devices(endpoint->module, endpoint->primary.fd);
    mcax_btl_connected(endpoint->peer);
    poll_soon(endpoint);
    mcax_btl_need_progress(endpoint->peer);
}

void tcp_take_socket(void *opaque, unsigned index, int fd)
{
    struct endpoint *endpoint = opaque;
    if (index > 0)
        take_stripe(endpoint, index - 1, fd);
    else if (fd < 0 || !poll_add_socket(&endpoint->primary, fd))
        endpoint_fail(endpoint);
    check_connected(endpoint);
}

void tcp_receive_blob(void *opaque, const void *data, size_t size, int fd)
{
    (void)fd;
    struct endpoint *endpoint = opaque;
    struct greeting greeting = {0};
    if (size == sizeof greeting)
        memcpy(&greeting, data, size);
    if (memcmp(greeting.magic, GREETING_MAGIC, sizeof greeting.magic) != 0) {
        mcax_fail(MCAX_UNREACHABLE, "the peer's btl of this name is another, such as the example of release 0.1; take "
                                    "that off the peer's component_path");
        endpoint_fail(endpoint);
    } else if (greeting.version != TCP_WIRE_VERSION) {
        mcax_fail(MCAX_UNREACHABLE,
                  "the peer's has wire version %u, and this one has %d; install the same release on both sides",
                  greeting.version, TCP_WIRE_VERSION);
        endpoint_fail(endpoint);
    } else if (greeting.stripes != 0 && ensure_bulk(endpoint)) {
        endpoint->bulk->their_stripes = greeting.stripes;
    }
    endpoint->is_greeted = true;
    check_connected(endpoint);
}

/* ---- The end ---- */

bool tcp_trim_idle(void *opaque)
{
    struct endpoint *endpoint = opaque;
    const struct bulk *bulk = endpoint->bulk;
    const bool is_busy = endpoint->input || endpoint->output || (bulk && (bulk->outgoing || bulk->incoming));
    if (!is_busy)
        buffers_trim(endpoint->module, IDLE_SPARES);
    return is_busy;
}

void tcp_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque;
    struct module *module = endpoint->module;
    if (endpoint->bulk)
        destroy_bulk(endpoint);
    output_drop(endpoint);
    buffer_release(module, endpoint->input);
    buffers_trim(module, IDLE_SPARES);
    poll_remove_socket(&endpoint->primary);
    poll_forget_endpoint(endpoint);
    module->endpoint_count--;
    free(endpoint);
}
