/* Records the UCT handles behind each ucp_mem_h, and lends them to UCX 1.13's puts and gets. */
#include "handle_reuse.h"

#include "imports.h"
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <uct/api/uct.h>
#include <utlist.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* A UCT handle that may be on loan. A memory domain that pins nothing gives the same one for all memory. */
struct lent_handle {
    struct lent_key {
        uct_md_h md;
        uct_mem_h memh;
    } key;
    size_t references;
    UT_hash_handle hh;
};

/* What one ucp_mem_map has registered. */
struct mapping {
    ucp_mem_h memh;
    uintptr_t start, end;
    struct part {
        struct lent_handle *handle;
        struct part *next;
    } * parts; /* one for each memory domain */
    UT_hash_handle hh;
};

static struct {
    __typeof__(ucp_mem_map) *mem_map;
    __typeof__(ucp_mem_unmap) *mem_unmap;
    __typeof__(ucp_put_nbx) *put_nbx;
    __typeof__(ucp_get_nbx) *get_nbx;
    ucs_status_t (*md_mem_reg)(uct_md_h md, void *address, size_t size, unsigned flags, uct_mem_h *memh);
    ucs_status_t (*md_mem_dereg)(uct_md_h md, uct_mem_h memh);
} real;

/* The two hash tables are global, as libucp is. Their lock is never held during a call of UCX. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct mapping *mappings;
static struct lent_handle *lent_handles;

/* Which of our calls this thread is in. */
static _Thread_local struct {
    struct mapping *recording; /* in ucp_mem_map */
    ucp_mem_h given;           /* in a put or a get */
    bool is_managing;          /* in ucp_mem_map or ucp_mem_unmap, whose deregistrations are meant */
} this_call;

/* NOLINTBEGIN(clang-analyzer-core.*,clang-analyzer-unix.Malloc): it misreads uthash */

/* ---- The tables. These need the lock ---- */

static struct lent_handle *find_handle(uct_md_h md, uct_mem_h memh)
{
    const struct lent_key key = {md, memh};
    struct lent_handle *handle;
    HASH_FIND(hh, lent_handles, &key, sizeof key, handle);
    return handle;
}

static struct lent_handle *find_or_add_handle(uct_md_h md, uct_mem_h memh)
{
    struct lent_handle *handle = find_handle(md, memh);
    if (handle || !(handle = malloc(sizeof *handle)))
        return handle;
    *handle = (struct lent_handle){.key = {md, memh}};
    HASH_ADD(hh, lent_handles, key, sizeof handle->key, handle);
    if (handle->hh.tbl)
        return handle;
    free(handle);
    return NULL;
}

/* If memory runs out, UCX only registers as it would without this file. */
static void add_part(struct mapping *mapping, uct_md_h md, uct_mem_h memh)
{
    struct part *part = malloc(sizeof *part);
    if (!part || !(part->handle = find_or_add_handle(md, memh))) {
        free(part);
        return;
    }
    part->handle->references++;
    LL_PREPEND(mapping->parts, part);
}

static void free_mapping(struct mapping *mapping)
{
    struct part *part, *next;
    LL_FOREACH_SAFE(mapping->parts, part, next) {
        if (--part->handle->references == 0) {
            HASH_DEL(lent_handles, part->handle);
            free(part->handle);
        }
        free(part);
    }
    free(mapping);
}

static bool find_loan(uct_md_h md, uintptr_t start, uintptr_t end, uct_mem_h *memh)
{
    const struct mapping *mapping;
    HASH_FIND_PTR(mappings, (void *)&this_call.given, mapping);
    if (!mapping || start < mapping->start || end > mapping->end)
        return false;
    const struct part *part = mapping->parts;
    while (part && part->handle->key.md != md)
        part = part->next;
    if (part)
        *memh = part->handle->key.memh;
    return part != NULL;
}

/* ---- What libucp calls ---- */

