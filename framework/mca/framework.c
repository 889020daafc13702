/*
 * Opens one framework. Each component that its selection list allows is loaded, has its parameters and counters
 * registered, and is opened and queried. Those that can run are then selected in order of priority.
 */
#include "mca/error.h"
#include "mca/internal.h"
#include "mca/open_mpi.h"
#include "mca/selection.h"

#include <string.h>
#include <utlist.h>

/* Small enough that the sum of two peers' priorities cannot overflow. */
enum { MAX_PRIORITY = 1000000 };

/* Each name that translate_selection replaces costs a copy of the list. */
enum { MAX_TRANSLATED = 4 };

/* The state of one framework during framework_open. */
struct opening {
    struct mca *mca;
    const struct mca_framework *framework;
    struct param *param; /* the selection parameter, such as `btl` */
    struct selection selection;
    bool uses_default;            /* a lenient open has found the selection bad, and so allows every component */
    struct component *components; /* sorted by name, until select_components sorts them by priority */
};

static bool is_installed(const struct opening *opening, const struct component *found, struct slice name)
{
    for (; found; found = found->next)
        if (found->framework == opening->framework && slice_is(name, found->instance.info.name))
            return true;
    return false;
}

/* NULL if a component of that very name was found. */
static const struct counterpart *counterpart_of(const struct opening *opening, const struct component *found,
                                                struct slice name)
{
    return is_installed(opening, found, name) ? NULL : open_mpi_counterpart(opening->framework->name, name);
}

/*
 * Replaces Open MPI's names in a list of the components to use, as in `self,vader,tcp`. In a list of those to leave out
 * such a name only warns, since excluding what nobody named could take away the only way to a peer.
 */
static mcax_status_t translate_selection(struct opening *opening, const struct component *found)
{
    struct mca *mca = opening->mca;
    mcax_param_info_t *param = &opening->param->info;
    struct selection rest = opening->selection;
    const char *kept = rest.list.start, *translated = "";
    unsigned replaced = 0;
    for (struct slice name; replaced < MAX_TRANSLATED && selection_take(&rest, &name);) {
        const struct counterpart *counterpart = counterpart_of(opening, found, name);
        if (!counterpart || !counterpart->is_equivalent ||
            (rest.is_exclusive && !selection_allows(opening->selection, counterpart->ours)))
            continue;
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%s, from %s, names Open MPI's %s, which %s; write %s", param->name,
                 param->source, counterpart->theirs,
                 rest.is_exclusive ? "leaves out nothing here" : "has another name here", counterpart->ours);
        replaced++;
        if (rest.is_exclusive)
            continue;
        translated =
            arena_printf(&mca->arena, "%s%.*s%s", translated, (int)(name.start - kept), kept, counterpart->ours);
        kept = name.end;
    }
    if (!*translated)
        return MCAX_OK;
    param->value = arena_printf(&mca->arena, "%s%s", translated, kept);
    return selection_parse(param->value, &opening->selection);
}

static mcax_status_t register_selection(struct opening *opening)
{
    const struct mca_framework *framework = opening->framework;
    const mcax_param_t row = {
        .name = framework->name, .type = MCAX_PARAM_LIST, .default_text = "", .level = 2, .help = framework->help};
    const char *text = "";
    mcax_status_t status = registry_add(opening->mca, &(mcax_component_info_t){.framework = framework->name}, &row,
                                        &text, &opening->param);
    return status == MCAX_OK ? selection_parse(text, &opening->selection) : status;
}

static mcax_status_t register_priority(struct component *component, struct param **param)
{
    struct mca *mca = component->instance.mca;
    mcax_component_info_t *info = &component->instance.info;
    const mcax_param_t row = {
        .name = "priority",
        .type = MCAX_PARAM_INT,
        .default_text = arena_printf(&mca->arena, "%d", component->descriptor.priority),
        .min = -MAX_PRIORITY,
        .max = MAX_PRIORITY,
        .level = 3,
        .help = "Of the components that can do a job, the one with the highest priority is used.",
    };
    return registry_add(mca, info, &row, &info->priority, param);
}

