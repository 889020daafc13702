/*
 * Reports settings that match no parameter as misspellings, unless they are meant for a component that is not in use.
 * Those of Open MPI's that have a counterpart are always reported, since their user may rely on them to confine mcax.
 */
#include "mca/internal.h"
#include "mca/open_mpi.h"
#include "mca/text.h"

#include <limits.h>
#include <string.h>
#include <utlist.h>

enum { MAX_WARNINGS = 20 };

/* Shorter component names, such as ucx and uct, can differ by one letter without either being a misspelling. */
enum { MIN_COMPARED_NAME = 5 };

/* Natural guesses, whose spelling is nearer to some other parameter's. */
static const char *usual_meaning(const char *name)
{
    static const char *const guesses[][2] = {{"port", "link_port"},
                                             {"mptcp", "link_multipath"},
                                             {"link_mptcp", "link_multipath"},
                                             {"secret", "secret_file"},
                                             {"btl_base_verbose", "verbose"},
                                             {"debug", "verbose"},
                                             {"log_level", "verbose"},
                                             {"timeout", "connect_timeout"},
                                             {"interface", "link_interfaces"},
                                             {"interfaces", "link_interfaces"},
                                             {"transport", "btl"},
                                             {"tls", "btl"},
                                             {"plugin_path", "component_path"},
                                             {"mca_base_component_path", "component_path"},
                                             {"mca_base_param_files", "param_files"}};
    for (size_t i = 0; i < sizeof guesses / sizeof *guesses; i++)
        if (strcmp(name, guesses[i][0]) == 0)
            return guesses[i][1];
    return NULL;
}

/* Whether `name` is the end of a full name, as use_cma is of btl_smcuda_use_cma. */
static bool lacks_only_prefix(const char *name, const char *full)
{
    const size_t length = strlen(name), full_length = strlen(full);
    return full_length > length && full[full_length - length - 1] == '_' &&
           strcmp(full + full_length - length, name) == 0;
}

static const struct param *nearest_param(struct mca *mca, const char *name, unsigned *least)
{
    const struct param *nearest = mca->params, *param;
    *least = UINT_MAX;
    DL_FOREACH(mca->params, param) {
        unsigned distance = lacks_only_prefix(name, param->info.name) ? 1 : text_distance(name, param->info.name);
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

/*
 * A site's file may hold settings for components that are not installed or not selected here. So a name of the form
 * <framework>_<component>_<parameter> is accepted silently, unless that component is in use, or is unknown and only one
 * edit away from the name of one that is in use.
 */
static bool is_for_unused_component(struct mca *mca, const struct mca_framework *framework, const char *name)
{
    struct slice rest = slice_of(name);
    while (framework->name && !take_word(&rest, framework->name))
        framework++;
    /* In Open MPI, <framework>_base_ begins a framework's own parameters, so "base" is not taken for a component. */
    if (!framework->name || !strchr(rest.start, '_') || take_word(&rest, "base"))
        return false;

    const char *underscore = strchr(rest.start, '_');
    char written[64] = {0};
    if ((size_t)(underscore - rest.start) < sizeof(written))
        memcpy(written, rest.start, (size_t)(underscore - rest.start));

    bool is_found = false, is_one_edit_away = false;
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
        } else if (!info->unused_because && strlen(info->name) >= MIN_COMPARED_NAME) {
            is_one_edit_away |= text_distance(written, info->name) == 1;
        }
    }
    return is_found || !is_one_edit_away;
}

static const char *unknown_setting_message(struct mca *mca, const struct setting *setting)
{
    const char *source = sources_describe(&mca->sources, setting);
    const char *advice = open_mpi_advice(setting->name);
    if (advice)
        return arena_printf(&mca->arena, "%.200s, from %s, has no effect: %s", setting->name, source, advice);
    unsigned distance;
    const struct param *nearest = nearest_param(mca, setting->name, &distance);
    /* An exact match can only be param_files, whose value is fixed before the files that it names are read. */
    if (distance == 0)
        return arena_printf(&mca->arena, "%s, from %s, has no effect in a file that param_files itself names",
                            setting->name, source);
    const char *meant = usual_meaning(setting->name);
    return arena_printf(&mca->arena, "%.200s, from %s, is not a parameter; the nearest is %s", setting->name, source,
                        meant ? meant : nearest->info.name);
}

mcax_status_t spelling_check(struct mca *mca, const struct mca_framework *frameworks)
{
    size_t count = 0;
    const struct setting *setting;
    DL_FOREACH(mca->sources.settings, setting) {
        if (setting->is_claimed)
            continue;
        const bool has_advice = open_mpi_advice(setting->name) != NULL;
        if (!has_advice && is_for_unused_component(mca, frameworks, setting->name)) {
            mcax_log(&mca->core, MCAX_LOG_INFO, "%.200s, from %s, is for a component that is not in use", setting->name,
                     sources_describe(&mca->sources, setting));
            continue;
        }
        /*
         * Files and the environment are shared by many programs and versions, so they get only a warning. A setting
         * that was passed to this very call is an error.
         */
        if (setting->precedence == SOURCE_CALLER && !(has_advice && open_mpi_has_btl_of(setting->name))) {
            mcax_fail(MCAX_INVALID, "%s", unknown_setting_message(mca, setting));
            const mcax_status_t status = rejections_absorb(mca->rejections, MCAX_INVALID);
            if (status != MCAX_OK)
                return status;
        } else if (++count <= MAX_WARNINGS) {
            mcax_log(&mca->core, MCAX_LOG_WARNING, "%s", unknown_setting_message(mca, setting));
        }
    }
    if (count > MAX_WARNINGS)
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%zu more settings name no parameter", count - MAX_WARNINGS);
    return MCAX_OK;
}
