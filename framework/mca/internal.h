/*
 * The types and functions that this folder's files share. Apart from the counters' values and the log's target, all of
 * this state is written during mca_open and constant until mca_close.
 */
#ifndef MCA_INTERNAL_H
#define MCA_INTERNAL_H

#include "mca/install.h"
#include "mca/mca.h"
#include "mca/selection.h"
#include "mca/sources.h"

/* A registered parameter. */
struct param {
    mcax_param_info_t info;
    mcax_param_t row;             /* its strings may be a plugin's, and so are valid only during mca_open */
    const struct setting *winner; /* the setting that gave the value, or NULL for the default */
    struct param *prev, *next;
};

/* A component that was found. It is selected while `instance.info.unused_because` is NULL. */
struct component {
    mcax_instance_t instance;
    const struct mca_framework *framework;
    const mcax_component_t *exported; /* the component's own descriptor; NULL until its plugin is loaded */
    mcax_component_t descriptor;      /* a copy of it, padded with zeros to the size that this library knows */
    struct plugin *plugin;            /* NULL for a linked-in component, and while the plugin is not loaded */
    bool is_loaded, is_open;
    struct component *prev, *next;
};

struct mca {
    struct arena arena; /* owns everything below, and every string that the API returns */
    struct mca_config {
        const char *const *param_files, *const *component_path;
        int verbose;
    } config;
    mcax_instance_t core; /* see mca_core */
    struct log log;
    struct rejections *rejections; /* the plan's, and only during mca_open */
    struct install install;
    struct sources sources;
    struct param *params;
    struct counter *counters;
    struct component *components; /* by framework, then by falling priority, then by name */
};

/* ---- registry.c: declared parameters ---- */

/* Validates a component's table of parameters. The other functions assume that their rows are valid. */
mcax_status_t registry_check(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                             size_t config_size);
/* Registers one parameter, finds its value and stores it in `config`. `param` is an optional output. */
mcax_status_t registry_add(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *row, void *config,
                           struct param **param);
/* Calls registry_add for each row of `table`, which may be NULL. */
mcax_status_t registry_add_all(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                               void *config);
struct param *registry_find(struct mca *mca, const char *name);
/* Lists the parameter with its default, and says in its source that this stands in for a bad value, if one was set. */
void registry_show_default(struct mca *mca, struct param *param);
/* Returns <framework>_<component>_<name> if the owner is a component, and otherwise `name`. */
const char *registry_full_name(struct mca *mca, const mcax_component_info_t *owner, const char *name);

/* ---- spelling.c: settings that match no parameter ---- */

/* Fails for such a setting that was passed to mcax_open, and warns of those from files and the environment. */
mcax_status_t spelling_check(struct mca *mca, const struct mca_framework *frameworks);

/* ---- exclusions.c: misspelt names of components ---- */

/* The component that `name` is, or seems to be a mistake for, among those in `found` and those of a release. Or NULL.
 */
const char *exclusions_nearest(const struct mca_framework *framework, const struct component *found, struct slice name);
/* Warns of mistakes in `selection`, the value of `param`, if it lists the components to leave out. */
void exclusions_check(struct mca *mca, const struct mca_framework *framework, const struct component *found,
                      const struct param *param, struct selection selection);

/* ---- mpirun.c: settings that do not reach mcax ---- */

/* Warns of those that seem to be meant for it. Every parameter must be registered already. */
void mpirun_check(struct mca *mca);

/* ---- counters.c ---- */

/* Allocates the instance's counters, and registers their names. `table` may be NULL. */
mcax_status_t counters_add(mcax_instance_t *instance, const mcax_counter_t *table);

/* ---- repository.c: the components that exist ---- */

/*
 * Lists the components of every framework, sorted by name, without loading any. Components with the same name are in
 * order of preference.
 */
mcax_status_t repository_scan(struct mca *mca, const struct mca_framework *frameworks, struct component **found);
/* The folders that repository_scan searches, as text for an error message. */
const char *repository_folders(struct mca *mca);
/*
 * Loads a component and checks its descriptor, calling none of its functions. MCAX_UNSUPPORTED: a library that it needs
 * is missing or broken. MCAX_INVALID: the component itself is at fault.
 */
mcax_status_t repository_load(struct component *component);
void repository_unload(struct component *component);

/* ---- framework.c: opening and selecting components ---- */

/* Moves the framework's components from `found` to `mca`, and opens those that its selection list allows. */
mcax_status_t framework_open(struct mca *mca, const struct mca_framework *framework, struct component **found);
/* Closes and unloads every component, in reverse order. */
void frameworks_close(struct mca *mca);

#endif
