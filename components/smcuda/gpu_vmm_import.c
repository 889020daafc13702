/*
 * The holder of a peer's VMM memory. An import is filled a window at a time, and then opened to each GPU that wants it.
 * All the ranges and messages of one run share it. While it lasts the owner's cuMemUnmap frees nothing, so an idle one
 * is closed after a second or two.
 */
#include "gpu_vmm.h"

#include <stdlib.h>
#include <string.h>

/* Any further queue has its access set again for each rkey. */
enum { REMEMBERED_QUEUES = 16 };

/* A call of `import_gpu` that has yet to end. It holds a reference to the import, which passes to `unpacked`. */
struct waiter {
    mcax_btl_import_t *request;
    struct unpacked_rkey *unpacked;
    mcax_gpu_queue_t *queue;
    uint64_t offset;
    struct waiter *prev, *next;
};

struct vmm_import {
    struct vmm_range range; /* in the owner; the key of the holder's table */
    uint64_t id;
    struct endpoint *endpoint;
    mcax_gpu_queue_t *queue; /* on which it is mapped and unmapped */

    /* The window's job writes these. */
    char *base;
    uint64_t mapped, mappings, id_sum;

    bool is_full;    /* every mapping is there; until then it is in the holder's `unfilled` */
    bool is_listed;  /* it is in the table; if not, it is closed at its last release */
    bool is_recent;  /* released since the last trim */
    bool is_closing; /* `close_job` is queued, behind any other job of this import */
    size_t references;
    struct waiter *waiters;

    mcax_gpu_queue_t *allowed[REMEMBERED_QUEUES];
    size_t allowed_count;
    mcax_gpu_queue_t *allowing; /* NULL, or the queue for which `access_job` is unfinished */
    struct vmm_result access_result;
    mcax_ordered_job_t access_job, close_job;

    struct vmm_import *prev, *next; /* in `unfilled`, or in `idle` while it has no references */
    UT_hash_handle hh;
};

struct vmm_holder {
    struct vmm_import *listed;   /* a hash table */
    struct vmm_import *unfilled; /* the window serves the first */
    struct vmm_import *idle;     /* least recently used first */
    uint64_t idle_bytes;

    struct window {
        enum { WINDOW_UNUSED, WINDOW_REQUESTED, WINDOW_MAPPING } stage;
        struct vmm_import *import; /* NULL if that was closed during WINDOW_REQUESTED */
        size_t wanted, count;
        uint64_t room;    /* the bytes of the run that are neither mapped nor in `exports` */
        bool has_lost_fd; /* so the later mappings of this answer are of no use */
        mcax_gpu_export_t exports[VMM_WINDOW];
        size_t mapped_count; /* by `job` */
        struct vmm_result result;
        mcax_ordered_job_t job;
    } window;
};

static const struct gpu *gpu_of(const struct vmm_import *import)
{
    return &import->endpoint->module->gpu;
}

static struct vmm_holder *holder_of(const struct vmm_import *import)
{
    return import->endpoint->vmm_holder;
}

static void add_to_counter(const struct endpoint *endpoint, enum counter counter, int64_t change)
{
    mcax_count(&endpoint->module->counters[counter], change);
}

/* NOLINTBEGIN(clang-analyzer-core.NullDereference,clang-analyzer-unix.Malloc): it misreads the lists and the table */

/* ---- Closing ---- */

static void unmap_import(mcax_ordered_job_t *job)
{
    const struct vmm_import *import = container_of(job, struct vmm_import, close_job);
    const struct gpu *gpu = gpu_of(import);
    if (import->base)
        gpu->accelerator->unmap(gpu->module, import->queue, import->base, import->range.size, import->mapped);
}

static void free_import(mcax_ordered_job_t *job)
{
    struct vmm_import *import = container_of(job, struct vmm_import, close_job);
    add_to_counter(import->endpoint, COUNT_VMM_MAPPINGS, -(int64_t)import->mappings);
    free(import);
}

