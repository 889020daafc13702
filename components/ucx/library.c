/* Loads libucp without letting it take the application's signals or patch its allocator, and forwards UCX's log. */
#include "library.h"

#include "handle_reuse.h"
#include "resources.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>
#include <utlist.h>

#define SONAME "libucp.so.0"

/* These are global because UCX is: a process has one copy of the library and one UCX log. */
struct ucp ucp;
static pthread_mutex_t load_mutex = PTHREAD_MUTEX_INITIALIZER, log_mutex = PTHREAD_MUTEX_INITIALIZER;
static bool is_loaded;
static atomic_bool has_started, is_unusable_child;
static struct log_sink *log_sinks;

/* UCX does not survive a fork, so a child of a process that has started it must not use it. */
static void reset_after_fork(void)
{
    is_unusable_child = has_started;
    load_mutex = log_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    log_sinks = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_after_fork);
}

/*
 * UCX logs a peer's death as an error, although mcax handles and reports it. So UCX's lines are logged only at
 * verbose=1, unless they are fatal or the user has set UCX_LOG_LEVEL.
 */
static ucs_log_func_rc_t forward_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                     const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    mcax_log_level_t ours = level == UCS_LOG_LEVEL_FATAL || getenv("UCX_LOG_LEVEL") ? MCAX_LOG_WARNING : MCAX_LOG_INFO;
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    pthread_mutex_lock(&log_mutex);
    if (log_sinks)
        mcax_log(log_sinks->instance, ours, "UCX: %s", text);
    pthread_mutex_unlock(&log_mutex);
    return UCS_LOG_FUNC_RC_STOP;
}

void library_enter(struct log_sink *sink)
{
    has_started = true;
    pthread_mutex_lock(&log_mutex);
    DL_APPEND(log_sinks, sink);
    pthread_mutex_unlock(&log_mutex);
}

void library_leave(struct log_sink *sink)
{
    pthread_mutex_lock(&log_mutex);
    DL_DELETE(log_sinks, sink); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    pthread_mutex_unlock(&log_mutex);
}

/* With RTLD_NOLOAD, dlopen does its usual search but loads nothing. It sets dlerror only if it finds no usable file. */
mcax_status_t library_probe(void)
{
    if (is_unusable_child)
        return mcax_fail(
            MCAX_UNSUPPORTED,
            "this process was forked after UCX had started in its parent, and UCX does not work in such a child");
    dlerror();
    void *library = dlopen(SONAME, RTLD_LAZY | RTLD_NOLOAD);
    const char *error = library ? NULL : dlerror();
    if (library)
        dlclose(library);
    return error ? mcax_fail(MCAX_UNSUPPORTED, "cannot load UCX: %s", error) : MCAX_OK;
}

/*
 * UCX's constructors install handlers for SIGHUP and the fault signals, and an alternate signal stack. This puts the
 * application's back, except for handlers that the user has asked for with UCX_DEBUG_SIGNO or UCX_HANDLE_ERRORS.
 */
static void *dlopen_preserving_signals(void)
{
    static const int signals[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction handlers[sizeof signals / sizeof *signals];
    stack_t stack;
    sigaltstack(NULL, &stack);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaction(signals[i], NULL, &handlers[i]);
    void *library = dlopen(SONAME, RTLD_NOW | RTLD_NODELETE);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        if (!getenv(signals[i] == SIGHUP ? "UCX_DEBUG_SIGNO" : "UCX_HANDLE_ERRORS"))
            sigaction(signals[i], &handlers[i], NULL);
    sigaltstack(&stack, NULL);
    return library;
}

/*
 * With memory events on, UCX's constructors patch glibc's mmap and brk, and test the patch by moving the program break.
 * mcax loads UCX while the application's threads run, so that test can release heap memory that their malloc has just
 * taken. The patch also overwrites that of any other copy of UCX. Only UCX's caches need the events, and mcax does not
 * use those.
 *
 * The constructors read the switches from the environment. So each variable that the user has not set is set for the
 * duration of the load. A child that is started meanwhile inherits them, which at worst turns off the caches of its own
 * UCX.
 */
static void *dlopen_without_memory_events(void)
{
    static char *const names[] = {"UCX_MEM_EVENTS", "UCX_MEMTYPE_CACHE"};
    static char *const settings[] = {"UCX_MEM_EVENTS=no", "UCX_MEMTYPE_CACHE=no"};
    enum { SWITCHES = sizeof names / sizeof *names };

    /*
     * setenv could free `environ` while another thread is in getenv. Install a longer copy instead, and never free it.
     */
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

    void *library = dlopen_preserving_signals();
    for (size_t i = SWITCHES; i-- > 0;)
        if (is_ours[i])
            unsetenv(names[i]);
    return library;
}

/* Not called if the application had loaded UCX itself, since it then keeps control of the log. */
static void hook_log(void *library)
{
    __typeof__(ucs_log_push_handler) *push_handler = (__typeof__(push_handler))dlsym(library, "ucs_log_push_handler");
    if (push_handler && !getenv("UCX_LOG_FILE"))
        push_handler(forward_log);
}

static mcax_status_t load_and_resolve(void)
{
    void *library = dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    bool is_ours = !library;
    if (is_ours && check_address_space(MIB_FOR_LIBRARY) != MCAX_OK)
        return MCAX_NO_RESOURCE;
    if (is_ours && !(library = dlopen_without_memory_events())) {
        const char *error = dlerror();
        return mcax_fail(MCAX_UNSUPPORTED, "cannot load UCX: %s", error ? error : "out of memory");
    }
    bool has_all = (ucp.status_string = (__typeof__(ucp.status_string))dlsym(library, "ucs_status_string")) != NULL;
#define LOAD(name) has_all = has_all && (ucp.name = (__typeof__(ucp.name))dlsym(library, "ucp_" #name));
    UCP_CALLS(LOAD)
    mcax_status_t status =
        has_all ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "UCX is older than 1.13, or broken: %s", dlerror());
    if (status == MCAX_OK && is_ours) {
        hook_log(library);
        make_descriptors_cloexec(library);
    }
    if (status == MCAX_OK)
        handle_reuse_install(library);
    dlclose(library);
    return status;
}

mcax_status_t library_load(void)
{
    pthread_mutex_lock(&load_mutex);
    mcax_status_t status = is_loaded ? MCAX_OK : load_and_resolve();
    is_loaded = status == MCAX_OK;
    pthread_mutex_unlock(&load_mutex);
    return status;
}

mcax_status_t ucx_check(ucs_status_t result, const char *what)
{
    if (result == UCS_OK)
        return MCAX_OK;
    bool is_shortage = result == UCS_ERR_NO_MEMORY || result == UCS_ERR_NO_RESOURCE || result == UCS_ERR_EXCEEDS_LIMIT;
    return mcax_fail(is_shortage ? MCAX_NO_RESOURCE : MCAX_SYSTEM, "%s: UCX gave \"%s\" (verbose=1 shows its log)",
                     what, ucp.status_string(result));
}
