/* The registry of parameters. Each takes its value from the setting of the highest precedence that names it. */
#include "mca/internal.h"
#include "mca/open_mpi.h"
#include "mca/text.h"
#include "mca/value.h"

#include <string.h>
#include <unistd.h>
#include <utlist.h>

const char *registry_full_name(struct mca *mca, const mcax_component_info_t *owner, const char *name)
{
    if (!owner->name)
        return name;
    return arena_printf(&mca->arena, "%s_%s_%s", owner->framework, owner->name, name);
}

struct param *registry_find(struct mca *mca, const char *name)
{
    struct slice wanted = slice_of(name);
    struct param *param = mca->params;
    while (param && !slice_is(wanted, param->info.name))
        param = param->next;
    return param;
}

/* Returns NULL if the row is valid, or a phrase that says what is wrong with it. */
static const char *row_problem(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                               const mcax_param_t *row, size_t config_size)
{
    size_t size = value_size(row->type);
    if (size == 0 || (row->type == MCAX_PARAM_CHOICE && !row->choices))
        return "has an unknown type, or no choices";
    if (size > config_size || row->offset > config_size - size)
        return "lies outside config_size";

    bool is_taken = strcmp(row->name, "priority") == 0 || registry_find(mca, registry_full_name(mca, owner, row->name));
    for (; table < row; table++)
        is_taken |= slice_is(slice_of(table->name), row->name);
    if (is_taken)
        return "has a name that is taken";

    struct value value;
    if (!row->default_text || value_parse(&mca->arena, row, row->default_text, &value) != MCAX_OK)
        return "has no valid default";
    return NULL;
}

mcax_status_t registry_check(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                             size_t config_size)
{
    for (const mcax_param_t *row = table; row && row->name; row++) {
        const char *problem = row_problem(mca, owner, table, row, config_size);
        if (mca->arena.ran_out)
            return arena_failure();
        if (problem)
            return mcax_fail(MCAX_INVALID, "its parameter %s %s", row->name, problem);
    }
    return MCAX_OK;
}

/* The settings that name one parameter. */
struct claim {
    const struct setting *winner;
    const struct setting *overridden; /* a losing setting that deserves a warning, if its value differs */
    const struct setting *outdated;   /* of those that use an old name, the one of the highest precedence */
};

static void keep_higher(const struct setting **best, const struct setting *setting)
{
    if (!*best || setting->precedence >= (*best)->precedence)
        *best = setting;
}

static struct claim claim_settings(struct mca *mca, const char *name, const char *old_names)
{
    struct claim claim = {0};
    const struct setting *user_setting = NULL, *other_variable = NULL;
    struct setting *setting;
    DL_FOREACH(mca->sources.settings, setting) {
        struct slice written = slice_of(setting->name);
        bool is_outdated = old_names && text_list_find(old_names, written) >= 0;
        if (!is_outdated && !slice_is(written, name))
            continue;

        setting->is_claimed = true;
        if (is_outdated)
            keep_higher(&claim.outdated, setting);
        if (setting->precedence == SOURCE_ENVIRONMENT && user_setting && user_setting->precedence == SOURCE_ENVIRONMENT)
            other_variable = user_setting;
        if (setting->precedence != SOURCE_SITE_FILE && setting->precedence != SOURCE_OVERRIDE_FILE)
            keep_higher(&user_setting, setting);
        keep_higher(&claim.winner, setting);
    }

    /*
     * Two ways of losing deserve a warning: a user's setting loses to the override file, or one spelling of an
     * environment variable loses to another, since a user cannot know the environment's order.
     */
    if (claim.winner && claim.winner->precedence == SOURCE_OVERRIDE_FILE)
        claim.overridden = user_setting;
    else if (claim.winner && claim.winner->precedence == SOURCE_ENVIRONMENT)
        claim.overridden = other_variable;
    return claim;
}

static void warn_of_old_or_overridden(struct mca *mca, const struct param *param, struct claim claim)
{
    const mcax_param_t *row = &param->row;
    const mcax_param_info_t *info = &param->info;
    if (claim.outdated)
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%s, from %s, is an old name; write %s", claim.outdated->name,
                 sources_describe(&mca->sources, claim.outdated), info->name);

    struct value lost;
    if (claim.overridden && (value_parse(&mca->arena, row, claim.overridden->value, &lost) != MCAX_OK ||
                             strcmp(lost.text, info->value) != 0))
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%s = \"%.200s\", from %s, is overridden by \"%.200s\", from %s",
                 info->name, claim.overridden->value, sources_describe(&mca->sources, claim.overridden),
                 claim.winner->value, info->source);
}

/* Builds the full error message around the phrase that value_parse left in mcax_last_error. */
static mcax_status_t fail_invalid_value(const struct param *param, const char *text, const char *source)
{
    return mcax_fail(MCAX_INVALID, "%s = \"%.200s\", from %s, is %s; allowed: %s", param->info.name, text, source,
                     mcax_last_error(), param->info.allowed);
}

/* A bad value does no harm while another setting overrides it, but whoever is looking for mistakes wants to know. */
static void warn_of_hidden_bad_values(struct mca *mca, const struct param *param, const struct setting *winner)
{
    const struct setting *setting;
    DL_FOREACH(mca->sources.settings, setting) {
        if (setting == winner || !slice_is(slice_of(setting->name), param->info.name) ||
            value_parse(&mca->arena, &param->row, setting->value, &(struct value){0}) != MCAX_INVALID)
            continue;
        fail_invalid_value(param, setting->value, sources_describe(&mca->sources, setting));
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%s; it is overridden by %s", mcax_last_error(),
                 sources_describe(&mca->sources, winner));
    }
}

