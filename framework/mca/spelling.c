/* Settings that no parameter has claimed: misspellings, unless they are meant for a component that is not in use. */
#include "mca/internal.h"
#include "mca/text.h"

#include <limits.h>
#include <string.h>
#include <utlist.h>

enum { MAX_WARNINGS = 20 };

/* Names of fewer letters, such as ucx and uct, differ by one without being misspelt. */
enum { MIN_TELLING_NAME = 5 };

static const struct param *nearest_param(struct mca *mca, const char *name, unsigned *least)
{
    const struct param *nearest = mca->params, *param;
    *least = UINT_MAX;
    DL_FOREACH(mca->params, param) {
        unsigned distance = text_distance(name, param->info.name);
        if (distance < *least) {
            *least = distance;
            nearest = param;
        }
    }
    return nearest;
}

static bool take_word(struct slice *name, const char *word)
{
    struct slice rest = *name;
    if (!slice_take(&rest, word) || !slice_take(&rest, "_"))
        return false;
    *name = rest;
    return true;
}

/* Site files outlive components, so a name of the shape <framework>_<component>_<parameter> gets the benefit of doubt.
 */
static bool is_for_unused_component(struct mca *mca, const struct mca_framework *framework, const char *name)
{
    struct slice rest = slice_of(name);
    while (framework->name && !take_word(&rest, framework->name))
        framework++;
    /* Open MPI's <framework>_base_ is no component. */
    if (!framework->name || !strchr(rest.start, '_') || take_word(&rest, "base"))
        return false;

    const char *underscore = strchr(rest.start, '_');
    char meant[64] = {0};
    if ((size_t)(underscore - rest.start) < sizeof(meant))
        memcpy(meant, rest.start, (size_t)(underscore - rest.start));

    bool is_found = false, is_one_slip_away = false;
    const struct component *component;
    DL_FOREACH(mca->components, component) {
        const mcax_component_info_t *info = &component->instance.info;
        struct slice parameter = rest;
        if (component->framework != framework)
            continue;
        if (take_word(&parameter, info->name)) {
            if (!info->unused_because)
                return false;
            is_found = true;
        } else if (!info->unused_because && strlen(info->name) >= MIN_TELLING_NAME) {
            is_one_slip_away |= text_distance(meant, info->name) == 1;
        }
    }
    return is_found || !is_one_slip_away;
}

static const char *complaint(struct mca *mca, const struct setting *setting)
{
    const char *source = sources_describe(&mca->sources, setting);
    unsigned distance;
    const struct param *nearest = nearest_param(mca, setting->name, &distance);
    /* Only param_files is settled before every file has been read. */
    if (distance == 0)
        return arena_printf(&mca->arena, "%s, from %s, has no effect in a file that it named", setting->name, source);
    return arena_printf(&mca->arena, "%.200s, from %s, is not a parameter; the nearest is %s", setting->name, source,
                        nearest->info.name);
}

mcax_status_t spelling_check(struct mca *mca, const struct mca_framework *frameworks)
{
    size_t count = 0;
    const struct setting *setting;
    DL_FOREACH(mca->sources.settings, setting) {
        if (setting->is_claimed || is_for_unused_component(mca, frameworks, setting->name))
            continue;
        /* Files and the environment serve many programs and versions; these were written for this very call. */
        if (setting->rank == RANK_CALLER)
            return mcax_fail(MCAX_INVALID, "%s", complaint(mca, setting));
        if (++count <= MAX_WARNINGS)
            mcax_log(&mca->core, MCAX_LOG_WARNING, "%s", complaint(mca, setting));
    }
    if (count > MAX_WARNINGS)
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%zu more settings name no parameter", count - MAX_WARNINGS);
    return MCAX_OK;
}
