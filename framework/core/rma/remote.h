/* The initiator's handle on a peer's region. */
#ifndef CORE_RMA_REMOTE_H
#define CORE_RMA_REMOTE_H

#include "core/mem/mem.h"
#include "core/rma/layout.h"
#include "core/rma/rma.h"

enum { MAX_PATH_NAME = 96 };
enum word_use { WORD_GET, WORD_PUT, WORD_ATOMIC, WORD_USES };

/* What a remote keeps for each of its extents. */
struct remote_range {
    mcax_btl_attachment_t attachment;
    bool has_attachment; /* the btl has unpacked an rkey for it */
    bool may_relay;      /* without an import, a local GPU buffer can take PATH_GPU_RELAY */
    uint8_t gpu;         /* REGION_ON_* */
    uint8_t misalignment;
    struct kept_rkey *rkey; /* NULL unless it is imported for each GPU; see remote_import.h */
};

/* Ranges that are alike in all that decides a path. A remote has a few kinds at most, however many ranges it has. */
struct range_kind {
    const struct remote_range *example;
    uint64_t bytes;
};

enum attach_stage {
    ATTACH_UNSTARTED, /* from mcax_attach_later, and not used yet. It has no peer */
    ATTACH_PENDING,   /* its ranges have yet to arrive, or it has failed before they did */
    ATTACH_IMPORTING, /* all have arrived, and those on a GPU are being imported */
    ATTACH_DONE,
};

/* See dormancy.h. */
enum sleep { REMOTE_AWAKE, REMOTE_DOZING, REMOTE_DORMANT };

struct mcax_remote {
    /*
     * Threads read this first part without the lock. All but its atomics are constant. A thread may use a mapping only
     * while its `mapping_in_use` points to this remote, and only if it has then seen `mapped` or `is_visible` set.
     */
    _Alignas(CACHE_LINE) _Atomic(char *) mapped; /* the region's address, while it `is_visible` and has one extent */
    uint64_t inline_words[WORD_USES];            /* see rma_count_inline_words */
    mcax_t *mcax;
    struct region_shape shape;            /* from the key */
    bool has_membarrier, has_accelerator; /* copies of the context's, which save a load */
    atomic_bool is_visible;               /* it `is_mapped` and is awake, and `status` is MCAX_OK */
    _Atomic uint8_t excluded_paths;       /* those that the btl has declined for good */

    struct lane_tally *lanes; /* where inline operations count. It is set before the remote first becomes visible */
    _Atomic(const char *) path_name; /* "", or one of the names below */
    _Atomic mcax_peer_t owner;       /* MCAX_ANY_PEER until the application may use the peer's id */
    uint64_t owner_context;

    /* These are constant from ATTACH_DONE on, until the remote is released. */
    struct layout layout;
    struct remote_range *ranges; /* in the order of the layout's extents */
    struct range_kind *kinds;
    size_t kind_count;
    bool is_mapped; /* the CPU can reach every range */
    /* NULL, or why the first range that has no attachment has none. It is set once, and read without the lock. */
    _Atomic(char *) reason;

    mcax_status_t status; /* MCAX_OK, until its attach fails, or it is revoked or lost */
    char *error;          /* why its attach has failed, or NULL */
    struct peer *peer;    /* retained */
    uint64_t id, grant;
    bool has_grant;        /* the target counts this attach until we send FRAME_DETACH */
    bool is_exposed;       /* the target has sent an rkey, so its revocation waits for that frame */
    bool is_detached;      /* the application has called mcax_detach */
    size_t ops, transfers; /* that are unfinished. Each of the next counts among `ops` too */
    struct part *parts;    /* of unfinished batches. They may use the attachments at any time */
    struct mcax_remote *prev, *next;

    mcax_btl_attachment_t relay; /* stands for all the ranges on PATH_GPU_RELAY */

    /* attach.c */
    enum attach_stage stage;
    struct address *address; /* of its owner, while it is ATTACH_UNSTARTED */
    uint64_t region, secret;
    size_t ranges_due;  /* in all, as the first frame of the reply has said */
    struct op *waiting; /* operations that wait for the attach to end, or for imports */