/*
 * In "--mca NAME VALUE -x VARIABLE=1", release 0.1 took the -x option for a part of the value. This says whether that
 * gave a context, in which case the file must keep its meaning.
 */
static bool takes_options_as_value(const struct param *param, const char *whole)
{
    const bool is_of_component = param->info.component != NULL;
    struct selection selection;
    switch (param->row.type) {
    case MCAX_PARAM_LIST:
        return selection_parse(whole, &selection) == MCAX_OK && selection.is_exclusive;
    case MCAX_PARAM_STRING:
        return is_of_component && !open_mpi_has_param(param->info.name);
    case MCAX_PARAM_PATH:
    case MCAX_PARAM_PATHS:
        return is_of_component || strcmp(param->info.name, "component_path") == 0 || access(whole, F_OK) == 0;
    default:
        return false;
    }
}

static const char *text_of_winner(struct mca *mca, const struct param *param)
{
    const struct setting *winner = param->winner;
    if (!winner->value_with_options || !takes_options_as_value(param, winner->value_with_options))
        return winner->value;
    mcax_log(&mca->core, MCAX_LOG_WARNING,
             "%s = \"%.200s\", from %s, includes the -x, as it did in release 0.1; put the value in quotes, or the -x "
             "on a line of its own",
             param->info.name, winner->value_with_options, param->info.source);
    return winner->value_with_options;
}

void registry_show_default(struct mca *mca, struct param *param)
{
    if (param->winner)
        param->info.source = arena_printf(&mca->arena, "default, in place of a bad value from %s", param->info.source);
    param->info.value = param->info.default_text;
    param->winner = NULL;
}

/* In a lenient open, a bad value gives way to the default. */
static mcax_status_t find_value(struct mca *mca, struct param *param, struct value *value)
{
    if (param->winner && !rejections_is_blamed(mca->rejections, param->info.name)) {
        const char *text = text_of_winner(mca, param);
        mcax_status_t status = value_parse(&mca->arena, &param->row, text, value);
        if (status == MCAX_OK) {
            const char *doubt = value_doubt(&mca->arena, &param->row, text);
            if (doubt)
                mcax_log(&mca->core, MCAX_LOG_WARNING, "%s = %s, from %s, %s", param->info.name, text,
                         param->info.source, doubt);
            rejections_suspect(mca->rejections, &param->info, value->text);
            return MCAX_OK;
        }
        if (status == MCAX_INVALID)
            status = rejections_absorb(mca->rejections, fail_invalid_value(param, text, param->info.source));
        if (status != MCAX_OK)
            return status;
    }
    registry_show_default(mca, param);
    return value_parse(&mca->arena, &param->row, param->info.default_text, value);
}

mcax_status_t registry_add(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *row, void *config,
                           struct param **added)
{
    struct param *param = arena_alloc(&mca->arena, sizeof(*param));
    if (!param)
        return arena_failure();

    const char *name = registry_full_name(mca, owner, row->name);
    struct claim claim = claim_settings(mca, name, row->old_names);
    param->row = *row;
    param->winner = claim.winner;
    param->info = (mcax_param_info_t){
        .name = name,
        .framework = owner->framework,
        .component = owner->name,
        .type = value_type_name(row->type),
        .allowed = value_allowed(&mca->arena, row),
        .default_text = row->default_text ? row->default_text : "",
        .help = row->help ? row->help : "",
        .source = sources_describe(&mca->sources, claim.winner),
        .level = row->level >= 1 && row->level <= 9 ? row->level : 9,
    };

    struct value value;
    mcax_status_t status = find_value(mca, param, &value);
    if (status != MCAX_OK)
        return status;

    memcpy((char *)config + row->offset, &value.field, value_size(row->type));
    param->info.value = value.text;
    DL_APPEND(mca->params, param);
    if (mca->rejections)
        warn_of_hidden_bad_values(mca, param, claim.winner);
    if (param->winner)
        warn_of_old_or_overridden(mca, param, claim);
    if (param->winner)
        mcax_log(&mca->core, MCAX_LOG_DEBUG, "%s = \"%s\", from %s", name, value.text, param->info.source);
    if (added)
        *added = param;
    return MCAX_OK;
}

mcax_status_t registry_add_all(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                               void *config)
{
    mcax_status_t status = MCAX_OK;
    for (const mcax_param_t *row = table; status == MCAX_OK && row && row->name; row++)
        status = registry_add(mca, owner, row, config, NULL);
    return status;
}

mcax_status_t mca_get_param(struct mca *mca, const char *name, const char **value)
{
    if (!name || !value)
        return mcax_fail(MCAX_INVALID, "mcax_get_param needs a name and a pointer for the value; one of them is NULL");
    const struct param *param = registry_find(mca, name);
    if (!param)
        return mcax_fail(MCAX_INVALID, "there is no parameter \"%.200s\"; `mcax info --all` lists them", name);
    *value = param->info.value;
    return MCAX_OK;
}

const mcax_param_info_t *mca_param_info(struct mca *mca, size_t index)
{
    const struct param *param = mca->params;
    for (; param && index > 0; index--)
        param = param->next;
    return param ? &param->info : NULL;
}
