/* The component architecture of one context: its parameters, its components, its counters and its log. */
#ifndef MCA_MCA_H
#define MCA_MCA_H

#include <mcax/component.h>

struct mca;

struct mca_framework {
    const char *name;     /* also the name of its selection parameter */
    const char *help;     /* of that parameter */
    uint32_t abi;         /* what a component's `framework_abi` must be */
    size_t ops_size;      /* of today's table; a component's own is padded with zeros or cut to this */
    const char *built_in; /* NULL, or a name that selection lists may hold although no component has it */
    bool picks_one;       /* only the runnable component of the highest priority is selected */
    /* NULL, or fails with the name of a required operation that the padded table lacks. */
    mcax_status_t (*check_ops)(const void *ops);
};

/* What the layers above declare. Their parameters and counters have no prefix. */
struct mca_plan {
    const struct mca_framework *frameworks; /* ends with {0}; opened in this order, closed in reverse */
    const mcax_param_t *params;
    void *config; /* what `params` fills */
    const mcax_counter_t *counters;
};

/* Constant from mca_open to mca_close, so any thread may read it. */
struct mcax_instance {
    struct mca *mca;
    mcax_component_info_t info; /* the core's own instance has neither framework nor name */
    const void *ops;
    void *module;
    uint64_t *counters;
    bool is_named;
};

/* Reads every source of parameters, then loads, opens and queries the components that they allow. */
mcax_status_t mca_open(const struct mca_plan *plan, const char *const *settings, struct mca **mca);
/* Accepts NULL. */
void mca_close(struct mca *mca);

/* Stands for the plan's author in mcax_log and mcax_counters. */
mcax_instance_t *mca_core(struct mca *mca);
/*
 * A framework's selected components, by falling priority and then by name; NULL past the last. A component's
 * `open` may ask for those of an earlier framework.
 */
mcax_instance_t *mca_selected(struct mca *mca, const char *framework, size_t index);

/* What the functions of mcax.h with these names return. */
mcax_status_t mca_get_param(struct mca *mca, const char *name, const char **value);
mcax_status_t mca_get_counter(struct mca *mca, const char *name, uint64_t *value);
const mcax_component_info_t *mca_component_info(struct mca *mca, size_t index);
const mcax_param_info_t *mca_param_info(struct mca *mca, size_t index);
const mcax_counter_info_t *mca_counter_info(struct mca *mca, size_t index);
const char *mca_param_file(struct mca *mca, size_t index);

#endif