static ucs_status_t register_or_lend(uct_md_h md, void *address, size_t size, unsigned flags, uct_mem_h *memh)
{
    if (this_call.given) {
        pthread_rwlock_rdlock(&lock);
        const bool is_lent = find_loan(md, (uintptr_t)address, (uintptr_t)address + size, memh);
        pthread_rwlock_unlock(&lock);
        if (is_lent)
            return UCS_OK;
    }
    const ucs_status_t result = real.md_mem_reg(md, address, size, flags, memh);
    struct mapping *mapping = this_call.recording;
    if (result == UCS_OK && mapping && (uintptr_t)address <= mapping->start &&
        (uintptr_t)address + size >= mapping->end) {
        pthread_rwlock_wrlock(&lock);
        add_part(mapping, md, *memh);
        pthread_rwlock_unlock(&lock);
    }
    return result;
}

/* UCX calls this just before it completes the operation, so the mapping still exists. */
static ucs_status_t deregister_unless_lent(uct_md_h md, uct_mem_h memh)
{
    pthread_rwlock_rdlock(&lock);
    const bool is_lent = !this_call.is_managing && find_handle(md, memh);
    pthread_rwlock_unlock(&lock);
    return is_lent ? UCS_OK : real.md_mem_dereg(md, memh);
}

/* ---- What the btl calls ---- */

static ucs_status_t map_and_record(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return UCS_ERR_NO_MEMORY;
    *mapping =
        (struct mapping){.start = (uintptr_t)params->address, .end = (uintptr_t)params->address + params->length};
    this_call.recording = mapping;
    this_call.is_managing = true;
    const ucs_status_t result = real.mem_map(context, params, memh);
    this_call.recording = NULL;
    this_call.is_managing = false;

    pthread_rwlock_wrlock(&lock);
    if (result == UCS_OK) {
        mapping->memh = *memh;
        HASH_ADD_PTR(mappings, memh, mapping);
    }
    if (!mapping->hh.tbl)
        free_mapping(mapping);
    pthread_rwlock_unlock(&lock);
    return result;
}

static ucs_status_t forget_and_unmap(ucp_context_h context, ucp_mem_h memh)
{
    struct mapping *mapping;
    pthread_rwlock_wrlock(&lock);
    HASH_FIND_PTR(mappings, (void *)&memh, mapping);
    if (mapping) {
        HASH_DEL(mappings, mapping);
        free_mapping(mapping);
    }
    pthread_rwlock_unlock(&lock);

    this_call.is_managing = true;
    const ucs_status_t result = real.mem_unmap(context, memh);
    this_call.is_managing = false;
    return result;
}

/* NOLINTEND(clang-analyzer-core.*,clang-analyzer-unix.Malloc) */

static ucs_status_ptr_t put_with_handle(ucp_ep_h ep, const void *data, size_t size, uint64_t address, ucp_rkey_h rkey,
                                        const ucp_request_param_t *params)
{
    this_call.given = params->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH ? params->memh : NULL;
    ucs_status_ptr_t request = real.put_nbx(ep, data, size, address, rkey, params);
    this_call.given = NULL;
    return request;
}

static ucs_status_ptr_t get_with_handle(ucp_ep_h ep, void *data, size_t size, uint64_t address, ucp_rkey_h rkey,
                                        const ucp_request_param_t *params)
{
    this_call.given = params->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH ? params->memh : NULL;
    ucs_status_ptr_t request = real.get_nbx(ep, data, size, address, rkey, params);
    this_call.given = NULL;
    return request;
}

void handle_reuse_install(void *libucp)
{
    static const struct import replacements[] = {
        {"uct_md_mem_dereg", deregister_unless_lent},
        {"uct_md_mem_reg", register_or_lend},
        {0},
    };
    unsigned major, minor;
    ucp.get_version(&major, &minor, &(unsigned){0});
    if (major != 1 || minor != 13)
        return;
    real.md_mem_reg = (__typeof__(real.md_mem_reg))dlsym(libucp, "uct_md_mem_reg");
    real.md_mem_dereg = (__typeof__(real.md_mem_dereg))dlsym(libucp, "uct_md_mem_dereg");
    redirect_imports(dlsym(libucp, "ucp_mem_map"), replacements);

    real.mem_map = ucp.mem_map;
    real.mem_unmap = ucp.mem_unmap;
    real.put_nbx = ucp.put_nbx;
    real.get_nbx = ucp.get_nbx;
    ucp.mem_map = map_and_record;
    ucp.mem_unmap = forget_and_unmap;
    ucp.put_nbx = put_with_handle;
    ucp.get_nbx = get_with_handle;
}
