/*
 * Wire-up and teardown of an endpoint. Each side sends the other three blobs, each with a descriptor: its doorbell, the
 * eventfd that wakes it, and a new mailbox for the other side to write into. An endpoint is connected once it has
 * received all three.
 */
#include "gpu_vmm.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

void *shared_map(int fd, uint64_t offset, size_t size)
{
    struct stat file;
    if (fd < 0) {
        mcax_fail(MCAX_NO_RESOURCE, "no file descriptor is left to receive a peer's shared memory; raise `ulimit -n`");
        return NULL;
    }
    if (fstat(fd, &file) < 0 || size > (uint64_t)file.st_size || offset > (uint64_t)file.st_size - size) {
        mcax_fail(MCAX_INVALID, "a peer's shared memory file is smaller than the range that the peer asked to map");
        return NULL;
    }
    return mcax_btl_map_file(fd, offset, size);
}

/* The file is sealed, so that no peer can shrink it under this process's mapping. */
mcax_status_t shared_create(const char *name, size_t size, int *fd, void **base)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) /* ftruncate would raise SIGXFSZ */
        return mcax_fail(MCAX_NO_RESOURCE, "cannot create %zu bytes of shared memory; raise `ulimit -f`", size);
    *fd = MCAX_NEW_FD(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (*fd < 0)
        return mcax_fail_errno("cannot create shared memory");

    mcax_status_t status = MCAX_NO_RESOURCE;
    if (ftruncate(*fd, (off_t)size) < 0 || fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0) {
        status = mcax_fail_errno("cannot size shared memory to %zu bytes", size);
        goto close_fd;
    }
    *base = shared_map(*fd, 0, size);
    if (*base)
        return MCAX_OK;

close_fd:
    close(*fd);
    return status;
}

mcax_status_t send_blob(struct endpoint *endpoint, struct blob blob, int fd)
{
    blob.version = LAYOUT_VERSION;
    return mcax_btl_send_blob(endpoint->peer, &blob, sizeof blob, fd);
}

/* Finds a free bit in the doorbell, and grows the table of endpoints if that is needed. */
static mcax_status_t find_free_index(struct module *module, uint32_t *index)
{
    for (*index = 0; *index < module->capacity; ++*index)
        if (!module->endpoints[*index])
            return MCAX_OK;
    if (module->capacity == MAX_ENDPOINTS)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "this context has reached smcuda's limit of %d peers; disconnect some, or open another context",
            MAX_ENDPOINTS);

    size_t capacity = module->capacity ? 2 * module->capacity : 8;
    void *endpoints = reallocarray((void *)module->endpoints, capacity, sizeof(void *));
    if (!endpoints)
        return mcax_fail_errno("cannot allocate an smcuda endpoint");
    module->endpoints = endpoints;
    while (module->capacity < capacity)
        module->endpoints[module->capacity++] = NULL;
    return MCAX_OK;
}

/* Creates the mailbox on which this endpoint receives, and sends the three wire-up blobs. */
static mcax_status_t send_wireup(struct endpoint *endpoint)
{
    const struct module *module = endpoint->module;
    int fd = -1;
    void *mailbox = NULL;
    mcax_status_t status = shared_create("mcax-mailbox", sizeof *endpoint->in, &fd, &mailbox);
    if (status != MCAX_OK)
        return status;
    endpoint->in = mailbox;

    const struct blob last = {.type = BLOB_MAILBOX,
                              .mailbox = {module->cookie, (uintptr_t)&module->cookie, endpoint->index,
                                          module->has_barrier, module->config->use_cma}};
    status = send_blob(endpoint, (struct blob){.type = BLOB_DOORBELL}, module->doorbell_fd);
    if (status == MCAX_OK)
        status = send_blob(endpoint, (struct blob){.type = BLOB_WAKE_FD}, module->wake_fd);
    if (status == MCAX_OK)
        status = send_blob(endpoint, last, fd);
    close(fd);
    return status;
}

mcax_status_t smcuda_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                             mcax_btl_connection_t *connection)
{
    if (!info->is_local)
        return mcax_fail(MCAX_UNREACHABLE, "the peer is on another machine");
    uint32_t index;
    mcax_status_t status = find_free_index(module, &index);
    if (status != MCAX_OK)
        return status;
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return mcax_fail_errno("cannot allocate an smcuda endpoint");
    *endpoint = (struct endpoint){.module = module,
                                  .peer = peer,
                                  .connection = connection,
                                  .index = index,
                                  .peer_wake_fd = -1,
                                  .pid = info->pid,
                                  .name = info->name,
                                  .is_this_process = info->pid == getpid()};

    status = send_wireup(endpoint);
    if (status != MCAX_OK) {
        smcuda_disconnect(endpoint);
        return status;
    }
    const struct config *config = endpoint->module->config;
    endpoint->module->endpoints[index] = endpoint;
    *connection = (mcax_btl_connection_t){endpoint, config->piece_size, config->eager_limit, .takes_gpu_memory = true};
    return MCAX_BUSY;
}

void smcuda_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque;
    endpoint->module->endpoints[endpoint->index] = NULL;
    doorbell_remove_endpoint(endpoint);
    ring_clear_blocked(endpoint);
    bulk_reset(endpoint);
    segments_destroy(endpoint);
    ipc_destroy(endpoint);
    vmm_destroy_holder(endpoint);
    mcax_btl_unmap_file(endpoint->in, sizeof *endpoint->in);
    if (endpoint->out)
        job_unmap_mailbox(endpoint);
    mcax_btl_unmap_file(endpoint->peer_doorbell, sizeof *endpoint->peer_doorbell);
    if (endpoint->peer_wake_fd >= 0)
        close(endpoint->peer_wake_fd);
    free(endpoint);
}