static void close_component(struct component *component)
{
    if (component->is_open && component->descriptor.close)
        component->descriptor.close(component->instance.module);
    component->is_open = false;
    component->instance.module = NULL;
}

static void skip_component(struct component *component, mcax_log_level_t level, const char *reason)
{
    struct mca *mca = component->instance.mca;
    mcax_component_info_t *info = &component->instance.info;
    info->unused_because = slice_copy(&mca->arena, slice_of(reason));
    info->remark = NULL;
    mcax_log(&mca->core, level, "skipping %s %s, %s: %s", info->framework, info->name, info->file, reason);
    close_component(component);
}

static mcax_status_t open_and_query(struct component *component, const void *config, struct param *priority_param)
{
    const mcax_component_t *descriptor = &component->descriptor;
    mcax_instance_t *instance = &component->instance;
    int priority = instance->info.priority;

    mca_error_set("");
    mcax_status_t status = descriptor->open ? descriptor->open(instance, config, &instance->module) : MCAX_OK;
    component->is_open = status == MCAX_OK;
    if (status == MCAX_OK && descriptor->query)
        status = descriptor->query(instance->module, &priority);
    if (status != MCAX_OK)
        return *mcax_last_error() ? status : mcax_fail(status, "it gave %s and no reason", mcax_status_name(status));

    if (!priority_param->winner && priority != instance->info.priority) {
        instance->info.priority = priority;
        priority_param->info.value = arena_printf(&instance->mca->arena, "%d", priority);
        priority_param->info.source = "component";
    }
    return MCAX_OK;
}

/*
 * A component that cannot load or run here is skipped. A bad setting or a shortage of resources fails mcax_open
 * instead, because the user can remedy those.
 */
static mcax_status_t start_component(struct component *component)
{
    mcax_instance_t *instance = &component->instance;
    const mcax_component_info_t *info = &instance->info;
    struct mca *mca = instance->mca;

    mcax_status_t status = repository_load(component);
    if (status == MCAX_NO_RESOURCE)
        return mcax_fail(status, "cannot load %s: %s", info->file, mcax_last_error());
    if (status != MCAX_OK) {
        skip_component(component, status == MCAX_INVALID ? MCAX_LOG_WARNING : MCAX_LOG_INFO, mcax_last_error());
        return MCAX_OK;
    }

    void *config = arena_alloc(&mca->arena, component->descriptor.config_size);
    struct param *priority_param = NULL;
    status = config ? register_priority(component, &priority_param) : arena_failure();
    if (status == MCAX_OK)
        status = registry_add_all(mca, info, component->descriptor.params, config);
    if (status == MCAX_OK)
        status = counters_add(instance, component->descriptor.counters);
    if (status != MCAX_OK)
        return status;

    status = open_and_query(component, config, priority_param);
    if (status == MCAX_OK)
        return MCAX_OK;
    const char *reason = slice_copy(&mca->arena, slice_of(mcax_last_error()));
    if (status == MCAX_INVALID || status == MCAX_NO_RESOURCE) {
        mcax_fail(status, "cannot open %s %s: %s%s", info->framework, info->name, reason,
                  rejections_origin(mca->rejections, reason));
        if ((status = rejections_absorb(mca->rejections, status)) != MCAX_OK)
            return status;
        instance->is_named = false; /* so that check_request does not repeat the error */
    }
    skip_component(component, MCAX_LOG_INFO, reason);
    return MCAX_OK;
}

/* Returns the loaded component with this name, or else the first with it, or NULL. */
static const struct component *find_component(const struct opening *opening, struct slice name)
{
    const struct component *first = NULL, *component;
    DL_FOREACH(opening->components, component)
        if (slice_is(name, component->instance.info.name) && (!first || component->is_loaded))
            first = component;
    return first;
}

