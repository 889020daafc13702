/*
 * The two blobs that NIXL carries from one agent to another: an engine's connection info, and a region's public data.
 *
 * Ray sends the public data of every live region with every object, so it has to be small. Most of an mcax key is its
 * owner's address, which is the same in all of that owner's keys. So the connection info holds one sample key, and the
 * public data holds only the bytes in which a region's key differs from the sample.
 */
#ifndef MCAX_NIXL_METADATA_H
#define MCAX_NIXL_METADATA_H

#include "abi.h"

#include <mcax.h>

namespace mcax_nixl
{

struct ConnectionInfo {
    static ConnectionInfo of(mcax_t *mcax);
    /* Throws if the blob is another backend's, or damaged. */
    static ConnectionInfo parse(const std::string &blob);
    std::string format() const;

    /* The public data of the region that has this key and covers this range. */
    std::string pack_key(const std::string &key, uintptr_t address, size_t size) const;
    /* Throws if the public data is damaged, or was made for another range or by another engine. */
    std::string unpack_key(const Registration &memory) const;

    std::string address;
    std::string sample_key; /* the key of an empty region that was deregistered at once */
};

} // namespace mcax_nixl

#endif
