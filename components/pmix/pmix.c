/*
 * The launch component pmix: finds peers by rank, through the PMIx launcher that started the job. A join publishes this
 * context's address and runs a fence across all ranks, which brings every address to each machine's PMIx server. A
 * look-up then asks only that server.
 *
 * libpmix is loaded at the first join, since it is large and few processes need it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <mcax/launch.h>
#include <pmix.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#define PMIX_CALLS(X) X(Init) X(Finalize) X(Put) X(Commit) X(Fence_nb) X(Get) X(Error_string)

/*
 * The state of a PMIx_Fence_nb. Its callback runs in PMIx's thread, possibly after the context has closed. So the
 * module and the callback each hold a reference, and the last to release it frees it.
 */
struct fence {
    pthread_mutex_t mutex;
    pthread_cond_t completed;
    bool is_complete;
    pmix_status_t result;
    atomic_int references;
};

struct module {
    struct {
#define FIELD(name) __typeof__(PMIx_##name) *(name);
        PMIX_CALLS(FIELD)
    } pmix;
    pthread_mutex_t mutex; /* serialises start_pmix and publish_address */
    bool is_started;
    pmix_proc_t self, job;
    pmix_key_t key; /* under which every rank publishes its address for this join */
    uint32_t size;
    struct fence *fence;
    atomic_bool has_joined;
};

/*
 * Counts the joins of this process, whose contexts all share one PMIx client. The count is part of the key, so the Nth
 * context to join in one rank finds the Nth in each other rank.
 */
static atomic_uint join_count;

static mcax_status_t check_pmix(const struct module *module, pmix_status_t result, const char *what)
{
    return result == PMIX_SUCCESS ? MCAX_OK
                                  : mcax_fail(MCAX_SYSTEM, "%s: PMIx gave %s", what, module->pmix.Error_string(result));
}

static mcax_status_t load_pmix(struct module *module)
{
    /* RTLD_GLOBAL, because PMIx's own plugins need its symbols. */
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
    if (!library)
        return mcax_fail(MCAX_UNSUPPORTED, "cannot load PMIx: %s", dlerror());
    bool has_all = true;
#define LOAD(name) has_all = has_all && (module->pmix.name = (__typeof__(PMIx_##name) *)dlsym(library, "PMIx_" #name));
    PMIX_CALLS(LOAD)
    mcax_status_t status = has_all ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "cannot use PMIx: %s", dlerror());
    dlclose(library);
    return status;
}

/*
 * The launcher takes a rank whose client has finalised for one that has left, and ends a fence that is under way
 * without it. But the rank may only be between two contexts. So the process holds a reference of its own until it
 * exits.
 */
static _Atomic pid_t connected_process;
static __typeof__(PMIx_Finalize) *finalize;

static void disconnect_at_exit(void)
{
    if (connected_process != getpid())
        return;
    mcax_guard_stdio();
    finalize(NULL, 0);
    mcax_unguard_stdio(-1);
}

static void stay_connected(const struct module *module)
{
    if (!atomic_compare_exchange_strong(&connected_process, &(pid_t){0}, getpid()) ||
        module->pmix.Init(&(pmix_proc_t){0}, NULL, 0) != PMIX_SUCCESS)
        return;
    finalize = module->pmix.Finalize;
    if (atexit(disconnect_at_exit) != 0)
        finalize(NULL, 0);
}

/* Signals are blocked during PMIx_Init, so that the threads that it starts never receive the application's signals. */
static mcax_status_t start_pmix(struct module *module)
{
    mcax_status_t status = load_pmix(module);
    if (status != MCAX_OK)
        return status;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    status = check_pmix(module, module->pmix.Init(&module->self, NULL, 0), "cannot connect to the PMIx launcher");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    module->is_started = status == MCAX_OK;
    if (module->is_started)
        stay_connected(module);
    module->job = module->self;
    module->job.rank = PMIX_RANK_WILDCARD;
    return status;
}

static void fence_release(struct fence *fence)
{
    if (fence && --fence->references == 0)
        free(fence);
}

static void fence_completed(pmix_status_t result, void *arg)
{
    struct fence *fence = arg;
    mcax_unguard_stdio(-1);
    pthread_mutex_lock(&fence->mutex);
    fence->result = result;
    fence->is_complete = true;
    pthread_cond_broadcast(&fence->completed);
    pthread_mutex_unlock(&fence->mutex);
    fence_release(fence);
}

/*
 * Publishes the address and starts the fence. The fence collects the data. Otherwise each look-up would wait for the
 * launcher's daemon on the other rank's machine, and a server that had already fetched that rank's data for an earlier
 * join might not fetch it again.
 */