/* Whether the selection list asks for a component that is not installed. */
static bool asks_for_unknown(const struct opening *opening, const struct component *found)
{
    const char *built_in = opening->framework->built_in;
    struct selection rest = opening->selection;
    for (struct slice name; !rest.is_exclusive && selection_take(&rest, &name);)
        if (!(built_in && slice_is(name, built_in)) && !is_installed(opening, found, name))
            return true;
    return false;
}

/* Of several components with one name, the first that loads is used. Those after it are left out of the list. */
static mcax_status_t start_components(struct opening *opening, struct component **found)
{
    struct component *component, *next;
    DL_FOREACH_SAFE(*found, component, next) {
        if (component->framework != opening->framework)
            continue;
        DL_DELETE(*found, component);

        const mcax_component_info_t *info = &component->instance.info;
        const struct component *same_name = find_component(opening, slice_of(info->name));
        const bool is_selected = selection_allows(opening->selection, info->name);
        const bool is_allowed = is_selected || opening->uses_default;
        if (same_name && (same_name->is_loaded || !is_allowed)) {
            mcax_log(&opening->mca->core, MCAX_LOG_INFO, "%s is hidden by %s", info->file,
                     same_name->instance.info.file);
            continue;
        }

        DL_APPEND(opening->components, component);
        if (!is_allowed) {
            skip_component(component, MCAX_LOG_INFO,
                           arena_printf(&opening->mca->arena, "excluded by %s = \"%s\", from %s", info->framework,
                                        opening->param->info.value, opening->param->info.source));
            continue;
        }
        component->instance.is_named = is_selected && selection_names_some(opening->selection);
        mcax_status_t status = start_component(component);
        if (status != MCAX_OK)
            return status;
    }
    return MCAX_OK;
}

static const char *list_choices(const struct opening *opening)
{
    const char *choices = opening->framework->built_in, *previous = "";
    const struct component *component;
    DL_FOREACH(opening->components, component) {
        const char *name = component->instance.info.name;
        if (strcmp(name, previous) != 0)
            choices = choices ? arena_printf(&opening->mca->arena, "%s, %s", choices, name) : name;
        previous = name;
    }
    return choices ? choices : "none";
}

/* Fails if a component that the selection list asks for by name is missing, or cannot run. */
static mcax_status_t check_request(const struct opening *opening, struct slice name)
{
    struct arena *arena = &opening->mca->arena;
    const struct component *component = find_component(opening, name);
    const char *built_in = opening->framework->built_in;
    if ((built_in && slice_is(name, built_in)) || (component && (component->is_open || !component->instance.is_named)))
        return MCAX_OK;

    const mcax_param_info_t *param = &opening->param->info;
    if (component && component->is_loaded)
        return mcax_fail(MCAX_INVALID, "%s, from %s, asks for \"%.*s\", but %s cannot run: %s", param->name,
                         param->source, SLICE_ARGS(name), component->instance.info.file,
                         component->instance.info.unused_because);

    const char *problem = "there is no such component";
    const char *nearest = exclusions_nearest(opening->framework, opening->components, name);
    const struct counterpart *counterpart = open_mpi_counterpart(opening->framework->name, name);
    if (component)
        problem = arena_printf(arena, "%s cannot load: %s", component->instance.info.file,
                               component->instance.info.unused_because);
    else if (counterpart)
        problem = arena_printf(arena, "that is Open MPI's, and %s does its job here", counterpart->ours);
    else if (strchr("!~-", *name.start))
        problem = "there is no such component; write '^' before the names to leave out";
    else if (strcspn(name.start, " \t;:") < slice_length(name))
        problem = "there is no such component; put ',' between names";
    else if (nearest && !slice_is(name, nearest))
        problem = arena_printf(arena, "%s; the nearest is %s", problem, nearest);
    return mcax_fail(MCAX_INVALID, "%s, from %s, asks for \"%.*s\", but %s; choices: %s; folders searched: %s",
                     param->name, param->source, SLICE_ARGS(name), problem, list_choices(opening),
                     repository_folders(opening->mca));
}

