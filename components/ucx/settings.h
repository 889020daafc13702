/*
 * The settings of the UCX context that mcax starts. They begin as the user's, from the UCX_* variables and ucx.conf,
 * and mcax's changes affect no other user of UCX in the process. None of these functions needs the context's lock.
 */
#ifndef UCX_SETTINGS_H
#define UCX_SETTINGS_H

#include "devices.h"
#include "library.h"

struct settings {
    ucp_config_t *config;
    /* Every setting that this release of UCX has, as lines of NAME=value: as they are in force, and as built in. */
    char *listing, *defaults;
    bool takes_own_prefix; /* see modify */
    bool is_quiet;         /* the caller may set it, if another UCX context has given the same warnings */
    const mcax_instance_t *instance;
};

/* Reads the user's settings. UCX must be loaded. After MCAX_OK, call settings_release. */
mcax_status_t settings_read(struct settings *settings, const mcax_instance_t *instance);
void settings_release(struct settings *settings);
/* Copies the lists that the user has set in ucx.conf, and not in the environment. */
mcax_status_t settings_copy_file_lists(const struct settings *settings, struct user_lists *lists);

/* `name` is a variable's name without "UCX_". A setting that this release of UCX lacks is passed over. */

/* Changes a setting, unless the user has set it. */
void settings_suggest(struct settings *settings, const char *name, const char *value);
/* Changes a setting. If that overrides the user, a warning ends with `reason`, which follows "because". */
mcax_status_t settings_force(struct settings *settings, const char *name, const char *value, const char *reason);

/* Makes mcax's changes for this network. `uses_rma` says that peers may be given rkeys. */
mcax_status_t settings_adapt(struct settings *settings, const struct network *network, bool uses_rma);

#endif
