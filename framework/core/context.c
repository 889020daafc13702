/* Opening and closing. */
#include "core/gpu.h"
#include "core/match.h"
#include "core/memory.h"
#include "core/region.h"
#include "core/remote.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

mcax_status_t fail_null(const char *argument)
{
    return mcax_fail(MCAX_INVALID, "the argument `%s` must not be NULL", argument);
}

mcax_status_t fail_closing(void)
{
    return mcax_fail(MCAX_INVALID, "the context is closed or shut down; open another");
}

static mcax_status_t gather_btls(mcax_t *mcax)
{
    mcax->self_btl = (struct btl){.ops = &self_btl_ops, .name = "self"};
    for (const mcax_instance_t *found; (found = mca_selected(mcax->mca, "btl", mcax->btl_count)) != NULL;) {
        if (mcax->btl_count == MAX_BTLS)
            return mcax_fail(MCAX_NO_RESOURCE, "more than %d btls can run; choose among them with the parameter btl",
                             MAX_BTLS);
        mcax->btls[mcax->btl_count++] = (struct btl){.ops = found->ops,
                                                     .module = found->module,
                                                     .name = found->info.name,
                                                     .priority = found->info.priority,
                                                     .fd = -1};
    }
    return MCAX_OK;
}

/* Peers have working folders of their own, so the address holds the whole path. */
static mcax_status_t resolve_socket_dir(const char *given, struct address *address)
{
    if (!*given)
        return MCAX_OK;
    char *path = realpath(given, NULL);
    if (!path) {
        mcax_fail_errno("link_socket_dir must name a folder that exists, but is %s", given);
        return MCAX_INVALID;
    }
    mcax_status_t status = MCAX_OK;
    if (!memccpy(address->socket_dir, path, '\0', sizeof address->socket_dir))
        status = mcax_fail(MCAX_INVALID, "link_socket_dir is %s, but a socket's folder can have %d bytes at most", path,
                           MAX_SOCKET_DIR);
    free(path);
    return status;
}

static mcax_status_t make_address(mcax_t *mcax)
{
    uint64_t random[4];
    if (getentropy(random, sizeof random) < 0)
        return mcax_fail_errno("cannot make the context's secret");
    mcax->address = (struct address){.context = random[0], .secret = {random[1], random[2]}};
    mcax->region_seed = random[3];
    return resolve_socket_dir(mcax->config.link_socket_dir, &mcax->address);
}

static bool can_use_network(const mcax_t *mcax)
{
    for (size_t i = 0; i < mcax->btl_count; i++)
        if (mcax->btls[i].ops->uses_network)
            return true;
    return false;
}

static mcax_status_t start_serving(mcax_t *mcax)
{
    mcax_status_t status = loop_open(&mcax->loop);
    if (status != MCAX_OK)
        return status;
    mcax->listener = (struct listener){&mcax->loop,
                                       &mcax->address,
                                       can_use_network(mcax) ? mcax->config.link_interfaces : NULL,
                                       mcax->config.link_port,
                                       mcax->config.connect_timeout,
                                       handshake_greet,
                                       .arg = mcax};
    status = listener_open(&mcax->listener);
    if (status != MCAX_OK)
        goto close_loop;
    mcax->address_text = address_format(&mcax->address);
    status = mcax->address_text ? service_start(mcax) : mcax_fail_errno("cannot make the context's address");
    if (status != MCAX_OK)
        goto close_listener;
    return MCAX_OK;

close_listener:
    listener_close(&mcax->listener);
close_loop:
    loop_close(&mcax->loop);
    return status;
}

/* No other thread is left, and no peer that is not gone. */
static void destroy(mcax_t *mcax)
{
    channels_destroy(mcax);
    table_destroy(&mcax->remotes, remote_destroy);
    table_destroy(&mcax->holds, free);
    table_destroy(&mcax->regions, region_destroy);
    loans_expire(mcax, NEVER);
    table_destroy(&mcax->peers, peer_destroy);
    completions_destroy(mcax);
    op_pool_destroy(mcax);
    stage_destroy(mcax);
    free(mcax->spare_transfer);
    memory_destroy(mcax);
    mca_close(mcax->mca);
    if (mcax->event_fd >= 0)
        close(mcax->event_fd);
    free(mcax->address_text);
    lock_destroy(&mcax->lock);
    free(mcax);
}

static mcax_status_t set_up(mcax_t *mcax, const char *const *settings)
{
    mcax->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mcax->event_fd < 0)
        return mcax_fail_errno("cannot create the context's event descriptor");
    mcax_status_t status = config_open(mcax, settings);
    if (status != MCAX_OK)
        return status;
    mcax->instance = mca_core(mcax->mca);
    mcax->counters = mcax_counters(mcax->instance);
    gpu_open(mcax);
    status = gather_btls(mcax);
    if (status == MCAX_OK)
        status = make_address(mcax);
    return status == MCAX_OK ? start_serving(mcax) : status;
}

mcax_status_t mcax_open(const char *const *settings, mcax_t **mcax)
{
    if (!mcax)
        return fail_null("mcax");
    *mcax = NULL;
    mcax_t *fresh = aligned_alloc(CACHE_LINE, sizeof *fresh);
    if (!fresh)
        return mcax_fail_errno("cannot create a context");
    *fresh = (mcax_t){.heap.file.fd = -1, .pid = getpid()};
    lock_init(&fresh->lock);

    mcax_status_t status = set_up(fresh, settings);
    if (status == MCAX_OK)
        *mcax = fresh;
    else
        destroy(fresh);
    return status;
}

static bool is_alone(void *mcax)
{
    return ((mcax_t *)mcax)->connections == 0;
}

static mcax_status_t part_from_peers(mcax_t *mcax, struct thread *thread, int timeout_ms)
{
    if (mcax->reporter == thread)
        return mcax_fail(MCAX_INVALID, "a callback cannot close its own context; close it after mcax_progress returns");
    mcax->is_closing = true;
    listener_close(&mcax->listener);
    gates_abandon(mcax);
    while (mcax->peers_by_context)
        peer_disconnect(mcax->peers_by_context, "the context is being closed");
    receives_cancel(mcax);
    engine_announce(mcax);
    engine_signal(mcax);
    if (engine_wait(mcax, thread,
                    &(struct wait){is_alone, mcax, deadline_after(thread, timeout_ms), .is_for_link = true}))
        return MCAX_OK;
    return mcax_fail(MCAX_TIMEOUT,
                     "%zu peers have not confirmed the goodbye yet; keep every buffer, and call again or exit",
                     mcax->connections);
}

mcax_status_t mcax_shutdown(mcax_t *mcax, int timeout_ms)
{
    if (!mcax)
        return fail_null("mcax");
    if (mcax->pid != getpid())
        return mcax_fail(MCAX_INVALID, "the context belongs to the parent of this process; leave it alone");
    struct thread *thread = engine_enter(mcax);
    mcax_status_t status = part_from_peers(mcax, thread, timeout_ms);
    engine_leave(mcax, thread);
    return status;
}

mcax_status_t mcax_close(mcax_t *mcax, int timeout_ms)
{
    mcax_status_t status = mcax ? mcax_shutdown(mcax, timeout_ms) : MCAX_OK;
    if (!mcax || status != MCAX_OK)
        return status;
    service_stop(mcax);
    loop_close(&mcax->loop);
    destroy(mcax);
    return MCAX_OK;
}

const char *mcax_address(mcax_t *mcax)
{
    return mcax ? mcax->address_text : NULL;
}
