/* For the tests that make a btl out of the built smcuda plugin. */
#ifndef BEHAVIOUR_REAL_SMCUDA_H
#define BEHAVIOUR_REAL_SMCUDA_H

#include "verify/harness.h"

#include <dlfcn.h>
#include <limits.h>
#include <mcax/btl.h>
#include <stdio.h>

/* The plugin stays loaded. */
static inline const mcax_component_t *load_smcuda(void)
{
    char path[PATH_MAX];
    const char *build_dir = getenv("MCAX_TEST_BUILDDIR");
    snprintf(path, sizeof path, "%s/components/smcuda/.libs/mcax_btl_smcuda.so", build_dir ? build_dir : ".");
    void *plugin = dlopen(path, RTLD_NOW);
    const mcax_component_t *component = plugin ? dlsym(plugin, "mcax_btl_smcuda_component") : NULL;
    if (!component)
        fail_at(PLACE_AT(__LINE__), "%s", dlerror());
    return component;
}

#endif
