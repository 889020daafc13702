/* Loads the CUDA driver at run time, and detects a process that was forked after CUDA was initialised. */
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

enum { OLDEST_VERSION = 12000, FIRST_WITH_BATCH = 12080, FIRST_WITH_BATCH_13 = 13000 };

/*
 * These are global because a fork affects the whole process. The fork handler uses the recorded flag and does not ask
 * the driver, whose own fork handler may be holding its locks.
 */
static atomic_bool was_seen_running, is_unusable_child;

void driver_record_initialised(void)
{
    was_seen_running = true;
}

static void after_fork_in_child(void)
{
    is_unusable_child = was_seen_running;
}

__attribute__((constructor)) static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static mcax_status_t find_version(void *library, int *version)
{
    CUresult (*get_version)(int *) = (CUresult(*)(int *))dlsym(library, "cuDriverGetVersion");
    CUresult result = get_version ? get_version(version) : CUDA_ERROR_NOT_FOUND;
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return mcax_fail(MCAX_UNSUPPORTED, "libcuda.so.1 is the toolkit's stub, not a driver; see LD_LIBRARY_PATH");
    if (result != CUDA_SUCCESS)
        return mcax_fail(MCAX_UNSUPPORTED, "cuDriverGetVersion in libcuda.so.1 is missing or has failed (error %d)",
                         result);
    if (*version < OLDEST_VERSION)
        return mcax_fail(MCAX_UNSUPPORTED, "the driver is for CUDA %d.%d, and mcax needs one for 12.0 or later",
                         *version / 1000, *version % 1000 / 10);
    return MCAX_OK;
}

mcax_status_t driver_load(struct driver *driver)
{
    if (is_unusable_child)
        return mcax_fail(
            MCAX_UNSUPPORTED,
            "this process was forked after its parent had initialised CUDA, and CUDA does not work in such a child");
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!library)
        return mcax_fail(MCAX_UNSUPPORTED, "there is no CUDA driver: %s", dlerror());
    int version = 0;
    mcax_status_t status = find_version(library, &version);

#define LOAD(name, suffix, ...)                                                  \
    driver->name = (CUresult(*)(__VA_ARGS__))dlsym(library, "cu" #name #suffix); \
    if (!driver->name && status == MCAX_OK)                                      \
        status = mcax_fail(MCAX_UNSUPPORTED, "the CUDA driver lacks cu" #name #suffix);
    DRIVER_CALLS(LOAD)
#undef LOAD
    if (version >= FIRST_WITH_BATCH_13)
        driver->batch_13 = (batch_13_fn *)dlsym(library, "cuMemcpyBatchAsync_v2");
    else if (version >= FIRST_WITH_BATCH)
        driver->batch_12 = (batch_12_fn *)dlsym(library, "cuMemcpyBatchAsync");
    dlclose(library);
    if (status == MCAX_OK && driver->CtxGetCurrent(&(CUcontext){0}) == CUDA_SUCCESS)
        driver_record_initialised();
    return status;
}

mcax_status_t driver_check(const struct driver *driver, CUresult result, const char *what)
{
    if (result == CUDA_SUCCESS)
        return MCAX_OK;
    const char *name = "an unknown error";
    if (driver->GetErrorName(result, &name) != CUDA_SUCCESS)
        name = "an unknown error";
    return mcax_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? MCAX_NO_RESOURCE : MCAX_SYSTEM, "%s: %s (%d)", what, name,
                     result);
}
