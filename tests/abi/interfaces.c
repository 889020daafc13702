/*
 * Puts the plugin interfaces' types into a binary's debug information, so that abidiff can compare them. Only plugins
 * name these types, so the baseline of the library's exported functions is not enough.
 */
#include <mcax/btl.h>
#include <mcax/launch.h>
#include <mcax/rcache.h>

mcax_component_t *component;
mcax_accelerator_ops_t *accelerator;
mcax_btl_ops_t *btl;
mcax_launch_ops_t *launch;
mcax_rcache_ops_t *rcache;
