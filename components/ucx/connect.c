/*
 * Connecting to a peer, and reporting a failed connection.
 *
 * Once UCX has started (startup.c), each side sends its published worker's address over the control link. When the
 * peer's address arrives, it creates an ep and sends CONTROL_HELLO through UCX. A side is connected once it has both
 * that ep and the peer's hello.
 */
#include "resources.h"
#include "ucx.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYOUT_VERSION = 2, ZCOPY_THRESHOLD = 32 << 10 };

/*
 * Sent over the control link, followed by `address_size` bytes of worker address. The UCX versions must match: UCX
 * parses an address without knowing its length, and can be trusted only with its own release's format.
 */
struct address_blob {
    uint32_t layout_version, ucx_major, ucx_minor, address_size;
    uint64_t id;
};

static struct address_blob own_address_blob(const struct endpoint *endpoint)
{
    return (struct address_blob){LAYOUT_VERSION, ucp.major, ucp.minor, (uint32_t)endpoint->pool->packets.address_size,
                                 endpoint->id};
}

static mcax_status_t send_address(const struct endpoint *endpoint)
{
    const struct address_blob ours = own_address_blob(endpoint);
    char *blob = malloc(sizeof ours + ours.address_size);
    if (!blob)
        return mcax_fail_errno("cannot send the UCX worker's address to the peer");
    memcpy(mempcpy(blob, &ours, sizeof ours), endpoint->pool->packets.address, ours.address_size);
    mcax_status_t status = mcax_btl_send_blob(endpoint->peer, blob, sizeof ours + ours.address_size, -1);
    free(blob);
    return status;
}

mcax_status_t endpoint_join_pool(struct endpoint *endpoint, struct pool *pool)
{
    size_t index;
    if (!id_table_add(&pool->endpoints, endpoint, &index))
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory while connecting to the peer through UCX");
    endpoint->pool = pool;
    endpoint->id = ++pool->module->newest_serial << 32 | index;
    endpoint->connection->timeout_advice = NULL;
    mcax_btl_need_progress(endpoint->peer); /* a new pool's workers have not been armed */
    mcax_status_t status = send_address(endpoint);
    if (status == MCAX_OK && endpoint->early_blob)
        ucx_receive_blob(endpoint, endpoint->early_blob, endpoint->early_blob_size, -1);
    return status;
}

void endpoint_fail_wire_up(struct endpoint *endpoint)
{
    endpoint->is_reported = true;
    mcax_btl_failed(endpoint->peer);
}

mcax_status_t ucx_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection)
{
    struct module *module = opaque;
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory while connecting to the peer through UCX");
    *endpoint = (struct endpoint){.module = module, .info = info, .peer = peer, .connection = connection};
    *connection = (mcax_btl_connection_t){
        endpoint, module->config->piece_size, module->config->eager_limit, .lend_threshold = ZCOPY_THRESHOLD,
        .timeout_advice = "UCX is still starting; raise connect_timeout, or name fewer devices in "
                          "UCX_NET_DEVICES"};
    mcax_status_t status = startup_find_pool(endpoint);
    if (status == MCAX_OK || status == MCAX_BUSY)
        return MCAX_BUSY;
    ucx_disconnect(endpoint);
    return status;
}

/*
 * The eps are closed already, except after a failed wire-up. Then the only send that can be unfinished is the hello,
 * whose descriptor holds its ep until UCX completes it, so this need not wait.
 */
static void leave_pool(struct endpoint *endpoint)
{
    wakeup_remove_peer(endpoint);
    id_table_remove(&endpoint->pool->endpoints, (uint32_t)endpoint->id);
    ucx_close_endpoint(endpoint);
    packets_discard(endpoint);
    packet_ep_release(endpoint);
}

void ucx_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque;
    startup_forget(endpoint);
    if (endpoint->pool)
        leave_pool(endpoint);
    free(endpoint->early_blob);
    free(endpoint->advice);
    free(endpoint->their_address);
    free(endpoint);
}

/* The btl has its high priority for the sake of RDMA, so the user should know if UCX has fallen back to TCP. */
static void warn_if_rdma_is_unused(const struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (!module->expects_rdma || !endpoint->transports.has_tcp || endpoint->transports.has_rdma)
        return;
    module->expects_rdma = false;
    mcax_log(module->instance, MCAX_LOG_WARNING,
             "%s: this machine has an RDMA port, but UCX reaches a peer only by its own TCP transport; see "
             "UCX_NET_DEVICES on both sides, or set btl=^ucx to use the btl tcp",
             endpoint->info->name);
}

