/* Loads libcuda.so.1 into the table of driver.h, and formats its results. */
#include "probe.h"

#include <dlfcn.h>

struct driver cu;

void driver_load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        give_up("%s", dlerror());
#define LOAD(field, symbol, type) cu.field = (type)dlsym(library, symbol);
    DRIVER_CALLS(LOAD)
#undef LOAD
}

const char *result_text(CUresult result)
{
    static const char prefix[] = "CUDA_ERROR_";
    static _Thread_local char texts[8][64];
    static _Thread_local unsigned next;

    if (result == CUDA_SUCCESS)
        return "ok";
    char *text = texts[next++ % COUNT(texts)];
    const char *name = NULL;
    if (cu.GetErrorName(result, &name) == CUDA_SUCCESS)
        snprintf(text, sizeof texts[0], "%d %s", result, name + strlen(prefix));
    else
        snprintf(text, sizeof texts[0], "%d", result);
    return text;
}