static void unlist_import(struct vmm_import *import)
{
    if (import->is_listed)
        HASH_DEL(holder_of(import)->listed, import);
    import->is_listed = false;
}

/* It has no references, and is in neither list. The job is queued at once, so that the core's confirmation follows. */
static void close_import(struct vmm_import *import)
{
    unlist_import(import);
    import->is_closing = true;
    import->close_job = (mcax_ordered_job_t){.run = unmap_import, .finish = free_import};
    mcax_btl_offload_ordered(import->endpoint->peer, &import->close_job);
}

static void end_idleness(struct vmm_import *import)
{
    DL_DELETE(holder_of(import)->idle, import);
    holder_of(import)->idle_bytes -= import->range.size;
}

/* Takes a listed import out of the cache. An idle one is closed now, and one that is in use at its last release. */
static void drop_import(struct vmm_import *import)
{
    unlist_import(import);
    if (import->references > 0)
        return;
    end_idleness(import);
    close_import(import);
}

static void abandon_unfilled(struct vmm_import *import)
{
    struct vmm_holder *holder = holder_of(import);
    DL_DELETE(holder->unfilled, import);
    if (holder->window.stage == WINDOW_REQUESTED && holder->window.import == import)
        holder->window.import = NULL;
    close_import(import);
}

void vmm_release_import(struct vmm_import *import)
{
    struct vmm_holder *holder = holder_of(import);
    const struct endpoint *endpoint = import->endpoint;
    if (--import->references > 0)
        return;
    if (!import->is_full) {
        abandon_unfilled(import);
    } else if (!import->is_listed) {
        close_import(import);
    } else {
        import->is_recent = true;
        DL_APPEND(holder->idle, import);
        holder->idle_bytes += import->range.size;
        while (holder->idle_bytes > endpoint->module->config->vmm_idle_limit)
            drop_import(holder->idle);
        mcax_btl_tidy_later(endpoint->peer);
    }
}

bool vmm_trim_idle(struct endpoint *endpoint)
{
    struct vmm_holder *holder = endpoint->vmm_holder;
    if (!holder)
        return false;
    struct vmm_import *import, *next;
    DL_FOREACH_SAFE(holder->idle, import, next) {
        if (import->is_recent)
            import->is_recent = false;
        else
            drop_import(import);
    }
    return holder->idle != NULL;
}

void vmm_evict(struct endpoint *endpoint, uint64_t address, uint64_t size)
{
    if (!endpoint->vmm_holder)
        return;
    struct vmm_import *import, *next;
    HASH_ITER(hh, endpoint->vmm_holder->listed, import, next) {
        if (import->range.base - address < size || address - import->range.base < import->range.size)
            drop_import(import);
    }
}

void vmm_destroy_holder(struct endpoint *endpoint)
{
    if (endpoint->vmm_holder)
        vmm_close_exports(endpoint->vmm_holder->window.exports, endpoint->vmm_holder->window.count);
    free(endpoint->vmm_holder);
}

/* ---- Ending the waits ---- */

static void fill_attachment(const struct waiter *waiter)
{
    waiter->request->attachment = (mcax_btl_attachment_t){
        waiter->unpacked, waiter->unpacked->vmm->base + waiter->offset, "cuda_vmm", .gpu = waiter->queue};
}

/* For an error, call mcax_fail first. */
static void end_wait(struct waiter *waiter, mcax_status_t status)
{
    struct vmm_import *import = waiter->unpacked->vmm;
    DL_DELETE(import->waiters, waiter);
    waiter->request->btl_state = NULL;
    if (status == MCAX_OK)
        fill_attachment(waiter);
    mcax_btl_imported(waiter->request, status);
    if (status != MCAX_OK) {
        free(waiter->unpacked);
        vmm_release_import(import);
    }
    free(waiter);
}

