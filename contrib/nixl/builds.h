/*
 * Which builds of NIXL may load the plugin. NIXL accepts a plugin whatever layout it was built for, and may then crash
 * or corrupt memory. So the plugin serves only a libnixl whose GNU build id is listed in a file named `mcax-builds`.
 * The one that is installed beside the plugin lists the builds that the tests cover. `mcax nixl` writes another beside
 * its links to the plugin, once it has tried a build that is not among those.
 */
#ifndef MCAX_NIXL_BUILDS_H
#define MCAX_NIXL_BUILDS_H

namespace mcax_nixl
{

/* `caller` is an address in the library that is loading the plugin. Throws, with the remedy, unless it is listed. */
void require_known_build(const void *caller);

} // namespace mcax_nixl

#endif
