/* Each side sends its worker's address over the link, and then a greeting through UCX, which proves the way. */
#include "ucx.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYOUT_VERSION = 1, LEND_THRESHOLD = 32 << 10 };

/* The worker's address follows. UCX's parser takes no length, and trusts its own version's alone. */
struct introduction {
    uint32_t layout_version, ucx_major, ucx_minor, address_size;
    uint64_t id;
};

static struct introduction own_introduction(const struct endpoint *endpoint)
{
    struct introduction ours = {LAYOUT_VERSION, .address_size = (uint32_t)endpoint->module->address_size,
                                .id = endpoint->id};
    ucp.get_version(&ours.ucx_major, &ours.ucx_minor, &(unsigned){0});
    return ours;
}

static mcax_status_t introduce(const struct endpoint *endpoint)
{
    const struct introduction ours = own_introduction(endpoint);
    char *blob = malloc(sizeof ours + ours.address_size);
    if (!blob)
        return mcax_fail_errno("cannot send UCX's address");
    memcpy(mempcpy(blob, &ours, sizeof ours), endpoint->module->address, ours.address_size);
    mcax_status_t status = mcax_btl_send_blob(endpoint->peer, blob, sizeof ours + ours.address_size, -1);
    free(blob);
    return status;
}

mcax_status_t ucx_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection)
{
    (void)info;
    struct module *module = opaque;
    mcax_status_t status = pool_prepare(module);
    if (status != MCAX_OK)
        return status;
    size_t index;
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint || !registry_add(&module->endpoints, endpoint, &index)) {
        free(endpoint);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another endpoint");
    }
    *endpoint = (struct endpoint){
        .module = module, .peer = peer, .connection = connection, .id = ++module->newest_serial << 32 | index};
    status = introduce(endpoint);
    if (status != MCAX_OK) {
        ucx_disconnect(endpoint);
        return status;
    }
    *connection = (mcax_btl_connection_t){endpoint, module->config->piece_size, module->config->eager_limit,
                                          .lend_threshold = LEND_THRESHOLD};
    return MCAX_BUSY;
}

void ucx_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque;
    registry_remove(&endpoint->module->endpoints, (uint32_t)endpoint->id);
    routes_close(endpoint);
    packets_forget(endpoint);
    struct route *route, *next;
    LL_FOREACH_SAFE(endpoint->routes, route, next) {
        route->endpoint = NULL;
        route_release(route);
    }
    free(endpoint->their_address);
    free(endpoint);
}

/*
 * UCX 1.13 follows any active message but a short one with a handshake of its own, and aborts if the sender is gone
 * before it can answer. Over TCP a short one can be as large as a segment, so there we send no other.
 */
static void keep_to_short_messages(struct endpoint *endpoint, const char *description)
{
    static const char marker[] = "am_send: 0..<egr/short>..";
    const char *found = strstr(description, marker);
    size_t limit = found ? strtoul(found + strlen(marker), NULL, 10) : 0;
    if (!strstr(description, ":tcp/") || limit < MCAX_BTL_MIN_SEND_SIZE + FRAME_ROOM)
        return;
    endpoint->is_short_only = true;
    if (endpoint->connection->max_send_size > limit - FRAME_ROOM / 2)
        endpoint->connection->max_send_size = limit - FRAME_ROOM / 2;
}

/* No call tells a route's transports before UCX 1.14, but every release prints them. */
static mcax_status_t adapt_to_route(struct endpoint *endpoint, unsigned ucx_minor)
{
    const struct module *module = endpoint->module;
    char *description = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&description, &size);
    if (stream)
        ucp.ep_print_info(endpoint->latest->handle, stream);
    if (!stream || fclose(stream) != 0 || !description) {
        free(description);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to examine a UCX endpoint");
    }
    bool has_hardware = strstr(description, ":rc_") || strstr(description, ":dc_");
    endpoint->is_native = module->config->rma == RMA_NATIVE || (module->config->rma == RMA_AUTO && has_hardware);
    endpoint->connection->takes_gpu_memory = endpoint->is_native && module->knows_gpu_memory;
    if (ucx_minor == 13)
        keep_to_short_messages(endpoint, description);
    free(description);
    return MCAX_OK;
}

static mcax_status_t take_introduction(struct endpoint *endpoint, const char *blob, size_t size)
{
    struct module *module = endpoint->module;
    struct introduction theirs = {0}, ours = own_introduction(endpoint);
    memcpy(&theirs, blob, size < sizeof theirs ? size : sizeof theirs);
    if (theirs.layout_version != LAYOUT_VERSION)
        return mcax_fail(MCAX_UNREACHABLE, "the peer's ucx btl has layout version %u, and this one has %d",
                         theirs.layout_version, LAYOUT_VERSION);
    if (theirs.ucx_major != ours.ucx_major || theirs.ucx_minor != ours.ucx_minor)
        return mcax_fail(MCAX_UNREACHABLE, "UCX %u.%u cannot talk to UCX %u.%u; use one release on both sides",
                         ours.ucx_major, ours.ucx_minor, theirs.ucx_major, theirs.ucx_minor);
    if (theirs.address_size == 0 || size != sizeof theirs + theirs.address_size)
        return mcax_fail(MCAX_INVALID, "the peer's introduction made no sense");

    endpoint->their_id = theirs.id;
    endpoint->their_address = malloc(theirs.address_size);
    if (!endpoint->their_address)
        return mcax_fail_errno("cannot keep the peer's UCX address");
    memcpy(endpoint->their_address, blob + sizeof theirs, theirs.address_size);
    endpoint->latest = route_of(endpoint, module->workers);
    if (!endpoint->latest)
        return MCAX_UNREACHABLE;
    mcax_status_t status = adapt_to_route(endpoint, ours.ucx_minor);
    if (status == MCAX_OK)
        packet_greet(endpoint);
    return status;
}

void ucx_blob(void *opaque, const void *data, size_t size, int fd)
{
    (void)fd;
    struct endpoint *endpoint = opaque;
    if (endpoint->their_address || size == 0)
        return;
    if (take_introduction(endpoint, data, size) == MCAX_OK) {
        endpoint_check_connected(endpoint);
    } else {
        endpoint->is_reported = true;
        mcax_btl_failed(endpoint->peer);
    }
}

void endpoint_check_connected(struct endpoint *endpoint)
{
    if (endpoint->is_connected || endpoint->is_reported || !endpoint->is_greeted || !endpoint->latest)
        return;
    endpoint->is_connected = true;
    mcax_btl_connected(endpoint->peer);
}

void endpoint_break(struct endpoint *endpoint, ucs_status_t error)
{
    if (!endpoint || endpoint->error != UCS_OK)
        return;
    endpoint->error = error;
    endpoint->module->has_broken = true;
    mcax_btl_need_progress(endpoint->peer);
}

void endpoints_report_broken(struct module *module)
{
    module->has_broken = false;
    for (size_t i = 0; i < module->endpoints.used; i++) {
        struct endpoint *endpoint = module->endpoints.slots.items[i];
        if (!endpoint || endpoint->error == UCS_OK || endpoint->is_reported)
            continue;
        endpoint->is_reported = true;
        ucx_check(endpoint->error, "the peer has died, or the network has failed");
        mcax_btl_failed(endpoint->peer);
    }
}

/* Threads exit without a word, so someone has to look while any has a worker. */
bool ucx_tidy(void *opaque)
{
    struct module *module = ((struct endpoint *)opaque)->module;
    lanes_retire(module);
    return module->counters[COUNT_IDLE_WORKERS] < module->counters[COUNT_WORKERS];
}
