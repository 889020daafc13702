/*
 * The modular component architecture (MCA) of one context: its parameters, components, counters and log. As in Open
 * MPI, a framework is an interface, such as btl, and a component is one implementation of it, such as ucx. A module is
 * the state that a component's `open` creates for one context.
 */
#ifndef MCA_MCA_H
#define MCA_MCA_H

#include "mca/log.h"
#include "mca/rejections.h"

#include <mcax/component.h>

struct mca;

struct mca_framework {
    const char *name; /* also the name of its selection parameter */
    const char *help; /* of that parameter */
    uint32_t abi;     /* what a component's `framework_abi` must be */
    size_t ops_size;  /* of this library's table of operations; a component's is zero-padded or cut to it */
    /* NULL, or a name that is valid in selection lists although the library itself implements it, such as "self". */
    const char *built_in;
    bool picks_one; /* only the runnable component of the highest priority is selected */
    /* Optional. Checks the padded table, and fails with an error that names a required operation that is missing. */
    mcax_status_t (*check_ops)(const void *ops);
};

/* The frameworks, parameters and counters that the core declares. These names get no component's prefix. */
struct mca_plan {
    const struct mca_framework *frameworks; /* ends with {0}; opened in this order, closed in reverse */
    const mcax_param_t *params;
    void *config; /* the struct that receives the values of `params` */
    const mcax_counter_t *counters;
    struct log_target log_target;  /* until log_redirect */
    struct rejections *rejections; /* NULL, or the list that takes the errors of bad settings, which then do not fail */
};

/* A component in one context. It is constant from mca_open to mca_close, so any thread may read it. */
struct mcax_instance {
    struct mca *mca;
    mcax_component_info_t info; /* the core's own instance has neither framework nor name */
    const void *ops;
    void *module;
    uint64_t *counters;
    bool is_named; /* the selection list asks for it by name */
};

/* Implements mcax_add_component, which refuses a component whose framework is not among these. */
mcax_status_t mca_add_component(const struct mca_framework *frameworks, const mcax_component_t *component);

/* Reads every source of parameters, then loads, opens and queries the components that they allow. */
mcax_status_t mca_open(const struct mca_plan *plan, const char *const *settings, struct mca **mca);
/* Accepts NULL. */
void mca_close(struct mca *mca);

struct log *mca_log(struct mca *mca);
/* The instance that the core passes to mcax_log and mcax_counters. Its counters are those of the plan. */
mcax_instance_t *mca_core(struct mca *mca);
/*
 * Returns the framework's selected component number `index`, or NULL past the last. They are ordered by falling
 * priority, then by name. A component's `open` may call this for a framework that was opened earlier.
 */
mcax_instance_t *mca_selected(struct mca *mca, const char *framework, size_t index);

/* These implement mcax_get_param, mcax_get_counter and the other functions of mcax.h with the same suffixes. */
mcax_status_t mca_get_param(struct mca *mca, const char *name, const char **value);
mcax_status_t mca_get_counter(struct mca *mca, const char *name, uint64_t *value);
const mcax_component_info_t *mca_component_info(struct mca *mca, size_t index);
const mcax_param_info_t *mca_param_info(struct mca *mca, size_t index);
const mcax_counter_info_t *mca_counter_info(struct mca *mca, size_t index);
const char *mca_param_file(struct mca *mca, size_t index);

#endif
