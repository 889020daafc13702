/* Passes over a remote's kept rkeys, each of which imports them all for one queue. One pass runs at a time. */
#include "core/rma/remote_import.h"

#include "core/mem/gpu_import.h"
#include "core/peer/btl_glue.h"

#include <stdlib.h>

/* Imports that the btl has cached end at once, so a pass releases the lock after this many ranges. */
enum { RANGES_AT_ONCE = 128 };

#define NO_MEMORY_ERROR "no memory is left to import the region"

/* A queue whose buffers need not wait for views: it has them, or is having them made by the pass. */
struct known_queue {
    mcax_gpu_queue_t *queue;
    struct known_queue *next;
};

struct remote_imports {
    struct known_queue *queues;
    struct pass {
        range_imported_fn *on_range; /* NULL while there is no pass */
        void (*on_end)(mcax_remote_t *remote);
        mcax_gpu_queue_t *queue; /* NULL in the attach's pass */
        size_t index;
        struct gpu_import *import; /* of that range, or NULL while the pass waits for its timer */
        struct range_view *view;   /* which that import will fill, unless `queue` is NULL */
    } pass;
    struct timer timer;
};

bool remote_keep_rkey(mcax_remote_t *remote, struct remote_range *range, const void *rkey, size_t size)
{
    if (!remote->imports)
        remote->imports = calloc(1, sizeof *remote->imports);
    range->rkey = remote->imports ? malloc(sizeof *range->rkey + size) : NULL;
    if (!range->rkey)
        return false;
    *range->rkey = (struct kept_rkey){.size = size};
    copy_bytes(range->rkey->bytes, rkey, size);
    return true;
}

/* ---- A pass ---- */

static void continue_pass(void *arg);

/* Returns whether the pass goes on at once. */
static bool step_pass(mcax_remote_t *remote)
{
    struct remote_imports *imports = remote->imports;
    if (++imports->pass.index % RANGES_AT_ONCE != 0)
        return true;
    imports->timer = (struct timer){.fire = continue_pass, .arg = remote};
    timer_set(progress_loop(remote->mcax), &imports->timer, MICROSECOND);
    return false;
}

static void on_import_ended(void *arg, const mcax_btl_attachment_t *attachment, const char *error)
{
    mcax_remote_t *remote = arg;
    struct pass *pass = &remote->imports->pass;
    pass->import = NULL;
    if (pass->on_range(remote, pass->index, attachment, error) && step_pass(remote))
        continue_pass(remote);
}

static bool needs_import(const mcax_remote_t *remote, const struct remote_range *range, const mcax_gpu_queue_t *queue)
{
    return range->rkey && !(range->has_attachment && gpu_import_serves(remote->mcax, &range->attachment, queue));
}

static void start_import(mcax_remote_t *remote)
{
    struct pass *pass = &remote->imports->pass;
    const struct kept_rkey *rkey = remote->ranges[pass->index].rkey;
    const uint64_t size = extent_size(&layout_extents(&remote->layout)[pass->index]);
    const struct gpu_import_request request = {rkey->bytes, rkey->size, size, pass->queue, on_import_ended, remote};
    pass->view = pass->queue ? malloc(sizeof *pass->view) : NULL;
    pass->import = pass->view || !pass->queue ? gpu_import_start(remote->peer, &request) : NULL;
    if (!pass->import)
        remote_fail(remote, MCAX_NO_RESOURCE, NO_MEMORY_ERROR);
}

static void continue_pass(void *arg)
{
    mcax_remote_t *remote = arg;
    struct pass *pass = &remote->imports->pass;
    while (pass->index < remote->layout.count) {
        if (needs_import(remote, &remote->ranges[pass->index], pass->queue)) {
            start_import(remote);
            return;
        }
        if (!step_pass(remote))
            return;
    }
    pass->on_range = NULL;
    pass->on_end(remote);
}

