/*
 * A plugin that depends on another library. It is built twice: linked to that library, and with the symbol undefined.
 */
#include "test_btls.h"

mcax_status_t driver_start(void);

static mcax_status_t open_needy(mcax_instance_t *instance, const void *config, void **module)
{
    (void)instance, (void)config, (void)module;
    return driver_start();
}

MCAX_EXPORT const mcax_component_t mcax_btl_needy_component = {MCAX_BTL_COMPONENT("needy"), .ops = &test_btl_ops,
                                                               .open = open_needy};
