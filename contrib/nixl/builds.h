/*
 * Which builds of NIXL may load the plugin. Its API version has not changed with every change of layout, and a plugin
 * for another layout may crash or corrupt memory. So the plugin serves only a libnixl whose GNU build id is listed in a
 * file named `mcax-builds`.
 *
 * The one that is installed beside the plugin lists the builds that the tests cover. `mcax nixl` writes another beside
 * its links to the plugin, once it has tried a build that is not among those.
 */
#ifndef MCAX_NIXL_BUILDS_H
#define MCAX_NIXL_BUILDS_H

namespace mcax_nixl
{

/*
 * `caller` is an address in the library that is loading the plugin. Returns the API version that it demands, or throws,
 * with the remedy, if it is not listed.
 */
int require_known_build(const void *caller);

} // namespace mcax_nixl

#endif
