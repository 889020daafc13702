/* Loads and unloads a plugin with libltdl, preserving the process's signal handlers. Any thread may call these. */
#ifndef MCA_PLUGIN_H
#define MCA_PLUGIN_H

#include <mcax/component.h>

struct plugin;

/*
 * Loads the file at an absolute path and finds `symbol` in it. A failure gives the loader's own reason:
 * MCAX_UNSUPPORTED where a library that the file needs is at fault, MCAX_INVALID where the file itself is.
 */
mcax_status_t plugin_load(const char *path, const char *symbol, struct plugin **plugin, const void **address);
void plugin_unload(struct plugin *plugin);

#endif
