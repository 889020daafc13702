/* A context with a peer and work of every kind under way, for the fuzzers of frames and packets. */
#ifndef FUZZ_VICTIM_H
#define FUZZ_VICTIM_H

#include "core/peer/control.h"
#include "core/peer/state.h"

#include <stdlib.h>

enum { VICTIM_SIZE = 3000 };

struct victim {
    mcax_t *mcax, *other;
    mcax_peer_t peer, from_other;
    char *buffers[5];
};

static inline void must(mcax_status_t status)
{
    if (status != MCAX_OK)
        abort();
}

/* A btl that connects, and then loses every packet. */
static mcax_status_t lossy_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                   mcax_btl_connection_t *connection)
{
    (void)module, (void)info;
    *connection =
        (mcax_btl_connection_t){.endpoint = peer, .max_send_size = MCAX_BTL_MIN_SEND_SIZE, .eager_limit = 2000};
    return MCAX_OK;
}

static void lossy_disconnect(void *endpoint)
{
    (void)endpoint;
}

static mcax_status_t lossy_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                size_t size)
{
    (void)endpoint, (void)lane, (void)header, (void)data, (void)size;
    return MCAX_OK;
}

static bool lossy_progress(void *module)
{
    (void)module;
    return false;
}

static mcax_status_t lossy_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    static int silent = -1;
    (void)module, (void)wake;
    *fd = silent = silent < 0 ? epoll_create1(0) : silent;
    return MCAX_OK;
}

static inline struct victim victim_open(void)
{
    static const mcax_btl_ops_t ops = {
        .size = sizeof ops, lossy_connect, lossy_disconnect, lossy_send, lossy_progress, lossy_arm};
    static const mcax_component_t lossy = {MCAX_BTL_COMPONENT("lossy"), .ops = &ops};
    const char *settings[] = {"btl=lossy", "verbose=-1", NULL};
    struct victim victim;
    mcax_region_t *ours, *theirs;
    mcax_remote_t *remote, *theirs_on_ours;
    mcax_completion_t *done;
    for (size_t i = 0; i < 5; i++)
        victim.buffers[i] = calloc(1, VICTIM_SIZE);
    must(mcax_add_component(&lossy));
    must(mcax_open(settings, &victim.mcax));
    must(mcax_open(settings, &victim.other));
    must(mcax_register(victim.mcax, victim.buffers[0], VICTIM_SIZE, MCAX_READ | MCAX_WRITE, &ours));
    must(mcax_register(victim.other, victim.buffers[1], VICTIM_SIZE, MCAX_READ | MCAX_WRITE, &theirs));
    must(mcax_attach(victim.other, mcax_region_key(ours), &theirs_on_ours, NULL));
    must(mcax_attach(victim.mcax, mcax_region_key(theirs), &remote, NULL));
    victim.peer = mcax_remote_owner(remote);
    victim.from_other = mcax_remote_owner(theirs_on_ours);

    must(mcax_completion_create(victim.mcax, &done));
    must(mcax_recv(victim.mcax, victim.peer, 0, victim.buffers[2], VICTIM_SIZE, NULL, done));
    must(mcax_send(victim.mcax, victim.peer, 0, victim.buffers[3], VICTIM_SIZE, done));
    must(mcax_getv(remote, victim.buffers[4], (mcax_span_t[]){{0, 0, 100}, {2900, 200, 100}}, 2, done));
    must(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, done));
    return victim;
}

/* A CLOSE would make the victim wait for the packets that the btl dropped, so the other side only hangs up. */
static inline void victim_close(struct victim victim)
{
    struct thread *thread = progress_enter(victim.other);
    struct peer *peer = peer_find_any(victim.other, victim.from_other);
    control_drop_link(peer);
    peer_on_link_down(peer);
    progress_leave(victim.other, thread, MCAX_OK);
    must(mcax_close(victim.other, 10000));
    must(mcax_close(victim.mcax, 10000));
    for (size_t i = 0; i < 5; i++)
        free(victim.buffers[i]);
}

#endif
