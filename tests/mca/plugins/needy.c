/* A plugin that calls into a library of its own. It is built once linked to that library, and once not. */
#include "specimens.h"

mcax_status_t driver_start(void);

static mcax_status_t open_needy(mcax_instance_t *instance, const void *config, void **module)
{
    (void)instance, (void)config, (void)module;
    return driver_start();
}

MCAX_EXPORT const mcax_component_t mcax_btl_needy_component = {MCAX_BTL_COMPONENT("needy"), .ops = &specimen_ops,
                                                               .open = open_needy};