/*
 * Says what to check if the wire-up now fails or times out. If UCX could not even create an ep, it has tried an adapter
 * first. Between local peers, only an adapter can be at fault for a timeout.
 */
static void prepare_advice(struct endpoint *endpoint)
{
    const struct network *network = endpoint->pool->network;
    const bool has_ep = *endpoint->transports.names != '\0';
    const bool blames_rdma = has_ep ? endpoint->transports.has_rdma : network->rdma_ports > 0;
    free(endpoint->advice);
    const int length =
        blames_rdma
            ? asprintf(&endpoint->advice,
                       "RDMA carries nothing to or from the peer through %.60s. On RoCE, both sides need a GID "
                       "(UCX_IB_GID_INDEX), a VLAN and an MTU that reach the other; UCX_NET_DEVICES and UCX_TLS choose "
                       "the ports, and ucx_perftest tries them",
                       has_ep                                     ? endpoint->transports.names
                       : strcmp(network->net_devices, "all") == 0 ? "any port"
                                                                  : network->net_devices)
            : asprintf(&endpoint->advice,
                       "UCX must dial both ways, with no NAT, and with UCX_TCP_PORT_RANGE open in any firewall; "
                       "UCX_TLS, UCX_NET_DEVICES (here %.40s) and UCX_TCP_AF_PRIO must give the sides a transport, a "
                       "network and an address family in common",
                       network->net_devices);
    if (length < 0)
        endpoint->advice = NULL;
    endpoint->connection->timeout_advice = blames_rdma || !endpoint->info->is_local ? endpoint->advice : NULL;
}

/* Chooses between ucx:rma and ucx:messages, from the transports that UCX picked for the first ep. */
static mcax_status_t adapt_to_transports(struct endpoint *endpoint)
{
    const struct pool *pool = endpoint->pool;
    char *description = NULL;
    size_t size = 0;
    FILE *memory_file = open_memstream(&description, &size);
    if (memory_file)
        ucp.ep_print_info(endpoint->packets.ep->handle, memory_file);
    if (!memory_file || fclose(memory_file) != 0 || !description) {
        free(description);
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading which transports UCX uses for the peer");
    }
    endpoint->transports = transports_parse(description, ucp.minor);
    /* settings.c has protected revocation only if it knew of an RDMA port. */
    const bool has_keys = endpoint->transports.has_keys && pool->network->rdma_ports > 0;
    endpoint->uses_native_rma = pool->config->rma == RMA_NATIVE || (pool->config->rma == RMA_AUTO && has_keys);
    mcax_log(endpoint->module->instance, MCAX_LOG_INFO, "%s: UCX reaches the peer through %s%s", endpoint->info->name,
             endpoint->transports.names,
             endpoint->uses_native_rma || pool->config->rma == RMA_MESSAGES
                 ? ""
                 : "; puts and gets go in messages, since no adapter would check all of their keys");
    registration_adapt_connection(endpoint);
    gpu_adapt_connection(&pool->gpu, endpoint->uses_native_rma, endpoint->connection);
    warn_if_rdma_is_unused(endpoint);
    packet_adapt_to_transports(endpoint, description);
    free(description);
    prepare_advice(endpoint);
    return wakeup_add_peer(endpoint);
}

/* Words the latest error as a failed wire-up. The peer has answered on the control link, so the network is at fault. */
static mcax_status_t blame_network(struct endpoint *endpoint)
{
    const struct network *network = endpoint->pool->network;
    if (network->has_tcp && network->rdma_ports == 0 && check_local_ports() != MCAX_OK)
        return MCAX_NO_RESOURCE;
    if (network->lacks_auxiliary && network->rdma_ports > 0)
        return mcax_fail(MCAX_UNREACHABLE,
                         "the peer is alive, but %s; UCX_TLS has no auxiliary transport, through which "
                         "UCX connects rc_verbs and rc_mlx5; write rc instead, which brings ud with it",
                         mcax_last_error());
    prepare_advice(endpoint);
    return mcax_fail(MCAX_UNREACHABLE, "the peer is alive, but %s; %s", mcax_last_error(),
                     endpoint->advice ? endpoint->advice : "check the network");
}