/* Ends the waits for one queue, or for all if that is NULL. */
static void end_waits(struct vmm_import *import, const mcax_gpu_queue_t *queue, const struct vmm_result *result)
{
    struct waiter *waiter, *next;
    DL_FOREACH_SAFE(import->waiters, waiter, next)
        if (!queue || waiter->queue == queue)
            end_wait(waiter, result->status == MCAX_OK ? MCAX_OK : mcax_fail(result->status, "%s", result->error));
}

/* The error message is mcax_last_error's. Only waiters refer to an unfilled import, so this closes it. */
static void fail_unfilled(struct vmm_import *import, mcax_status_t status)
{
    struct vmm_result result;
    vmm_set_result(&result, status);
    end_waits(import, NULL, &result);
}

void smcuda_cancel_import(void *endpoint, mcax_btl_import_t *request)
{
    (void)endpoint;
    if (request->btl_state)
        end_wait(request->btl_state, mcax_fail(MCAX_CANCELLED, "the import of the peer's GPU memory was given up"));
}

/* ---- Access ---- */

static bool is_allowed(const struct vmm_import *import, const mcax_gpu_queue_t *queue)
{
    for (size_t i = 0; i < import->allowed_count; i++)
        if (import->allowed[i] == queue)
            return true;
    return false;
}

static void allow_access(mcax_ordered_job_t *job)
{
    struct vmm_import *import = container_of(job, struct vmm_import, access_job);
    const struct gpu *gpu = gpu_of(import);
    vmm_set_result(&import->access_result,
                   gpu->accelerator->allow_access(gpu->module, import->allowing, import->base, import->range.size));
}

static void allow_next_queue(struct vmm_import *import);

static void on_access_allowed(mcax_ordered_job_t *job)
{
    struct vmm_import *import = container_of(job, struct vmm_import, access_job);
    if (import->access_result.status == MCAX_OK && import->allowed_count < REMEMBERED_QUEUES)
        import->allowed[import->allowed_count++] = import->allowing;
    end_waits(import, import->allowing, &import->access_result);
    import->allowing = NULL;
    allow_next_queue(import);
}

static void allow_next_queue(struct vmm_import *import)
{
    if (!import->is_full || !import->waiters || import->allowing)
        return;
    import->allowing = import->waiters->queue;
    import->access_job = (mcax_ordered_job_t){.run = allow_access, .finish = on_access_allowed};
    mcax_btl_offload_ordered(import->endpoint->peer, &import->access_job);
}

/* ---- Filling ---- */

static void request_next_window(struct endpoint *endpoint)
{
    struct vmm_holder *holder = endpoint->vmm_holder;
    struct window *window = &holder->window;
    while (window->stage == WINDOW_UNUSED && holder->unfilled) {
        struct vmm_import *import = holder->unfilled;
        const struct vmm_request request = {LAYOUT_VERSION, BLOB_VMM_REQUEST, import->id, import->mapped,
                                            window->wanted};
        const mcax_status_t status = mcax_btl_send_blob(endpoint->peer, &request, sizeof request, -1);
        if (status == MCAX_OK)
            *window = (struct window){.stage = WINDOW_REQUESTED,
                                      .import = import,
                                      .wanted = window->wanted,
                                      .room = import->range.size - import->mapped};
        else
            fail_unfilled(import, status);
    }
}

static void empty_window(struct window *window)
{
    vmm_close_exports(window->exports, window->count);
    window->count = 0;
    window->stage = WINDOW_UNUSED;
}

static void map_window(mcax_ordered_job_t *job)
{
    struct window *window = container_of(job, struct window, job);
    struct vmm_import *import = window->import;
    const struct gpu *gpu = gpu_of(import);
    mcax_status_t status = MCAX_OK;
    for (; window->mapped_count < window->count; window->mapped_count++) {
        const mcax_gpu_export_t *exported = &window->exports[window->mapped_count];
        status = gpu->accelerator->map_export(gpu->module, import->queue, &import->base, import->range.size,
                                              import->mapped, exported);
        if (status != MCAX_OK)
            break;
        import->mapped += exported->size;
        import->id_sum += exported->id;
        import->mappings++;
    }
    if (status == MCAX_OK && import->mapped == import->range.size && (import->id_sum | MCAX_GPU_ID_VMM) != import->id)
        status = mcax_fail(MCAX_INVALID, "the owner has replaced the GPU memory since it offered it");
    vmm_set_result(&window->result, status);
}

