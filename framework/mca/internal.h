/* What the files of this folder share. Everything is written inside mca_open and constant afterwards. */
#ifndef MCA_INTERNAL_H
#define MCA_INTERNAL_H

#include "mca/install.h"
#include "mca/mca.h"
#include "mca/sources.h"

struct param {
    mcax_param_info_t info;
    bool is_default;
    struct param *prev, *next;
};

/* A component that was found. It is selected while `instance.info.unused_because` is NULL. */
struct component {
    mcax_instance_t instance;
    const struct mca_framework *framework;
    const mcax_component_t *exported; /* NULL until the plugin is loaded */
    mcax_component_t descriptor;      /* a copy, padded with zeros to today's size */
    struct plugin *plugin;            /* NULL unless one is loaded */
    bool is_loaded, is_open;
    struct component *prev, *next;
};

struct mca {
    struct arena arena; /* holds everything below, and every string that is handed out */
    struct mca_config {
        const char *const *param_files, *const *component_path;
        int verbose;
    } config;
    mcax_instance_t core;
    struct install install;
    struct sources sources;
    struct param *params;
    struct counter *counters;
    struct component *components; /* by framework, then by falling priority, then by name */
};

/* ---- registry.c: declared parameters ---- */

/* Whether a component's table is sound. The other functions take that for granted. */
mcax_status_t registry_check(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                             size_t config_size);
/* Declares a parameter, finds its value and stores that in `config`. `param` may be NULL. */
mcax_status_t registry_add(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *row, void *config,
                           struct param **param);
/* The same for a table, which may be NULL. */
mcax_status_t registry_add_all(struct mca *mca, const mcax_component_info_t *owner, const mcax_param_t *table,
                               void *config);
struct param *registry_find(struct mca *mca, const char *name);
/* `name` behind its owner's prefix. */
const char *registry_full_name(struct mca *mca, const mcax_component_info_t *owner, const char *name);

/* ---- spelling.c: settings that no parameter has claimed ---- */

mcax_status_t spelling_check(struct mca *mca, const struct mca_framework *frameworks);

/* ---- counters.c ---- */

/* `table` may be NULL. */
mcax_status_t counters_add(mcax_instance_t *instance, const mcax_counter_t *table);

/* ---- repository.c: the components that exist ---- */

/* Lists the components of every framework, loading none. Among those of one name, the first is to win. */
mcax_status_t repository_scan(struct mca *mca, const struct mca_framework *frameworks, struct component **found);
/* The folders that the scan looked in, for an error. */
const char *repository_folders(struct mca *mca);
/*
 * Loads a component and checks its descriptor, calling none of its functions. MCAX_UNSUPPORTED: a library that it needs
 * is missing or broken. MCAX_INVALID: the component itself is at fault.
 */
mcax_status_t repository_load(struct component *component);
void repository_unload(struct component *component);

/* ---- framework.c: from the components that exist to those that are selected ---- */

/* Moves the framework's components from `found` to the context, and opens those that its selection allows. */
mcax_status_t framework_open(struct mca *mca, const struct mca_framework *framework, struct component **found);
/* Closes and unloads every component, in reverse order. */
void frameworks_close(struct mca *mca);

#endif
