/* The initiator's handle on a peer's region. */
#ifndef CORE_RMA_REMOTE_H
#define CORE_RMA_REMOTE_H

#include "core/mem/mem.h"
#include "core/rma/rma.h"

enum { MAX_PATH_NAME = 96 };
enum word_use { WORD_GET, WORD_PUT, WORD_ATOMIC, WORD_USES };

struct mcax_remote {
    /*
     * Threads read this first part without the lock. Only the two atomics change once it is attached. A thread may use
     * the mapping only while its `mapping_in_use` points to this remote.
     */
    _Alignas(CACHE_LINE) _Atomic(char *) mapped; /* NULL unless the CPU can reach the region and `status` is MCAX_OK */
    uint64_t inline_words[WORD_USES];            /* see rma_count_inline_words */
    mcax_t *mcax;
    _Atomic(const char *) path_name; /* one of the two names below */
    struct peer *peer;               /* retained */
    uint64_t size;
    unsigned access, misalignment;
    bool has_membarrier, has_accelerator; /* copies of the context's, which save a load */
    uint8_t gpu;                          /* REGION_ON_* */

    _Alignas(CACHE_LINE) mcax_status_t status; /* MCAX_OK, until it becomes MCAX_REVOKED or MCAX_PEER_LOST */
    uint64_t id, grant;
    struct op *attaching;    /* the mcax_attach, until the target has answered */
    bool has_grant;          /* the target counts this attach until we send FRAME_DETACH */
    bool has_attachment;     /* the btl has unpacked an rkey for it */
    bool is_detached;        /* the application has called mcax_detach */
    unsigned excluded_paths; /* those that the btl has declined for good */
    size_t ops, transfers;   /* that are unfinished */
    mcax_btl_attachment_t attachment;
    struct mcax_remote *prev, *next;
    char direct_name[MAX_PATH_NAME], packets_name[MAX_PATH_NAME];
};

/* Frame handlers; see dispatch_frame. */
bool remote_on_attached(struct peer *peer, const struct frame *frame);
bool remote_on_revoke(struct peer *peer, const struct frame *frame);
void remotes_on_peer_lost(struct peer *peer);

/*
 * Gives up the attachment and the grant once nothing can use them, and frees the remote once it is detached and idle.
 * Call it whenever that may have become so, but not inside a btl's call.
 */
void remote_release_unused(mcax_remote_t *remote);
/* For table_destroy too. */
void remote_destroy(void *item);

/* Rules out a path for this remote from now on, and brings mcax_remote_path up to date. */
void remote_exclude_path(mcax_remote_t *remote, enum path path);
/* The error message for an operation on it that ends with `status`. */
const char *remote_error(const mcax_remote_t *remote, mcax_status_t status);

#endif