static void on_window_mapped(mcax_ordered_job_t *job)
{
    struct window *window = container_of(job, struct window, job);
    struct vmm_import *import = window->import;
    struct endpoint *endpoint = import->endpoint;
    add_to_counter(endpoint, COUNT_VMM_MAPPINGS, (int64_t)window->mapped_count);
    empty_window(window);
    if (window->result.status != MCAX_OK) {
        end_waits(import, NULL, &window->result);
    } else if (!import->is_closing && import->mapped == import->range.size) {
        DL_DELETE(endpoint->vmm_holder->unfilled, import);
        import->is_full = true;
        allow_next_queue(import);
    }
    request_next_window(endpoint);
}

static struct window *requested_window(const struct endpoint *endpoint)
{
    struct vmm_holder *holder = endpoint->vmm_holder;
    return holder && holder->window.stage == WINDOW_REQUESTED ? &holder->window : NULL;
}

bool vmm_on_mapping(struct endpoint *endpoint, const void *data, size_t size, int fd)
{
    struct window *window = requested_window(endpoint);
    struct vmm_mapping mapping;
    if (!window || size != sizeof mapping || window->count == window->wanted)
        return false;
    memcpy(&mapping, data, sizeof mapping);
    if (mapping.size == 0 || mapping.size > window->room)
        return false;
    if (!window->import || window->has_lost_fd)
        return true;
    const int kept = mapping.has_fd ? mcax_btl_dup_private(fd) : -1;
    window->has_lost_fd = mapping.has_fd && kept < 0;
    if (window->has_lost_fd)
        return true;
    window->exports[window->count++] = (mcax_gpu_export_t){mapping.size, mapping.id, kept, mapping.handle};
    window->room -= mapping.size;
    return true;
}

