/*
 * A remote's GPU ranges on this machine, which are imported for each GPU that copies to or from them.
 *
 * The attach imports them once, for the GPU that the process is most likely to use, and keeps their rkeys. When a
 * buffer on another GPU first meets the remote, its operation waits while they are imported for that GPU too. Each such
 * further import is a view: a stand-in for the range, with an attachment of its own, or with none if that GPU cannot
 * reach the memory.
 */
#ifndef CORE_RMA_REMOTE_IMPORT_H
#define CORE_RMA_REMOTE_IMPORT_H

#include "core/rma/remote.h"

struct range_view {
    const mcax_gpu_queue_t *queue; /* of the local buffers that it is for */
    struct remote_range range;
    struct range_view *next;
};

struct kept_rkey {
    _Atomic(struct range_view *) views; /* it grows at its head, and a batch's task reads it without the lock */
    size_t size;
    char bytes[];
};

/* Returns false when out of memory. */
bool remote_keep_rkey(mcax_remote_t *remote, struct remote_range *range, const void *rkey, size_t size);

/* Receives the result of one range's import. Returns false if that has failed the remote, which may then be gone. */
typedef bool range_imported_fn(mcax_remote_t *remote, size_t index, const mcax_btl_attachment_t *attachment,
                               const char *error);
/* The attach's imports: one for each kept rkey, in turn. No callback comes after remote_imports_stop. */
void remote_import_ranges(mcax_remote_t *remote, range_imported_fn *on_range, void (*on_end)(mcax_remote_t *remote));

bool remote_await_views_slowly(mcax_remote_t *remote, mcax_gpu_queue_t *queue, struct op *op, op_fn *resume);

/*
 * For an attached remote, and a local buffer of `queue`, which is NULL for host memory. If views are
 * missing, it returns true and has `resume` called when the operation should ask again.
 */
static inline bool remote_await_views(mcax_remote_t *remote, mcax_gpu_queue_t *queue, struct op *op, op_fn *resume)
{
    return unlikely(queue && remote->imports) && remote_await_views_slowly(remote, queue, op, resume);
}

/* The range, or its view, for a local buffer of `queue`. It needs no lock. */
static inline const struct remote_range *remote_range_for(const struct remote_range *range,
                                                          const mcax_gpu_queue_t *queue)
{
    if (unlikely(queue && range->rkey))
        for (const struct range_view *view = range->rkey->views; view; view = view->next)
            if (view->queue == queue)
                return &view->range;
    return range;
}

/* Cancels the import that is under way, and starts no other. */
void remote_imports_stop(mcax_remote_t *remote);
/* Also detaches the views, once no transfer uses them. */
void remote_imports_detach(mcax_remote_t *remote);
void remote_imports_destroy(mcax_remote_t *remote);

#endif