static mcax_status_t check_requests(const struct opening *opening)
{
    mcax_status_t status = MCAX_OK;
    struct selection rest = opening->selection;
    for (struct slice name; status == MCAX_OK && !rest.is_exclusive && selection_take(&rest, &name);)
        status = rejections_absorb(opening->mca->rejections, check_request(opening, name));
    return status;
}

static int compare_priorities(const struct component *left, const struct component *right)
{
    int left_priority = left->instance.info.priority, right_priority = right->instance.info.priority;
    return (left_priority < right_priority) - (left_priority > right_priority);
}

static void select_components(struct opening *opening)
{
    struct mca *mca = opening->mca;
    const char *best = NULL;
    struct component *component;
    DL_SORT(opening->components, compare_priorities);
    DL_FOREACH(opening->components, component) {
        const mcax_component_info_t *info = &component->instance.info;
        if (!component->is_open)
            continue;
        if (best && opening->framework->picks_one) {
            skip_component(component, MCAX_LOG_INFO,
                           arena_printf(&mca->arena, "%s is used instead, as it comes first by priority", best));
            continue;
        }
        best = info->name;
        mcax_log(&mca->core, MCAX_LOG_INFO, "using %s %s, %s, at priority %d", info->framework, info->name, info->file,
                 info->priority);
    }
}

mcax_status_t framework_open(struct mca *mca, const struct mca_framework *framework, struct component **found)
{
    struct opening opening = {.mca = mca, .framework = framework};
    mcax_status_t status = register_selection(&opening);
    if (status == MCAX_OK)
        status = translate_selection(&opening, *found);
    if (status == MCAX_OK) {
        exclusions_check(mca, framework, *found, opening.param, opening.selection);
        opening.uses_default = mca->rejections && asks_for_unknown(&opening, *found);
        status = start_components(&opening, found);
    }
    if (status == MCAX_OK)
        status = check_requests(&opening);
    if (opening.uses_default) /* only now, since the errors of check_requests give the list's source */
        registry_show_default(mca, opening.param);
    if (status == MCAX_OK)
        select_components(&opening);

    /* Also after a failure, so that frameworks_close closes the components that were opened. */
    DL_CONCAT(mca->components, opening.components);
    return status;
}

void frameworks_close(struct mca *mca)
{
    /* Walk backwards. In a utlist list, the head's `prev` is the tail. */
    for (struct component *component = mca->components; component;) {
        component = component->prev;
        close_component(component);
        repository_unload(component);
        if (component == mca->components)
            break;
    }
}

mcax_instance_t *mca_selected(struct mca *mca, const char *framework, size_t index)
{
    struct component *component;
    DL_FOREACH(mca->components, component)
        if (component->is_open && strcmp(component->framework->name, framework) == 0 && index-- == 0)
            return &component->instance;
    return NULL;
}

bool mcax_is_named(const mcax_instance_t *instance)
{
    return instance->is_named;
}

void mcax_set_remark(mcax_instance_t *instance, const char *remark)
{
    instance->info.remark = slice_copy(&instance->mca->arena, slice_of(remark));
}

mcax_module_t mcax_find_module(const mcax_instance_t *instance, const char *framework, const char *name)
{
    const mcax_instance_t *found;
    for (size_t i = 0; (found = mca_selected(instance->mca, framework, i)) != NULL; i++)
        if (!name || strcmp(found->info.name, name) == 0)
            return (mcax_module_t){found->ops, found->module};
    return (mcax_module_t){0};
}

const mcax_component_info_t *mca_component_info(struct mca *mca, size_t index)
{
    const struct component *component = mca->components;
    for (; component && index > 0; index--)
        component = component->next;
    return component ? &component->instance.info : NULL;
}
