#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>
#include <utlist.h>

#define SONAME "libucp.so.0"

/* The library, its log and its fate after a fork are the process's. */
struct ucp ucp;
static pthread_mutex_t load_mutex = PTHREAD_MUTEX_INITIALIZER, log_mutex = PTHREAD_MUTEX_INITIALIZER;
static bool is_loaded;
static __typeof__(ucs_global_opts_set_value) *set_option;
static atomic_bool has_run, is_unusable_child;
static struct log_reader *readers;

static void in_child(void)
{
    is_unusable_child = has_run;
    load_mutex = log_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    readers = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

/* UCX calls a peer's death an error, and we report that ourselves; so its lines show only on request. */
static ucs_log_func_rc_t forward_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                     const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    mcax_log_level_t ours = level == UCS_LOG_LEVEL_FATAL || getenv("UCX_LOG_LEVEL") ? MCAX_LOG_WARNING : MCAX_LOG_INFO;
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    pthread_mutex_lock(&log_mutex);
    if (readers)
        mcax_log(readers->instance, ours, "UCX: %s", text);
    pthread_mutex_unlock(&log_mutex);
    return UCS_LOG_FUNC_RC_STOP;
}

void library_enter(struct log_reader *reader, bool uses_gpu)
{
    pthread_mutex_lock(&load_mutex);
    if (!has_run && set_option && !uses_gpu && !getenv("UCX_MODULES"))
        set_option("MODULES", "^cuda");
    has_run = true;
    pthread_mutex_unlock(&load_mutex);
    pthread_mutex_lock(&log_mutex);
    DL_APPEND(readers, reader);
    pthread_mutex_unlock(&log_mutex);
}

void library_leave(struct log_reader *reader)
{
    pthread_mutex_lock(&log_mutex);
    DL_DELETE(readers, reader); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    pthread_mutex_unlock(&log_mutex);
}

/* RTLD_NOLOAD searches as ever, and leaves an error only where it finds nothing usable. */
mcax_status_t library_probe(void)
{
    if (is_unusable_child)
        return mcax_fail(MCAX_UNSUPPORTED, "this process was forked after UCX had started, which UCX does not survive");
    dlerror();
    void *library = dlopen(SONAME, RTLD_LAZY | RTLD_NOLOAD);
    const char *error = library ? NULL : dlerror();
    if (library)
        dlclose(library);
    return error ? mcax_fail(MCAX_UNSUPPORTED, "cannot load UCX: %s", error) : MCAX_OK;
}

/* Its constructors take SIGHUP and the signals of faults. */
static void *open_sparing_handlers(void)
{
    static const int taken[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction handlers[sizeof taken / sizeof *taken];
    stack_t stack;
    sigaltstack(NULL, &stack);
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++)
        sigaction(taken[i], NULL, &handlers[i]);
    void *library = dlopen(SONAME, RTLD_NOW | RTLD_NODELETE);
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++)
        if (!getenv(taken[i] == SIGHUP ? "UCX_DEBUG_SIGNO" : "UCX_HANDLE_ERRORS"))
            sigaction(taken[i], &handlers[i], NULL);
    sigaltstack(&stack, NULL);
    return library;
}

/*
 * With memory events on, UCX's constructors patch glibc's mmap and brk, and try the patch by moving the program break.
 * mcax loads UCX while the application's threads run, and that cuts memory off the heap beneath their malloc. It also
 * overwrites the patch of any other copy of UCX. Only UCX's caches need the events, and mcax does without those.
 * The switches are variables that the constructors read, so they are set for this load alone, unless the user has them.
 * A child that is started during the load inherits them, which at worst turns off the caches of its own UCX.
 */
static void *open_without_memory_events(void)
{
    static char *const names[] = {"UCX_MEM_EVENTS", "UCX_MEMTYPE_CACHE"};
    static char *const settings[] = {"UCX_MEM_EVENTS=no", "UCX_MEMTYPE_CACHE=no"};
    enum { SWITCHES = sizeof names / sizeof *names };

    /* setenv could free the list beneath another thread's getenv, so this makes a longer one, which stays. */
    static char **extended;
    size_t count = 0;
    while (environ && environ[count])
        count++;
    if (!(extended = calloc(count + SWITCHES + 1, sizeof *extended)))
        return NULL;
    for (size_t i = 0; i < count; i++)
        extended[i] = environ[i];
    bool is_ours[SWITCHES];
    for (size_t i = 0; i < SWITCHES; i++)
        if ((is_ours[i] = !getenv(names[i])))
            extended[count++] = settings[i];
    __atomic_store_n(&environ, extended, __ATOMIC_RELEASE);

    void *library = open_sparing_handlers();
    for (size_t i = SWITCHES; i-- > 0;)
        if (is_ours[i])
            unsetenv(names[i]);
    return library;
}

/* An application that has loaded UCX itself keeps its log and its modules. */
static void take_charge(void *library)
{
    __typeof__(ucs_log_push_handler) *push_handler = (__typeof__(push_handler))dlsym(library, "ucs_log_push_handler");
    set_option = (__typeof__(set_option))dlsym(library, "ucs_global_opts_set_value");
    if (push_handler && !getenv("UCX_LOG_FILE"))
        push_handler(forward_log);
}

static mcax_status_t load(void)
{
    void *library = dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    bool is_ours = !library;
    if (is_ours && !(library = open_without_memory_events())) {
        const char *error = dlerror();
        return mcax_fail(MCAX_UNSUPPORTED, "cannot load UCX: %s", error ? error : "no memory is left");
    }
    bool has_all = (ucp.status_string = (__typeof__(ucp.status_string))dlsym(library, "ucs_status_string")) != NULL;
#define LOAD(name) has_all = has_all && (ucp.name = (__typeof__(ucp.name))dlsym(library, "ucp_" #name));
    UCP_CALLS(LOAD)
    mcax_status_t status =
        has_all ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "UCX is older than 1.13, or broken: %s", dlerror());
    if (status == MCAX_OK && is_ours)
        take_charge(library);
    dlclose(library);
    return status;
}

mcax_status_t library_load(void)
{
    pthread_mutex_lock(&load_mutex);
    mcax_status_t status = is_loaded ? MCAX_OK : load();
    is_loaded = status == MCAX_OK;
    pthread_mutex_unlock(&load_mutex);
    return status;
}

mcax_status_t ucx_check(ucs_status_t result, const char *what)
{
    if (result == UCS_OK)
        return MCAX_OK;
    return mcax_fail(result == UCS_ERR_NO_MEMORY ? MCAX_NO_RESOURCE : MCAX_SYSTEM,
                     "%s: UCX gave \"%s\" (verbose=1 shows its log)", what, ucp.status_string(result));
}