    /* remote_import.c */
    struct remote_imports *imports; /* NULL unless some range has a kept rkey */
    bool has_unreachable_gpu;       /* some local GPU could not import it, so its name must not promise a direct path */

    /* dormancy.c */
    enum sleep sleep;
    uint64_t stamp;                                  /* the tick at which it was last looked at */
    struct mcax_remote *watched_prev, *watched_next; /* `watched_prev` is NULL while it is not watched */

    /* What `ranges` and `kinds` point to if there is only one, which saves allocations. */
    struct remote_range only_range;
    struct range_kind only_kind;
    char direct_name[MAX_PATH_NAME], relay_name[MAX_PATH_NAME], packets_name[MAX_PATH_NAME];
};

static inline bool remote_is_flat(const mcax_remote_t *remote)
{
    return remote->shape.flags & SHAPE_IS_FLAT;
}

static inline const struct remote_range *remote_range_of(const mcax_remote_t *remote, const struct extent *extent)
{
    return &remote->ranges[extent - layout_extents(&remote->layout)];
}

/* Counts an operation that has changed the word at `offset` through its mapping, under the lock. */
static inline void remote_count_mapped_atomic(const mcax_remote_t *remote, uint64_t offset)
{
    const char *method = remote_range_of(remote, layout_find(&remote->layout, offset))->attachment.method;
    traffic_count(traffic_by_constant(remote->peer, method), ACTIVITY_ATOMIC, 1, 0);
}

/* With no peer yet. NULL, with the error message set, if there is no room for it. */
mcax_remote_t *remote_create(mcax_t *mcax, const struct key *key);
/* For table_destroy too. */
void remote_destroy(void *item);

/*
 * Gives up the attachments and the grant once nothing can use them, and frees the remote once it is detached and idle.
 * Call it whenever that may have become so, but not inside a btl's call.
 */
void remote_release_unused(mcax_remote_t *remote);

/* One of its operations has finished. Not inside a btl's call, unless remote_is_in_service. */
static inline void remote_end_op(mcax_remote_t *remote)
{
    remote->ops--;
    if (unlikely(remote->status != MCAX_OK || remote->is_detached))
        remote_release_unused(remote);
}

static inline bool remote_is_in_service(const mcax_remote_t *remote)
{
    return remote->status == MCAX_OK && !remote->is_detached;
}

/* Lets calling threads use the remote's mappings without the lock, if it has them; or keeps new ones from doing so. */
void remote_set_visible(mcax_remote_t *remote, bool is_visible);
/* After this, an inline copy either sees that a remote has been hidden, or its hazard pointer is visible. */
void remotes_fence_inline_copies(const mcax_t *mcax);

/* Ends all access to the region, and fails the remote's operations with `status`. It may free a detached remote. */
void remote_invalidate(mcax_remote_t *remote, mcax_status_t status);
/* The same for a remote that is in service, with the message that its operations are to give. */
void remote_fail(mcax_remote_t *remote, mcax_status_t status, const char *format, ...) MCAX_PRINTF(3, 4);
/* A frame handler; see dispatch_frame. */
bool remote_on_revoke(struct peer *peer, const struct frame *frame);
void remotes_on_peer_lost(struct peer *peer);

/* Makes the names that mcax_remote_path gives, once all the ranges have arrived. */
void remote_name_paths(mcax_remote_t *remote);
/* Sets `reason`, unless there is one already or the text is empty. */
void remote_keep_reason(mcax_remote_t *remote, const char *text);
/* One of this process's GPUs cannot import the remote's memory, for this reason. */
void remote_note_unreachable_gpu(mcax_remote_t *remote, const char *reason);
/* Rules out a path for this remote from now on, and brings mcax_remote_path up to date. */
void remote_exclude_path(mcax_remote_t *remote, enum path path);
#define NO_RIGHTS_ERROR "the region has no rights; its owner must register it with MCAX_READ, MCAX_WRITE or both"
/* The error message for an operation on it that ends with `status`. */
const char *remote_error(const mcax_remote_t *remote, mcax_status_t status);

#endif
