/* Makes the types that only plugins name part of a binary, for abidiff. */
#include <mcax/btl.h>
#include <mcax/launch.h>
#include <mcax/rcache.h>

mcax_component_t *component;
mcax_accelerator_ops_t *accelerator;
mcax_btl_ops_t *btl;
mcax_launch_ops_t *launch;
mcax_rcache_ops_t *rcache;