/* The text comes from the peer, and may end up on a terminal. */
static mcax_status_t fail_refused(struct vmm_window_end *end)
{
    end->error[sizeof end->error - 1] = '\0';
    for (char *at = end->error; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    return mcax_fail(MCAX_UNSUPPORTED, "the owner cannot export the GPU memory: %s", end->error);
}

/* Windows shrink while descriptors are lost, and grow again otherwise. Only the loss of a lone one is a failure. */
bool vmm_on_window_end(struct endpoint *endpoint, const void *data, size_t size)
{
    struct window *window = requested_window(endpoint);
    struct vmm_window_end end;
    if (!window || size != sizeof end)
        return false;
    memcpy(&end, data, sizeof end);
    const bool was_lone = window->wanted == 1;
    if (window->has_lost_fd)
        window->wanted = (window->wanted + 1) / 2;
    else if (window->wanted < VMM_WINDOW)
        window->wanted++;

    if (window->import && window->count > 0) {
        window->stage = WINDOW_MAPPING;
        window->job = (mcax_ordered_job_t){.run = map_window, .finish = on_window_mapped};
        mcax_btl_offload_ordered(endpoint->peer, &window->job);
        return true;
    }
    empty_window(window);
    if (window->import && !window->has_lost_fd)
        fail_unfilled(window->import, fail_refused(&end));
    else if (window->import && was_lone)
        fail_unfilled(window->import,
                      mcax_fail(MCAX_NO_RESOURCE, "no file descriptor is left to receive the peer's GPU "
                                                  "memory; raise `ulimit -n` in both processes"));
    request_next_window(endpoint);
    return true;
}

/* ---- Starting ---- */

/* Takes a reference to the run's import. One with another id is of memory that the owner has replaced since. */
static struct vmm_import *acquire_cached(struct vmm_holder *holder, const struct vmm_rkey *rkey)
{
    struct vmm_import *import;
    HASH_FIND(hh, holder->listed, &rkey->range, sizeof rkey->range, import);
    if (import && import->id != rkey->id) {
        drop_import(import);
        return NULL;
    }
    if (import && import->references++ == 0)
        end_idleness(import);
    return import;
}

/* NULL when out of memory. */
static struct vmm_import *acquire_import(struct endpoint *endpoint, const struct vmm_rkey *rkey,
                                         mcax_gpu_queue_t *queue)
{
    if (!endpoint->vmm_holder) {
        if (!(endpoint->vmm_holder = malloc(sizeof *endpoint->vmm_holder)))
            return NULL;
        *endpoint->vmm_holder = (struct vmm_holder){.window.wanted = VMM_WINDOW};
    }
    struct vmm_holder *holder = endpoint->vmm_holder;
    struct vmm_import *import = acquire_cached(holder, rkey);
    add_to_counter(endpoint, import ? COUNT_VMM_HITS : COUNT_VMM_MISSES, 1);
    if (import || !(import = malloc(sizeof *import)))
        return import;
    *import = (struct vmm_import){rkey->range, rkey->id, endpoint, queue, .references = 1};
    HASH_ADD(hh, holder->listed, range, sizeof import->range, import);
    import->is_listed = import->hh.tbl != NULL;
    DL_APPEND(holder->unfilled, import);
    return import;
}

static mcax_status_t check_rkey(const struct module *module, const struct vmm_rkey *rkey, size_t size)
{
    if (size == 0 || size > rkey->range.size || rkey->address - rkey->range.base > rkey->range.size - size ||
        rkey->range.size > PTRDIFF_MAX)
        return mcax_fail(MCAX_INVALID, "the peer's rkey describes a range that lies outside its GPU mappings");
    if (!module->config->use_cuda_ipc)
        return mcax_fail(MCAX_UNSUPPORTED, "btl_smcuda_use_cuda_ipc is false");
    if (!module->gpu.accelerator || !module->gpu.accelerator->map_export)
        return mcax_fail(MCAX_UNSUPPORTED, "this process has no accelerator that can map memory from cuMemCreate");
    return MCAX_OK;
}

mcax_status_t vmm_import(struct endpoint *endpoint, mcax_btl_import_t *request)
{
    struct vmm_rkey rkey;
    memcpy(&rkey, request->ticket, sizeof rkey);
    mcax_gpu_queue_t *queue = NULL;
    mcax_status_t status = check_rkey(endpoint->module, &rkey, request->size);
    if (status == MCAX_OK)
        status = gpu_choose_queue(endpoint->module, request->queue, &rkey.device, rkey.allows_same_gpu, &queue);
    if (status != MCAX_OK)
        return status;

    struct waiter *waiter = malloc(sizeof *waiter);
    struct unpacked_rkey *unpacked = malloc(sizeof *unpacked);
    struct vmm_import *import = waiter && unpacked ? acquire_import(endpoint, &rkey, queue) : NULL;
    if (!import) {
        free(waiter);
        free(unpacked);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to import a peer's GPU memory");
    }
    *unpacked = (struct unpacked_rkey){.is_gpu = true, .vmm = import};
    *waiter = (struct waiter){request, unpacked, queue, .offset = rkey.address - rkey.range.base};
    if (is_allowed(import, queue)) {
        fill_attachment(waiter);
        free(waiter);
        return MCAX_OK;
    }
    request->btl_state = waiter;
    DL_APPEND(import->waiters, waiter);
    allow_next_queue(import);
    request_next_window(endpoint);
    return MCAX_BUSY;
}

/* NOLINTEND(clang-analyzer-core.NullDereference,clang-analyzer-unix.Malloc) */
