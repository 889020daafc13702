/* The launch component pmix. The library is loaded at the first join, since it is large and few processes need it. */
#include <dlfcn.h>
#include <errno.h>
#include <mcax/launch.h>
#include <pmix.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define PMIX_CALLS(X) X(Init) X(Finalize) X(Put) X(Commit) X(Fence_nb) X(Get) X(Error_string)

/* PMIx's thread ends it, perhaps after the context has closed, so the last of the two frees it. */
struct fence {
    pthread_mutex_t mutex;
    pthread_cond_t ended;
    bool has_ended;
    pmix_status_t result;
    atomic_int references;
};

struct module {
    struct {
#define FIELD(name) __typeof__(PMIx_##name) *(name);
        PMIX_CALLS(FIELD)
    } pmix;
    pthread_mutex_t mutex; /* covers the start */
    bool is_started;
    pmix_proc_t self, job;
    pmix_key_t key;
    uint32_t size;
    struct fence *fence;
    atomic_bool has_joined;
};

/* PMIx is the process's. Each rank's first context to join meets the others' first, and so on. */
static atomic_uint joins;

static mcax_status_t check(const struct module *module, pmix_status_t result, const char *what)
{
    return result == PMIX_SUCCESS ? MCAX_OK
                                  : mcax_fail(MCAX_SYSTEM, "%s: PMIx gave %s", what, module->pmix.Error_string(result));
}

static mcax_status_t load(struct module *module)
{
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE); /* global, for its own plugins */
    if (!library)
        return mcax_fail(MCAX_UNSUPPORTED, "cannot load PMIx: %s", dlerror());
    bool has_all = true;
#define LOAD(name) has_all = has_all && (module->pmix.name = (__typeof__(PMIx_##name) *)dlsym(library, "PMIx_" #name));
    PMIX_CALLS(LOAD)
    mcax_status_t status = has_all ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "cannot use PMIx: %s", dlerror());
    dlclose(library);
    return status;
}

/* Its threads inherit a mask that leaves every signal to the application's. */
static mcax_status_t start(struct module *module)
{
    mcax_status_t status = load(module);
    if (status != MCAX_OK)
        return status;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    status = check(module, module->pmix.Init(&module->self, NULL, 0), "cannot reach the launcher");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    module->is_started = status == MCAX_OK;
    module->job = module->self;
    module->job.rank = PMIX_RANK_WILDCARD;
    return status;
}

static void fence_release(struct fence *fence)
{
    if (fence && --fence->references == 0)
        free(fence);
}

static void fence_ended(pmix_status_t result, void *arg)
{
    struct fence *fence = arg;
    pthread_mutex_lock(&fence->mutex);
    fence->result = result;
    fence->has_ended = true;
    pthread_cond_broadcast(&fence->ended);
    pthread_mutex_unlock(&fence->mutex);
    fence_release(fence);
}

/* The fence collects nothing, so that a rank pays only for the addresses that it asks for. */
static mcax_status_t publish(struct module *module, const char *address)
{
    pmix_value_t *size = NULL;
    mcax_status_t status =
        check(module, module->pmix.Get(&module->job, PMIX_JOB_SIZE, NULL, 0, &size), "cannot learn the job's size");
    if (status != MCAX_OK)
        return status;
    module->size = size->data.uint32;
    free(size);

    if (!*module->key)
        snprintf(module->key, sizeof module->key, "mcax.address.%u", joins++);
    pmix_value_t value = {PMIX_STRING, .data.string = (char *)address};
    pmix_status_t result = module->pmix.Put(PMIX_GLOBAL, module->key, &value);
    status = check(module, result == PMIX_SUCCESS ? module->pmix.Commit() : result, "cannot publish the address");
    if (status != MCAX_OK)
        return status;

    struct fence *fence = malloc(sizeof *fence);
    if (!fence)
        return mcax_fail_errno("cannot join");
    *fence = (struct fence){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .references = 2};
    module->fence = fence;
    result = module->pmix.Fence_nb(&module->job, 1, NULL, 0, fence_ended, fence);
    if (result != PMIX_SUCCESS)
        fence_ended(result == PMIX_OPERATION_SUCCEEDED ? PMIX_SUCCESS : result, fence);
    return MCAX_OK;
}

static bool await(struct fence *fence, int timeout_ms)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    int64_t nanoseconds = until.tv_nsec + (int64_t)(timeout_ms < 0 ? INT32_MAX : timeout_ms) * 1000000;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};

    pthread_mutex_lock(&fence->mutex);
    for (int error = 0; !fence->has_ended && error != ETIMEDOUT;)
        error = timeout_ms < 0 ? pthread_cond_wait(&fence->ended, &fence->mutex)
                               : pthread_cond_clockwait(&fence->ended, &fence->mutex, CLOCK_MONOTONIC, &until);
    bool has_ended = fence->has_ended;
    pthread_mutex_unlock(&fence->mutex);
    return has_ended;
}

static mcax_status_t join(void *opaque, const char *address, int timeout_ms, uint32_t *rank, uint32_t *size)
{
    struct module *module = opaque;
    pthread_mutex_lock(&module->mutex);
    mcax_status_t status = module->is_started ? MCAX_OK : start(module);
    if (status == MCAX_OK && !module->fence)
        status = publish(module, address);
    pthread_mutex_unlock(&module->mutex);
    if (status != MCAX_OK)
        return status;

    if (!await(module->fence, timeout_ms))
        return mcax_fail(MCAX_TIMEOUT, "not every rank has called mcax_join yet; call again");
    status = check(module, module->fence->result, "the job's ranks could not meet; one may have exited");
    module->has_joined = status == MCAX_OK;
    *rank = module->self.rank;
    *size = module->size;
    return status;
}

static mcax_status_t look_up(void *opaque, uint32_t rank, int timeout_ms, char **address)
{
    struct module *module = opaque;
    if (!module->has_joined)
        return mcax_fail(MCAX_INVALID, "this context has not joined its job; call mcax_join first");
    if (rank >= module->size)
        return mcax_fail(MCAX_INVALID, "there is no rank %u; the job's are 0 to %u", rank, module->size - 1);

    pmix_proc_t other = module->self;
    other.rank = rank;
    const pmix_info_t limit = {PMIX_TIMEOUT, .value = {PMIX_INT, .data.integer = timeout_ms / 1000 + 1}};
    pmix_value_t *value = NULL;
    if (check(module, module->pmix.Get(&other, module->key, &limit, 1, &value), "cannot fetch that rank's address") !=
        MCAX_OK)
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
        return mcax_fail_errno("cannot open pmix");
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

static const mcax_launch_ops_t ops = {sizeof ops, join, look_up};

MCAX_EXPORT const mcax_component_t mcax_launch_pmix_component = {
    MCAX_LAUNCH_COMPONENT("pmix"), .version = PACKAGE_VERSION, .priority = 50, .ops = &ops,
    .open = open_module,           .close = close_module,
};