void remote_import_ranges(mcax_remote_t *remote, range_imported_fn *on_range, void (*on_end)(mcax_remote_t *remote))
{
    remote->imports->pass = (struct pass){.on_range = on_range, .on_end = on_end};
    continue_pass(remote);
}

/* ---- Views ---- */

static bool add_view(mcax_remote_t *remote, size_t index, const mcax_btl_attachment_t *attachment, const char *error)
{
    struct pass *pass = &remote->imports->pass;
    const struct remote_range *range = &remote->ranges[index];
    struct range_view *view = pass->view;
    pass->view = NULL;
    *view = (struct range_view){pass->queue, *range, range->rkey->views};
    view->range.has_attachment = attachment != NULL;
    view->range.attachment = attachment ? *attachment : (mcax_btl_attachment_t){0};
    view->range.may_relay &= !range->has_attachment; /* imports work, so the relay would not reach this GPU either */
    range->rkey->views = view;
    if (!attachment && !view->range.may_relay)
        remote_note_unreachable_gpu(remote, error);
    return true;
}

static void resume_waiting(mcax_remote_t *remote)
{
    while (remote->waiting)
        op_defer(remote->waiting, remote->waiting->resume);
}

static bool needs_views(const mcax_remote_t *remote, const mcax_gpu_queue_t *queue)
{
    for (size_t i = 0; i < remote->kind_count; i++)
        if (needs_import(remote, remote->kinds[i].example, queue))
            return true;
    return false;
}

/* The operation waits before anything can fail, so that a failure resumes it. It also keeps the remote in being. */
bool remote_await_views_slowly(mcax_remote_t *remote, mcax_gpu_queue_t *queue, struct op *op, op_fn *resume)
{
    struct remote_imports *imports = remote->imports;
    const bool is_passing = imports->pass.on_range != NULL;
    if (remote->status != MCAX_OK)
        return false;
    struct known_queue *known;
    LL_SEARCH_SCALAR(imports->queues, known, queue, queue);
    if (known ? !is_passing || imports->pass.queue != queue : !needs_views(remote, queue))
        return false;
    op->resume = resume;
    op_enqueue(&remote->waiting, op);
    if (is_passing)
        return true;

    known = malloc(sizeof *known);
    if (!known) {
        remote_fail(remote, MCAX_NO_RESOURCE, NO_MEMORY_ERROR);
        return true;
    }
    known->queue = queue;
    LL_PREPEND(imports->queues, known);
    imports->pass = (struct pass){.on_range = add_view, .on_end = resume_waiting, .queue = queue};
    continue_pass(remote);
    return true;
}

/* ---- The end ---- */

void remote_imports_stop(mcax_remote_t *remote)
{
    struct remote_imports *imports = remote->imports;
    if (!imports)
        return;
    if (imports->pass.import)
        gpu_import_cancel(imports->pass.import);
    free(imports->pass.view);
    imports->pass = (struct pass){0};
    timer_clear(progress_loop(remote->mcax), &imports->timer);
}

void remote_imports_detach(mcax_remote_t *remote)
{
    remote_imports_stop(remote);
    for (const struct remote_range *range = remote->ranges; range < remote->ranges + remote->layout.count; range++)
        for (const struct range_view *view = range->rkey ? range->rkey->views : NULL; view; view = view->next)
            if (view->range.has_attachment)
                btl_detach(remote->peer, &view->range.attachment);
}

void remote_imports_destroy(mcax_remote_t *remote)
{
    if (!remote->imports)
        return;
    for (const struct remote_range *range = remote->ranges; range < remote->ranges + remote->layout.count; range++) {
        struct range_view *views = range->rkey ? range->rkey->views : NULL, *view, *next;
        LL_FOREACH_SAFE(views, view, next)
            free(view);
        free(range->rkey);
    }
    struct known_queue *known, *next;
    LL_FOREACH_SAFE(remote->imports->queues, known, next)
        free(known);
    free(remote->imports);
}
