/* Choosing an rcache for a btl, by role and priority. */
#include "mca/mca.h"

#include <mcax/rcache.h>
#include <string.h>

mcax_module_t mcax_find_rcache(const mcax_instance_t *instance, mcax_rcache_role_t role)
{
    const char *built_in = role == MCAX_RCACHE_EXPORTS ? "gpusm" : "rgpusm";
    const mcax_instance_t *found;
    for (size_t i = 0; (found = mca_selected(instance->mca, "rcache", i)) != NULL; i++) {
        const mcax_rcache_ops_t *ops = found->ops;
        if (ops->role ? ops->role == role : strcmp(found->info.name, built_in) == 0)
            return (mcax_module_t){found->ops, found->module};
        if (!ops->role)
            mcax_log(instance, MCAX_LOG_INFO, "the rcache %s is passed over, since its operations set no `role`",
                     found->info.name);
    }
    return (mcax_module_t){0};
}
