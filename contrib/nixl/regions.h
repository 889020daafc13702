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
    mcax_region_t *region = nullptr; /* only the thread that deregisters it uses this */
    std::string key;
    size_t registrations = 1; /* under the mutex of Regions */
    /* Set before the transfers that use it are stopped, so that no other starts afterwards. */
    std::atomic<bool> is_deregistered{false};
};

/*
 * A peer's region. It is attached when a request first needs it, and detached when NIXL has unloaded it and no request
 * refers to it. Attaching is lazy because Ray loads the keys of all live regions with each object, and the owner's
 * deregistration has to wait for every initiator that has attached.
 */
class RemoteRegion
{
  public:
    RemoteRegion(Context &context, std::shared_ptr<Peer> owner, Range range, std::string key);
    ~RemoteRegion();

    /* Does nothing if it is attached, or attaching. */
    void start_attaching();
    /*
     * Null while the attach is unfinished, in which case an event of mcax follows. Throws if it has failed; the next
     * call then starts another.
     */
    mcax_remote_t *attached();

    const std::shared_ptr<Peer> owner;
    const Range range;

  private:
    void start_attach_locked();

    Context &context;
    const std::string key;
    std::mutex mutex;
    std::optional<Completion> attaching;
    unsigned dials_at_start = 0;     /* owner->dials() when the attach began */
    mcax_remote_t *remote = nullptr; /* mcax writes it while `attaching` is unfinished */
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
