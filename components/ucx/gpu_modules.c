/* Stands between libuct and its module loader, and between UCX's CUDA module and cuCtxSetFlags. */
#include "gpu_modules.h"

#include "imports.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/config/global_opts.h>
#include <ucs/type/init_once.h>

/* Held from modules_enter to modules_leave. It guards UCX's option MODULES, and the look-up of the functions below. */
static pthread_mutex_t init_mutex = PTHREAD_MUTEX_INITIALIZER;

/* Set between modules_enter and modules_leave. Any other thread that loads modules works for another user of UCX. */
static _Thread_local bool is_ours;
static atomic_bool has_other_user;

/* ---- The flags of the application's CUDA context. The driver's result 0 is success ---- */

static int (*get_proc_address)(const char *name, void **function, int version, uint64_t flags, void *result);
static int (*_Atomic set_context_flags)(unsigned flags);

static int set_context_flags_for_others(unsigned flags)
{
    return has_other_user ? set_context_flags(flags) : 0;
}

/* The CUDA module looks cuCtxSetFlags up once, when a UCX context first opens it. */
static int get_guarded_proc_address(const char *name, void **function, int version, uint64_t flags, void *result)
{
    int error = get_proc_address(name, function, version, flags, result);
    if (error == 0 && *function && strcmp(name, "cuCtxSetFlags") == 0) {
        set_context_flags = (int (*)(unsigned))(*function);
        *function = (void *)set_context_flags_for_others;
    }
    return error;
}

static void guard_context_flags(void)
{
    static const struct import replacements[] = {{"cuGetProcAddress_v2", get_guarded_proc_address}, {0}};
    void *module = dlopen("libuct_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD);
    if (!module)
        return;
    get_proc_address = (__typeof__(get_proc_address))dlsym(module, "cuGetProcAddress_v2");
    if (get_proc_address)
        redirect_imports(dlsym(module, "ucs_module_global_init"), replacements);
    dlclose(module);
}

/* ---- Putting off the CUDA modules ---- */

/* Loads the modules in a colon-separated list, unless `once` says that it has been done. */
static void (*load_modules)(const char *framework, const char *modules, ucs_init_once_t *once, unsigned flags);
static __typeof__(ucs_global_opts_get_value) *get_option;
static __typeof__(ucs_global_opts_set_value) *set_option;
static bool is_leaving_cuda_out; /* under init_mutex */

/*
 * libuct calls this in every ucp_init. A load without CUDA uses a `once` of our own, so that UCX's is still unused when
 * another caller comes. The module gda is loaded by mlx5's own start, which does not happen twice.
 *
 * The option that leaves CUDA out is global, and mcax starts UCX whenever a peer comes. So another user's first load
 * waits until mcax has put the option back.
 */
static void load_modules_in_two_steps(const char *framework, const char *modules, ucs_init_once_t *once, unsigned flags)
{
    static ucs_init_once_t without_cuda = UCS_INIT_ONCE_INITIALIZER, gda = UCS_INIT_ONCE_INITIALIZER;
    const bool is_uct = strcmp(framework, "uct") == 0;
    const bool was_loaded = once->initialized;
    if (!is_ours)
        has_other_user = true;
    const bool takes_turn = is_uct && !is_ours && !was_loaded;
    if (takes_turn)
        pthread_mutex_lock(&init_mutex);
    if (is_uct && is_ours && is_leaving_cuda_out && !was_loaded) {
        load_modules(framework, modules, &without_cuda, flags);
    } else if (is_uct && without_cuda.initialized) {
        load_modules(framework, "cuda", once, flags);
        load_modules("uct_ib_mlx5", "gda", &gda, flags);
    } else {
        load_modules(framework, modules, once, flags);
    }
    if (takes_turn)
        pthread_mutex_unlock(&init_mutex);
    if (is_uct && is_ours && !was_loaded && !get_proc_address)
        guard_context_flags();
}

static void watch_module_loader(void)
{
    static const struct import replacements[] = {{"ucs_load_modules", load_modules_in_two_steps}, {0}};
    Dl_info found;
    void *libucp = dladdr((void *)ucp.init_version, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!libucp)
        return;
    get_option = (__typeof__(get_option))dlsym(libucp, "ucs_global_opts_get_value");
    set_option = (__typeof__(set_option))dlsym(libucp, "ucs_global_opts_set_value");
    load_modules = (__typeof__(load_modules))dlsym(libucp, "ucs_load_modules");
    if (load_modules)
        redirect_imports(dlsym(libucp, "uct_query_components"), replacements);
    dlclose(libucp);
}

/* False if the user has chosen the modules, in the environment or in ucx.conf. */
static bool may_choose_modules(void)
{
    char modules[16];
    return load_modules && get_option && set_option && !getenv("UCX_MODULES") &&
           get_option("MODULES", modules, sizeof modules) == UCS_OK && strcmp(modules, "all") == 0;
}

/* The module gda, for network operations that kernels start, is linked to the module cuda and would load it. */
void modules_enter(bool wants_cuda)
{
    pthread_mutex_lock(&init_mutex);
    is_ours = true;
    if (!load_modules)
        watch_module_loader();
    is_leaving_cuda_out = !wants_cuda && may_choose_modules() && set_option("MODULES", "^cuda,gda") == UCS_OK;
}

static void restore_option(void)
{
    if (is_leaving_cuda_out)
        set_option("MODULES", "all");
    is_leaving_cuda_out = false;
}

void modules_leave(void)
{
    restore_option();
    is_ours = false;
    pthread_mutex_unlock(&init_mutex);
}

/* The thread that would leave does not exist in the child, which may go on to use UCX for itself. */
static void reset_after_fork(void)
{
    restore_option();
    init_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_after_fork);
}

ucs_status_t init_context_with_modules(bool wants_cuda, const ucp_params_t *params, const ucp_config_t *config,
                                       ucp_context_h *context)
{
    modules_enter(wants_cuda);
    /* mcax runs on an older UCX than it was built with, but UCX would warn of that, perhaps on stdout. */
    const unsigned minor = ucp.minor < UCP_API_MINOR ? ucp.minor : UCP_API_MINOR;
    ucs_status_t result = ucp.init_version(UCP_API_MAJOR, minor, params, config, context);
    modules_leave();
    return result;
}