bool smcuda_trim_idle(void *opaque)
{
    struct endpoint *endpoint = opaque;
    transfer_check_helper(endpoint);
    bool has_imports = gpu_trim_idle(endpoint);
    return bulk_trim_idle(endpoint) || has_imports || endpoint->awaiting_helper;
}

#define AVOIDING_CMA \
    "Memory from mcax_alloc does not need that. To do without this warning, set btl_smcuda_use_cma=false"

/* Tests CMA by reading the peer's cookie. Returns NULL if that works, and otherwise the reason and the cure. */
static const char *probe_cma(struct endpoint *endpoint, const struct blob *blob)
{
    if (endpoint->pid == 0)
        return "the peer is in another PID namespace, so CMA cannot name it; let the two processes share one, as with "
               "Docker's --pid or a pod's shareProcessNamespace. " AVOIDING_CMA;
    uint64_t cookie = 0;
    if (cma_read(endpoint, &cookie, blob->mailbox.cookie_address, sizeof cookie) != 0 || cookie != blob->mailbox.cookie)
        return "the kernel refuses CMA (process_vm_readv); that takes CAP_SYS_PTRACE, or one user for both processes "
               "and kernel.yama.ptrace_scope=0, and a seccomp profile that allows it. " AVOIDING_CMA;
    return NULL;
}

static bool accept_mailbox(struct endpoint *endpoint, const struct blob *blob, int fd)
{
    if (!endpoint->peer_doorbell || endpoint->peer_wake_fd < 0 || blob->mailbox.index >= MAX_ENDPOINTS) {
        mcax_fail(MCAX_INVALID, "the peer's smcuda wire-up messages were out of order or invalid");
        return false;
    }
    endpoint->out = shared_map(fd, 0, sizeof *endpoint->out);
    if (!endpoint->out)
        return false;
    endpoint->peer_index = blob->mailbox.index;
    endpoint->has_barrier = endpoint->module->has_barrier && blob->mailbox.has_barrier;

    const bool wants_cma = endpoint->module->config->use_cma && blob->mailbox.allows_cma;
    const char *obstacle = wants_cma ? probe_cma(endpoint, blob) : "btl_smcuda_use_cma is false on one side or both";
    endpoint->connection->why_no_direct_access = wants_cma ? obstacle : NULL;
    atomic_store(&endpoint->in->can_cma, !obstacle);
    if (obstacle)
        mcax_log(endpoint->module->instance, MCAX_LOG_INFO, "%s: the path is copy, not cma: %s", endpoint->name,
                 obstacle);
    mcax_btl_connected(endpoint->peer);
    return true;
}

/* Handles one of the three wire-up blobs. Returns false, with mcax_last_error set, on failure. */
static bool accept_wireup_blob(struct endpoint *endpoint, const struct blob *blob, int fd)
{
    if (blob->type == BLOB_DOORBELL && !endpoint->peer_doorbell) {
        endpoint->peer_doorbell = shared_map(fd, 0, sizeof *endpoint->peer_doorbell);
        return endpoint->peer_doorbell != NULL;
    }
    if (blob->type == BLOB_WAKE_FD && endpoint->peer_wake_fd < 0) {
        endpoint->peer_wake_fd = MCAX_NEW_FD(fcntl(fd, F_DUPFD_CLOEXEC, 0));
        if (endpoint->peer_wake_fd < 0)
            mcax_fail(MCAX_NO_RESOURCE, "no file descriptor is left to receive a peer's eventfd; raise `ulimit -n`");
        return endpoint->peer_wake_fd >= 0;
    }
    return accept_mailbox(endpoint, blob, fd);
}

/* Returns false, with mcax_last_error set, if it breaks the protocol. */
static bool accept_vmm_blob(struct endpoint *endpoint, uint32_t type, const void *data, size_t size, int fd)
{
    if (type == BLOB_VMM_REQUEST   ? vmm_on_request(endpoint, data, size)
        : type == BLOB_VMM_MAPPING ? vmm_on_mapping(endpoint, data, size, fd)
                                   : vmm_on_window_end(endpoint, data, size))
        return true;
    mcax_fail(MCAX_INVALID, "the peer's messages about GPU memory were out of order or invalid");
    return false;
}

void smcuda_blob(void *opaque, const void *data, size_t size, int fd)
{
    struct endpoint *endpoint = opaque;
    struct blob blob = {0};
    if (endpoint->has_failed || size == 0)
        return;
    memcpy(&blob, data, size < sizeof blob ? size : sizeof blob);

    if (blob.version != LAYOUT_VERSION) {
        mcax_fail(
            MCAX_UNREACHABLE,
            "the peer's smcuda has layout version %u, and this one has %d; use the same release of mcax on both sides",
            blob.version, LAYOUT_VERSION);
        endpoint->has_failed = true;
    } else if (!endpoint->out) {
        endpoint->has_failed = !accept_wireup_blob(endpoint, &blob, fd);
    } else if (blob.type == BLOB_SEGMENT) {
        segment_import(endpoint, &blob, fd);
    } else if (blob.type == BLOB_SEGMENT_FREED) {
        segment_drop_import(endpoint, blob.segment.id);
    } else if (blob.type >= BLOB_VMM_REQUEST && blob.type <= BLOB_VMM_WINDOW_END) {
        endpoint->has_failed = !accept_vmm_blob(endpoint, blob.type, data, size, fd);
    }
    if (endpoint->has_failed)
        mcax_btl_failed(endpoint->peer);
}
