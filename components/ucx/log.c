/* Sorts the lines of UCX's log into mcax's and those of other users, by the call stack from which they come. */
#include "log.h"

#include "imports.h"
#include "library.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucs/debug/log_def.h>
#include <utlist.h>

enum { MAX_FRAMES = 64 };

/* The linker defines it at the end of this plugin's code. */
extern const char etext[] __attribute__((visibility("hidden")));
static uintptr_t plugin_start;

static pthread_mutex_t sinks_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct log_sink *sinks;
static atomic_bool has_other_user;

static void reset_after_fork(void)
{
    sinks_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    sinks = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_after_fork);
}

void log_sink_add(struct log_sink *sink)
{
    pthread_mutex_lock(&sinks_mutex);
    if (!sink->prev)
        DL_APPEND(sinks, sink);
    pthread_mutex_unlock(&sinks_mutex);
}

void log_sink_remove(struct log_sink *sink)
{
    pthread_mutex_lock(&sinks_mutex);
    if (sink->prev)
        DL_DELETE(sinks, sink); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    pthread_mutex_unlock(&sinks_mutex);
}

const char *log_hint(void)
{
    pthread_mutex_lock(&sinks_mutex);
    const bool is_shown = sinks && mcax_log_enabled(sinks->instance, MCAX_LOG_INFO);
    pthread_mutex_unlock(&sinks_mutex);
    return is_shown ? "" : " (verbose=1 shows its log)";
}

static bool is_in_plugin(const void *code)
{
    return (uintptr_t)code >= plugin_start && (uintptr_t)code < (uintptr_t)etext;
}

/*
 * For a function that UCX has called: whether this plugin called UCX. A sanitizer may add frames above our own. Another
 * user's calls pass through the plugin too, where an import has been redirected, so those frames do not count.
 */
static bool has_plugin_called_ucx(void)
{
    void *frames[MAX_FRAMES];
    const int count = backtrace(frames, MAX_FRAMES);
    int entries = 0, outermost = 0;
    for (int i = 0; i < count; i++) {
        entries += is_in_plugin(frames[i]) && (i == 0 || !is_in_plugin(frames[i - 1]));
        outermost = is_in_plugin(frames[i]) ? i : outermost;
    }
    return entries > 1 && (outermost + 1 == count || !is_in_redirected_library(frames[outermost + 1]));
}

/*
 * The lines of UCX's own thread have no caller, and count as ours while mcax is UCX's only user.
 *
 * UCX logs a peer's death as an error, although mcax handles and reports it. So our lines are logged only at verbose=1,
 * unless they are fatal or the user has set UCX_LOG_LEVEL.
 */
static ucs_log_func_rc_t forward_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                     const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    const bool may_be_others = !has_plugin_called_ucx();
    if (may_be_others && has_other_user)
        return UCS_LOG_FUNC_RC_CONTINUE;
    mcax_log_level_t ours = level == UCS_LOG_LEVEL_FATAL || getenv("UCX_LOG_LEVEL") ? MCAX_LOG_WARNING : MCAX_LOG_INFO;
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    pthread_mutex_lock(&sinks_mutex);
    const bool has_sink = sinks != NULL;
    if (has_sink)
        mcax_log(sinks->instance, ours, "UCX: %s", text);
    pthread_mutex_unlock(&sinks_mutex);
    return may_be_others && !has_sink ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

/* libucp calls this in every ucp_init. */
static ucs_status_t query_components_and_note_user(uct_component_h **components, unsigned *count)
{
    if (!has_plugin_called_ucx())
        has_other_user = true;
    return uct.query_components(components, count);
}

/*
 * The first backtrace loads a library, which must not happen under UCX's locks. That library is then kept for good.
 * Otherwise glibc closes it in the clean-up that Valgrind runs after _exit, which makes the loader unload UCX's
 * libraries too, with lists that it has already freed.
 */
static void load_unwinder(void)
{
    has_plugin_called_ucx();
    void *unwinder = dlopen(LIBGCC_S_SO, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    if (unwinder)
        dlclose(unwinder);
}

void log_hook(void *libucp, bool is_ours)
{
    static const struct import replacements[] = {{"uct_query_components", query_components_and_note_user}, {0}};
    __typeof__(ucs_log_push_handler) *push_handler = (__typeof__(push_handler))dlsym(libucp, "ucs_log_push_handler");
    Dl_info plugin;
    if (!push_handler || getenv("UCX_LOG_FILE") || !dladdr((void *)forward_log, &plugin))
        return;
    plugin_start = (uintptr_t)plugin.dli_fbase;
    load_unwinder();
    has_other_user = !is_ours;
    if (is_ours)
        redirect_imports((void *)ucp.config_read, replacements);
    push_handler(forward_log);
}
