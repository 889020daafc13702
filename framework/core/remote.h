/* The holder's side of one-sided operations. Packet handlers return whether the packet made sense. */
#ifndef CORE_REMOTE_H
#define CORE_REMOTE_H

#include "core/peer.h"

enum { MAX_PATH = 96 };
enum word_use { WORD_GET, WORD_PUT, WORD_ATOMIC, WORD_USES };

struct mcax_remote {
    /* Read without the lock. A thread uses `mapped` only while its `touching` names this remote. */
    _Alignas(CACHE_LINE) _Atomic(char *) mapped; /* NULL unless there is a mapping and `status` is MCAX_OK */
    uint64_t words[WORD_USES];                   /* how many 8-byte words each use may reach with no further check */
    mcax_t *mcax;
    _Atomic(const char *) path;
    struct peer *peer;
    uint64_t size;
    unsigned access, misalignment;
    bool has_barrier, has_accelerator;
    uint8_t gpu; /* REGION_ON_* */

    _Alignas(CACHE_LINE) mcax_status_t status; /* MCAX_REVOKED or MCAX_PEER_LOST, in the end */
    uint64_t id, hold;
    struct op *attaching;
    bool is_held;     /* the owner counts it, until it hears FRAME_DETACH */
    bool is_attached; /* by the btl */
    bool is_direct;   /* and that attachment works */
    bool is_detached; /* by the application */
    size_t ops, transfers;
    mcax_btl_attachment_t attachment;
    struct mcax_remote *prev, *next;
    char direct_path[MAX_PATH], packet_path[MAX_PATH];
};

/* ---- remote.c ---- */

void remote_on_attached(struct peer *peer, const struct attach_reply *reply, size_t ticket_size);
void remote_on_revoke(struct peer *peer, uint64_t id);
/* Lets go of whatever it no longer needs; it may be freed. Not inside a btl's call. */
void remote_settle(mcax_remote_t *remote);
void remotes_abandon(struct peer *peer);
void remote_destroy(void *item);

bool remote_may_stage(const mcax_remote_t *remote);
/* Why operations on it end with `status`. */
const char *remote_reason(const mcax_remote_t *remote, mcax_status_t status);

/* ---- request.c: what cannot be done at once through a mapping. The arguments are already checked ---- */

/* `spans` has `count` entries, of which some may be empty. */
mcax_status_t request_move(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                           mcax_completion_t *done);
mcax_status_t request_atomic(mcax_remote_t *remote, uint64_t offset, struct atomic atomic, uint64_t *old,
                             mcax_completion_t *done);

bool request_on_got(struct peer *peer, struct packet packet, const void *data, size_t size);
bool request_on_done(struct peer *peer, struct packet packet);

#endif
