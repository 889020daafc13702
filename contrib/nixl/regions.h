/* Registered memory: this engine's, and that of its peers. Any thread may call. */
#ifndef MCAX_NIXL_REGIONS_H
#define MCAX_NIXL_REGIONS_H

#include "peers.h"

namespace mcax_nixl
{

struct Range {
    bool contains(const Descriptor &descriptor) const
    {
        return descriptor.size <= size && descriptor.address - address <= size - descriptor.size;
    }

    uintptr_t address;
    size_t size;
};

struct LocalRegion {
    Range range = {};
    mcax_region_t *region = nullptr; /* freed once `is_deregistered` is set and its transfers have been stopped */
    std::string key;
    size_t registrations = 1; /* under the mutex of Regions */
    /* Set before the transfers that use it are stopped, so that no other starts afterwards. */
    std::atomic<bool> is_deregistered{false};
};

/* It is detached when its last reference goes. */
using Remote = std::shared_ptr<mcax_remote_t>;

/*
 * A peer's region. It is attached by the first transfer that needs it, since Ray loads the keys of all live regions
 * with each object, and the owner's deregistration has to tell every initiator that has attached.
 *
 * A remote whose attach has failed stays failed. So until a transfer has succeeded on it, only the unfinished requests
 * hold it. A request attaches afresh if none does, or if their attach has failed for want of a connection.
 */
class RemoteRegion
{
  public:
    RemoteRegion(std::shared_ptr<Peer> owner, Range range, std::string key)
        : owner(std::move(owner)), range(range), key(std::move(key))
    {
    }

    /* It never waits: operations on the remote wait for the attach inside mcax. */
    Remote attach(mcax_t *mcax);
    /* For a request that holds the remote and has succeeded on it. The remote then lasts as long as this object. */
    void keep_attached(const Remote &remote);

    const std::shared_ptr<Peer> owner;
    const Range range;

  private:
    const std::string key;
    std::mutex mutex;
    Remote::weak_type current;
    Remote kept;
};

/*
 * The regions behind the ids that NIXL holds. A program's prepared descriptor list keeps its ids after the memory is
 * deregistered or the peer removed. Ids are never reused, so such a list gives an error and cannot reach freed memory.
 */
class Regions
{
  public:
    explicit Regions(Context &context) : context(context)
    {
    }

    /* Registrations of one range share one counted region, since NIXL refuses two keys for one range. */
    RegionId add_local(Range range);
    /* With the last registration it returns the region, which the caller must revoke. Before that, null. */
    std::shared_ptr<LocalRegion> remove_local(RegionId id);
    std::shared_ptr<LocalRegion> local(RegionId id);

    RegionId add_remote(std::shared_ptr<Peer> owner, Range range, std::string key);
    void remove_remote(RegionId id);
    std::shared_ptr<RemoteRegion> remote(RegionId id);

  private:
    Context &context;
    std::mutex mutex;
    uintptr_t last_id = 0;
    std::map<std::pair<uintptr_t, size_t>, RegionId> by_range;
    std::unordered_map<RegionId, std::shared_ptr<LocalRegion>> locals;
    std::unordered_map<RegionId, std::shared_ptr<RemoteRegion>> remotes;
};

} // namespace mcax_nixl

#endif
