/* Registers local memory, attaches to peers' regions, and maps NIXL's region ids to both. */
#include "regions.h"

namespace mcax_nixl
{

/* ---- A peer's region ---- */

/* The path is empty until the attach has succeeded, and the owner has no transport once it is lost. */
static bool has_failed_to_attach(mcax_t *mcax, const mcax_remote_t *remote)
{
    return *mcax_remote_path(remote) == '\0' && !mcax_peer_transport(mcax, mcax_remote_owner(remote));
}

Remote RemoteRegion::attach(mcax_t *mcax)
{
    std::lock_guard lock(mutex);
    Remote remote = current.lock();
    if (!remote || has_failed_to_attach(mcax, remote.get())) {
        mcax_remote_t *fresh;
        require(mcax_attach_later(mcax, key.c_str(), &fresh));
        current = remote = Remote(fresh, mcax_detach);
    }
    return remote;
}

void RemoteRegion::keep_attached(const Remote &remote)
{
    std::lock_guard lock(mutex);
    if (!kept)
        current = kept = remote;
}

/* ---- The tables ---- */

template <typename Table> static auto find(Table &table, RegionId id, const char *if_missing)
{
    const auto entry = table.find(id);
    if (entry == table.end())
        throw Error(Status::not_found, if_missing);
    return entry->second;
}

static const char local_is_gone[] = "the local memory has been deregistered; register it, and prepare its list again";
static const char remote_is_gone[] = "the metadata of the remote memory has been removed; prepare its list again";

/* NIXL passes no access rights, so every region gets both. Read-only memory works as long as nobody writes to it. */
RegionId Regions::add_local(Range range)
{
    std::lock_guard lock(mutex);
    const auto known = by_range.find({range.address, range.size});
    if (known != by_range.end()) {
        locals.at(known->second)->registrations++;
        return known->second;
    }

    const auto local = std::make_shared<LocalRegion>();
    const RegionId id{++last_id};
    local->range = range;
    require(mcax_register(context.mcax, reinterpret_cast<void *>(range.address), range.size, MCAX_READ | MCAX_WRITE,
                          &local->region));
    local->key = mcax_region_key(local->region);
    locals[id] = local;
    return by_range[{range.address, range.size}] = id;
}

std::shared_ptr<LocalRegion> Regions::remove_local(RegionId id)
{
    std::lock_guard lock(mutex);
    auto local = find(locals, id, local_is_gone);
    if (--local->registrations > 0)
        return nullptr;
    locals.erase(id);
    by_range.erase({local->range.address, local->range.size});
    local->is_deregistered = true;
    return local;
}

std::shared_ptr<LocalRegion> Regions::local(RegionId id)
{
    std::lock_guard lock(mutex);
    return find(locals, id, local_is_gone);
}

RegionId Regions::add_remote(std::shared_ptr<Peer> owner, Range range, std::string key)
{
    auto remote = std::make_shared<RemoteRegion>(std::move(owner), range, std::move(key));
    std::lock_guard lock(mutex);
    const RegionId id{++last_id};
    remotes[id] = std::move(remote);
    return id;
}

void Regions::remove_remote(RegionId id)
{
    std::unique_lock lock(mutex);
    const auto removed = remotes.extract(id);
    lock.unlock(); /* `removed` may detach as it is destroyed, which need not hold up other threads */
}

std::shared_ptr<RemoteRegion> Regions::remote(RegionId id)
{
    std::lock_guard lock(mutex);
    return find(remotes, id, remote_is_gone);
}

} // namespace mcax_nixl