static mcax_status_t publish_address(struct module *module, const char *address)
{
    pmix_value_t *size = NULL;
    mcax_status_t status = check_pmix(module, module->pmix.Get(&module->job, PMIX_JOB_SIZE, NULL, 0, &size),
                                      "cannot get the job's size from the launcher");
    if (status != MCAX_OK)
        return status;
    module->size = size->data.uint32;
    free(size);

    if (!*module->key)
        snprintf(module->key, sizeof module->key, "mcax.address.%u", join_count++);
    pmix_value_t value = {PMIX_STRING, .data.string = (char *)address};
    pmix_status_t result = module->pmix.Put(PMIX_GLOBAL, module->key, &value);
    status = check_pmix(module, result == PMIX_SUCCESS ? module->pmix.Commit() : result,
                        "cannot publish this context's address to the launcher");
    if (status != MCAX_OK)
        return status;

    struct fence *fence = malloc(sizeof *fence);
    if (!fence)
        return mcax_fail_errno("cannot start the fence of mcax_join");
    *fence = (struct fence){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .references = 2};
    module->fence = fence;
    static const pmix_info_t collect = {PMIX_COLLECT_DATA, .value = {PMIX_BOOL, .data.flag = true}};
    mcax_guard_stdio(); /* PMIx's thread opens files for the collected data, perhaps after the join has timed out */
    result = module->pmix.Fence_nb(&module->job, 1, &collect, 1, fence_completed, fence);
    if (result != PMIX_SUCCESS)
        fence_completed(result == PMIX_OPERATION_SUCCEEDED ? PMIX_SUCCESS : result, fence);
    return MCAX_OK;
}

/* Returns whether the fence completed within the timeout. */
static bool wait_for_fence(struct fence *fence, int timeout_ms)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    int64_t nanoseconds = until.tv_nsec + (int64_t)(timeout_ms < 0 ? INT32_MAX : timeout_ms) * 1000000;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};

    pthread_mutex_lock(&fence->mutex);
    for (int error = 0; !fence->is_complete && error != ETIMEDOUT;)
        error = timeout_ms < 0 ? pthread_cond_wait(&fence->completed, &fence->mutex)
                               : pthread_cond_clockwait(&fence->completed, &fence->mutex, CLOCK_MONOTONIC, &until);
    bool is_complete = fence->is_complete;
    pthread_mutex_unlock(&fence->mutex);
    return is_complete;
}

static mcax_status_t pmix_join(void *opaque, const char *address, int timeout_ms, uint32_t *rank, uint32_t *size)
{
    struct module *module = opaque;
    pthread_mutex_lock(&module->mutex);
    mcax_status_t status = module->is_started ? MCAX_OK : start_pmix(module);
    if (status == MCAX_OK && !module->fence)
        status = publish_address(module, address);
    pthread_mutex_unlock(&module->mutex);
    if (status != MCAX_OK)
        return status;

    if (!wait_for_fence(module->fence, timeout_ms))
        return mcax_fail(MCAX_TIMEOUT, "not every rank has called mcax_join yet; call again");
    status = check_pmix(module, module->fence->result,
                        "the fence of mcax_join failed, which can happen when another rank has exited");
    module->has_joined = status == MCAX_OK;
    *rank = module->self.rank;
    *size = module->size;
    return status;
}

static mcax_status_t pmix_look_up(void *opaque, uint32_t rank, int timeout_ms, char **address)
{
    struct module *module = opaque;
    if (!module->has_joined)
        return mcax_fail(MCAX_INVALID, "this context has not joined its job; call mcax_join first");
    if (rank >= module->size)
        return mcax_fail(MCAX_INVALID, "there is no rank %u; the job's ranks are 0 to %u", rank, module->size - 1);

    pmix_proc_t other = module->self;
    other.rank = rank;
    const pmix_info_t limit = {PMIX_TIMEOUT, .value = {PMIX_INT, .data.integer = timeout_ms / 1000 + 1}};
    pmix_value_t *value = NULL;
    if (check_pmix(module, module->pmix.Get(&other, module->key, &limit, 1, &value),
                   "cannot fetch the rank's address from the launcher") != MCAX_OK)
        return MCAX_UNREACHABLE;
    *address = value->type == PMIX_STRING ? value->data.string : NULL;
    free(value);
    return MCAX_OK;
}

static mcax_status_t open_module(mcax_instance_t *instance, const void *config, void **opened)
{
    (void)instance, (void)config;
    if (!getenv("PMIX_NAMESPACE"))
        return mcax_fail(MCAX_UNSUPPORTED,
                         "no PMIx launcher started this process; start it with mpirun or `srun --mpi=pmix`, "
                         "or pass mcax_address to mcax_connect");
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot open the pmix component");
    *module = (struct module){.mutex = PTHREAD_MUTEX_INITIALIZER};
    *opened = module;
    return MCAX_OK;
}

static void close_module(void *opaque)
{
    struct module *module = opaque;
    if (module->is_started)
        module->pmix.Finalize(NULL, 0);
    fence_release(module->fence);
    free(module);
}

static const mcax_launch_ops_t ops = {sizeof ops, pmix_join, pmix_look_up};

MCAX_EXPORT const mcax_component_t mcax_launch_pmix_component = {
    MCAX_LAUNCH_COMPONENT("pmix"), .version = PACKAGE_VERSION, .priority = 50, .ops = &ops,
    .open = open_module,           .close = close_module,
};