static mcax_status_t receive_address(struct endpoint *endpoint, const char *blob, size_t size)
{
    struct address_blob theirs = {0}, ours = own_address_blob(endpoint);
    memcpy(&theirs, blob, size < sizeof theirs ? size : sizeof theirs);
    if (theirs.layout_version != LAYOUT_VERSION)
        return mcax_fail(
            MCAX_UNREACHABLE,
            "the peer's ucx btl has layout version %u, and this one has %d; run the same release of mcax on both sides",
            theirs.layout_version, LAYOUT_VERSION);
    if (theirs.ucx_major != ours.ucx_major || theirs.ucx_minor != ours.ucx_minor)
        return mcax_fail(
            MCAX_UNREACHABLE,
            "UCX %u.%u cannot talk to UCX %u.%u, which the peer has; use the same release of UCX on both sides",
            ours.ucx_major, ours.ucx_minor, theirs.ucx_major, theirs.ucx_minor);
    if (theirs.address_size == 0 || size != sizeof theirs + theirs.address_size)
        return mcax_fail(MCAX_INVALID, "the UCX address that the peer sent is empty or has the wrong length");

    endpoint->their_id = theirs.id;
    endpoint->their_address = malloc(theirs.address_size);
    if (!endpoint->their_address)
        return mcax_fail_errno("cannot store the peer's UCX address");
    memcpy(endpoint->their_address, blob + sizeof theirs, theirs.address_size);
    mcax_status_t status = packet_ep_create(endpoint);
    if (status != MCAX_OK)
        return status == MCAX_NO_RESOURCE ? status : blame_network(endpoint);
    status = adapt_to_transports(endpoint);
    if (status == MCAX_OK)
        packet_send_hello(endpoint);
    return status;
}

static mcax_status_t keep_early_blob(struct endpoint *endpoint, const void *data, size_t size)
{
    if (endpoint->early_blob)
        return MCAX_OK;
    if (!(endpoint->early_blob = malloc(size)))
        return mcax_fail_errno("cannot store the peer's UCX address");
    memcpy(endpoint->early_blob, data, size);
    endpoint->early_blob_size = size;
    return MCAX_OK;
}

/* Receives the peer's address_blob from the control link. */
void ucx_receive_blob(void *opaque, const void *data, size_t size, int fd)
{
    (void)fd;
    struct endpoint *endpoint = opaque;
    if (endpoint->is_connected && size > 0)
        reverse_ep_create(endpoint, data);
    if (endpoint->their_address || endpoint->is_reported || size == 0)
        return;
    if ((endpoint->pool ? receive_address(endpoint, data, size) : keep_early_blob(endpoint, data, size)) == MCAX_OK) {
        endpoint_check_connected(endpoint);
    } else {
        startup_forget(endpoint);
        endpoint_fail_wire_up(endpoint);
    }
}

/* An ep that still waits for the TCP sender does not count: if that cannot be made, the next btl must get its turn. */
void endpoint_check_connected(struct endpoint *endpoint)
{
    const bool has_ep = endpoint->packets.ep && endpoint->packets.ep->handle;
    if (endpoint->is_connected || endpoint->is_reported || !endpoint->has_received_hello || !has_ep)
        return;
    endpoint->is_connected = true;
    mcax_btl_connected(endpoint->peer);
}

void endpoint_set_error(struct endpoint *endpoint, ucs_status_t error)
{
    if (!endpoint || endpoint->error != UCS_OK)
        return;
    endpoint->error = error;
    endpoint->pool->has_unreported_error = true;
    mcax_btl_need_progress(endpoint->peer);
}

/* UCX reports a killed peer at once as "Endpoint timeout", so its own text would point only to the network. */
static const char *describe_failure(ucs_status_t error)
{
    bool is_link_error = UCS_IS_LINK_ERROR(error) || UCS_IS_ENDPOINT_ERROR(error) ||
                         error == UCS_ERR_CONNECTION_RESET || error == UCS_ERR_NOT_CONNECTED ||
                         error == UCS_ERR_TIMED_OUT;
    return is_link_error ? "the peer's process may have died, or the network may have failed"
                         : "the UCX connection to the peer failed";
}

static void set_error_message(struct endpoint *endpoint)
{
    if (endpoint->error == UCS_ERR_NO_MEMORY)
        mcax_fail(MCAX_NO_RESOURCE, "UCX is out of memory for its buffers; free some memory, or raise %s`ulimit -v`",
                  endpoint->pool->network->rdma_ports > 0 ? "`ulimit -l` and " : "");
    else if (endpoint->is_connected)
        ucx_check(endpoint->error, describe_failure(endpoint->error));
    else if (ucx_check(endpoint->error, "UCX cannot connect to it") != MCAX_NO_RESOURCE)
        blame_network(endpoint);
}

void endpoints_report_errors(struct pool *pool)
{
    pool->has_unreported_error = false;
    for (size_t i = 0; i < pool->endpoints.used; i++) {
        struct endpoint *endpoint = pool->endpoints.array.items[i];
        if (!endpoint || endpoint->error == UCS_OK || endpoint->is_reported)
            continue;
        endpoint->is_reported = true;
        set_error_message(endpoint);
        mcax_btl_failed(endpoint->peer);
    }
}
