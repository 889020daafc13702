/*
 * What every call of the mock driver goes through: the mutex, the initialisation state, counters and fault injection.
 * Also cuInit, error names and symbol lookup.
 */
#include "mock.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_SYMBOLS = 256 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static enum { UNINITIALIZED, RUNNING, FORKED, EXITING } state;
static uint64_t calls, faults, violations, blocked;
static struct symbol {
    const char *name;
    uint64_t calls;
} symbols[MAX_SYMBOLS];
static struct {
    char name[64];
    uint64_t countdown;
    CUresult error;
} fault;
static _Thread_local CUresult injected_error;
_Thread_local bool is_driver_thread;

uint64_t env_number(const char *variable, uint64_t fallback)
{
    const char *text = getenv(variable);
    return text && *text ? strtoull(text, NULL, 0) : fallback;
}

int driver_version(void)
{
    return (int)env_number("CUDA_DOUBLE_VERSION", 13000);
}

uint64_t thread_number(void)
{
    static uint64_t newest;
    static _Thread_local uint64_t number;
    if (number == 0)
        number = ++newest;
    return number;
}

void *new_object(size_t size)
{
    void *object = calloc(1, size);
    if (!object)
        abort();
    return object;
}

static void driver_lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void driver_unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

void sleep_unlocked(void)
{
    blocked += !is_driver_thread;
    driver_unlock();
    usleep(50);
    driver_lock();
    blocked -= !is_driver_thread;
}

/* As with a real driver, the child of a process that has called cuInit cannot use CUDA. */
static void mark_forked_child(void)
{
    state = state == RUNNING ? FORKED : state;
    driver_unlock();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(driver_lock, driver_unlock, mark_forked_child);
}

static void mark_exiting(void)
{
    driver_lock();
    state = EXITING;
    driver_unlock();
}

/* `name` is a function's __func__, so its address serves as the hash key. */
static void count_call(const char *name)
{
    size_t slot = (uintptr_t)name % MAX_SYMBOLS;
    while (symbols[slot].name && symbols[slot].name != name)
        slot = (slot + 1) % MAX_SYMBOLS;
    symbols[slot].name = name;
    symbols[slot].calls++;
    calls++;
}

static _Thread_local const char *current_call;

void check_may_block(void)
{
    static bool (*may_block)(void);
    static bool has_looked;
    if (!has_looked && env_number("CUDA_DOUBLE_NO_STALLS", 0) != 0) {
        may_block = (bool (*)(void))dlsym(RTLD_DEFAULT, "mcax_thread_may_block");
        if (!may_block) {
            (void)fprintf(stderr, "mock driver: CUDA_DOUBLE_NO_STALLS needs a program that links libmcax\n");
            abort();
        }
    }
    has_looked = true;
    if (!may_block || may_block())
        return;
    (void)fprintf(stderr, "mock driver: %s can wait, but mcax called it under its lock or on its progress thread\n",
                  current_call);
    void *frames[64];
    backtrace_symbols_fd(frames, backtrace(frames, 64), STDERR_FILENO);
    abort();
}

CUresult call_enter(const char *name, unsigned call_flags)
{
    static int is_stub = -1;
    driver_lock();
    count_call(name);
    current_call = name;
    injected_error = CUDA_SUCCESS;
    if (is_stub < 0)
        is_stub = env_number("CUDA_DOUBLE_STUB", 0) != 0;
    REQUIRE(!is_stub, STUB_LIBRARY);
    REQUIRE(state != EXITING || !(call_flags & NEEDS_INIT), DEINITIALIZED);
    REQUIRE(state == RUNNING || !(call_flags & NEEDS_INIT), NOT_INITIALIZED);

    if (fault.countdown > 0 && (!*fault.name || strcmp(fault.name, name) == 0) && --fault.countdown == 0) {
        faults++;
        injected_error = fault.error;
        if (!(call_flags & RELEASES))
            return fault.error;
    }
    if (call_flags & (WAITS | UNSAFE_IN_CAPTURE))
        REQUIRE(capture_check_unsafe_call(name) == CUDA_SUCCESS, STREAM_CAPTURE_UNSUPPORTED);
    if (call_flags & WAITS)
        holds_await();
    if ((call_flags & NEEDS_CONTEXT) != NEEDS_CONTEXT)
        return CUDA_SUCCESS;
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(current_context()->id != 0, CONTEXT_IS_DESTROYED);
    REQUIRE(!current_context()->has_faulted, ILLEGAL_ADDRESS);
    return CUDA_SUCCESS;
}

CUresult control_enter(void)
{
    driver_lock();
    return CUDA_SUCCESS;
}

void call_leave(const CUresult *unused)
{
    (void)unused;
    driver_unlock();
}

CUresult release_result(void)
{
    return injected_error;
}

/* framework/verify searches a case's stderr for this prefix, which obsolete.c prints too. */
CUresult report_violation(CUresult error, const char *what)
{
    fprintf(stderr, "CUDA mock violation: %s\n", what);
    violations++;
    return error;
}

