/* Loads libucp without letting it take the application's signals or patch its allocator. */
#include "library.h"

#include "handle_reuse.h"
#include "log.h"
#include "resources.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define SONAME "libucp.so.0"

/* These are global because UCX is: a process has one copy of the library. */
struct ucp ucp;
struct uct uct;
struct ucs ucs;
static pthread_mutex_t load_mutex = PTHREAD_MUTEX_INITIALIZER;
static bool is_loaded;
static atomic_bool has_started, is_unusable_child;
static atomic_int loading_threads;

/*
 * UCX does not survive a fork, so a child of a process that has started it must not use it. Nor may one that was forked
 * while another thread was loading it, since the child inherits that thread's locks, both UCX's and ours.
 */
static void reset_after_fork(void)
{
    is_unusable_child = has_started || loading_threads > 0;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_after_fork);
}

void library_note_start(void)
{
    has_started = true;
}

void library_count_loading(int change)
{
    loading_threads += change;
}

/* With RTLD_NOLOAD, dlopen does its usual search but loads nothing. It sets dlerror only if it finds no usable file. */
mcax_status_t library_probe(void)
{
    if (is_unusable_child)
        return mcax_fail(MCAX_UNSUPPORTED, "this process was forked after UCX had begun to start in its parent, and "
                                           "UCX does not work in such a child");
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

static bool resolve(void *library)
{
    bool has_all = true;
#define FIND(field, symbol) has_all = has_all && ((field) = (__typeof__(field))dlsym(library, symbol));
#define FIND_UCP(name) FIND(ucp.name, "ucp_" #name)
#define FIND_UCT(name) FIND(uct.name, "uct_" #name)
    UCP_CALLS(FIND_UCP)
    UCT_CALLS(FIND_UCT)
    FIND(ucp.status_string, "ucs_status_string")
    FIND(ucs.print_all_opts, "ucs_config_parser_print_all_opts")
    FIND(ucs.config_global_list, "ucs_config_global_list")
    if (has_all)
        ucp.get_version(&ucp.major, &ucp.minor, &(unsigned){0});
    return has_all;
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
    mcax_status_t status =
        resolve(library) ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "UCX is older than 1.13, or broken: %s", dlerror());
    if (status == MCAX_OK)
        log_hook(library, is_ours);
    if (status == MCAX_OK)
        redirect_descriptor_calls(library, is_ours);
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
    return mcax_fail(is_shortage ? MCAX_NO_RESOURCE : MCAX_SYSTEM, "%s: UCX gave \"%s\"%s", what,
                     ucp.status_string(result), log_hint());
}

ucs_status_t ucx_map_memory(ucp_context_h context, void *base, size_t size, ucs_memory_type_t type, ucp_mem_h *memh)
{
    const ucp_mem_map_params_t params = {
        .field_mask =
            UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = base,
        .length = size,
        .memory_type = type,
    };
    return ucp.mem_map(context, &params, memh);
}

ucs_status_t ucx_create_ep(ucp_worker_h worker, const void *address, ucp_err_handler_t on_error, ucp_ep_h *ep)
{
    const ucp_ep_params_t params = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = on_error,
    };
    mcax_guard_stdio(); /* for the files that UCX reads, and for what its modules open */
    const ucs_status_t result = ucp.ep_create(worker, &params, ep);
    mcax_unguard_stdio(-1);
    return result;
}

void *ucx_close_ep(ucp_ep_h ep)
{
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucp.ep_close_nbx(ep, &force);
    return UCS_PTR_IS_PTR(request) ? request : NULL;
}