static uint64_t count_objects(bool imports_only)
{
    uint64_t count = vmm_count(imports_only);
    for (const struct allocation *memory = allocations; memory; memory = memory->next)
        count += memory->kind == IMPORTED ||
                 (!imports_only && (memory->kind == PINNED || memory->kind == REGISTERED || memory->kind == RESERVED));
    for (CUcontext context = contexts; context && !imports_only; context = context->next)
        count += context->objects + context->retains;
    return count;
}

static uint64_t count_named(const char *name)
{
    if (strcmp(name, "calls") == 0)
        return calls;
    if (strcmp(name, "faults") == 0)
        return faults;
    if (strcmp(name, "violations") == 0)
        return violations;
    if (strcmp(name, "objects") == 0 || strcmp(name, "imports") == 0)
        return count_objects(*name == 'i');
    if (strcmp(name, "freed_imported_bytes") == 0)
        return backing_reclaim();
    if (strcmp(name, "held") == 0)
        return hold_count();
    if (strcmp(name, "blocked") == 0)
        return blocked;
    if (strcmp(name, "late_unpins") == 0)
        return late_unpins;
    if (kernel_counter(name))
        return *kernel_counter(name);
    if (traffic_counter(name))
        return *traffic_counter(name);
    for (size_t slot = 0; slot < MAX_SYMBOLS; slot++)
        if (symbols[slot].name && strcmp(symbols[slot].name, name) == 0)
            return symbols[slot].calls;
    if (!dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name))
        abort(); /* a misspelt name must not read as 0 */
    return 0;
}

uint64_t cuMockCount(const char *name)
{
    CONTROL_CALL;
    return count_named(name);
}

void cuMockFail(const char *name, uint64_t nth, int error)
{
    CONTROL_CALL;
    snprintf(fault.name, sizeof fault.name, "%s", name ? name : "");
    fault.countdown = nth;
    fault.error = (CUresult)error;
}

CUresult cuInit(unsigned flags)
{
    CALL(ANY_TIME);
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(state != FORKED, NOT_INITIALIZED);
    REQUIRE(state != EXITING, DEINITIALIZED);
    if (state == UNINITIALIZED) {
        REQUIRE(devices_init(), NO_DEVICE);
        atexit(mark_exiting);
    }
    state = RUNNING;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    CALL(ANY_TIME);
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(suffix)                               \
    {                                              \
        CUDA_ERROR_##suffix, "CUDA_ERROR_" #suffix \
    }
    static const struct {
        CUresult error;
        const char *name;
    } names[] = {
        {CUDA_SUCCESS, "CUDA_SUCCESS"},
        NAME(INVALID_VALUE),
        NAME(OUT_OF_MEMORY),
        NAME(NOT_INITIALIZED),
        NAME(DEINITIALIZED),
        NAME(NO_DEVICE),
        NAME(INVALID_DEVICE),
        NAME(INVALID_CONTEXT),
        NAME(ALREADY_MAPPED),
        NAME(PEER_ACCESS_UNSUPPORTED),
        NAME(PEER_ACCESS_ALREADY_ENABLED),
        NAME(PEER_ACCESS_NOT_ENABLED),
        NAME(TOO_MANY_PEERS),
        NAME(INVALID_PTX),
        NAME(JIT_COMPILATION_DISABLED),
        NAME(OPERATING_SYSTEM),
        NAME(INVALID_HANDLE),
        NAME(NOT_FOUND),
        NAME(NOT_READY),
        NAME(ILLEGAL_ADDRESS),
        NAME(CONTEXT_IS_DESTROYED),
        NAME(HOST_MEMORY_ALREADY_REGISTERED),
        NAME(HOST_MEMORY_NOT_REGISTERED),
        NAME(NOT_PERMITTED),
        NAME(NOT_SUPPORTED),
        NAME(ILLEGAL_STATE),
        NAME(STREAM_CAPTURE_UNSUPPORTED),
        NAME(STREAM_CAPTURE_INVALIDATED),
        NAME(STREAM_CAPTURE_ISOLATION),
        NAME(STREAM_CAPTURE_IMPLICIT),
        NAME(CAPTURED_EVENT),
        NAME(STREAM_CAPTURE_WRONG_THREAD),
        NAME(UNKNOWN),
    };
    CALL(ANY_TIME);
    *name = NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].error == error)
            *name = names[i].name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    return cuGetErrorName(error, text);
}

/*
 * Finds the _v2 form of a symbol if there is one, and otherwise the plain form. Only for cuMemcpyBatchAsync does the
 * choice depend on `version`.
 */
static void *find_symbol(const char *symbol, int version)
{
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (strcmp(symbol, "cuMemcpyBatchAsync") == 0)
        return version < 12080 ? NULL : dlsym(self, version < 13000 ? symbol : "cuMemcpyBatchAsync_v2");
    char newer[96];
    snprintf(newer, sizeof newer, "%s_v2", symbol);
    void *found = dlsym(self, newer);
    return found ? found : dlsym(self, symbol);
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    (void)flags;
    CALL(ANY_TIME);
    REQUIRE(version <= driver_version(), INVALID_VALUE);
    *function = find_symbol(symbol, version);
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
