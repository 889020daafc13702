/* An engine's operations, which NIXL's calls map onto. */
#include "engine.h"

namespace mcax_nixl
{

using namespace std::chrono_literals;

/* ---- Start and end ---- */

Engine::Engine(const InitParameters &init)
    : context(init), info(ConnectionInfo::of(context.mcax)), receive_queue(context), peers(context), regions(context),
      requests(context, regions), progress_thread(context, receive_queue, peers, requests)
{
    peers.load(context.agent, info);
    progress_thread.start();
}

void Engine::flush()
{
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(peer_wait_ms);
    while (!peers.with_unsent_notifications().empty() && Clock::now() < deadline)
        std::this_thread::sleep_for(1ms);
    for (const auto &[name, count] : peers.with_unsent_notifications())
        log_warning("giving up on " + std::to_string(count) + " notifications for agent " + quoted(name) +
                    ", which has not taken them in 5 s; is it stopped?");
    context.write_counters();
}

bool Engine::shut_down()
{
    requests.abort_all();
    flush();
    progress_thread.stop();

    if (mcax_shutdown(context.mcax, peer_wait_ms) == MCAX_OK)
        return true;
    log_failure("cannot shut an engine down, and so leaks it", nullptr,
                "a peer has not confirmed the close in 5 s; is it stopped?");
    return false;
}

/* ---- Local memory ---- */

RegionId Engine::register_memory(const Registration &memory, MemoryKind kind)
{
    if (kind == MemoryKind::vram)
        context.require_accelerator();
    else if (kind != MemoryKind::dram)
        throw Error(Status::unsupported, "mcax moves only DRAM and VRAM");
    context.warn_of_second_ucx();
    const RegionId id = regions.add_local({memory.address, memory.size});
    context.wakeup.record_change();
    return id;
}

/*
 * NIXL ignores the result, and the program frees the memory next, so this waits without limit. After 5 s it logs the
 * initiator that has not confirmed the revocation, which mcax's error message names before its first ';'.
 */
void Engine::deregister(RegionId id)
{
    const std::shared_ptr<LocalRegion> local = regions.remove_local(id);
    if (!local)
        return;
    requests.stop_users_of(*local);
    if (mcax_deregister(local->region, peer_wait_ms) == MCAX_TIMEOUT) {
        const std::string cause = mcax_last_error(), initiator = cause.substr(0, cause.find(';'));
        const std::string agent = receive_queue.agent_of(mcax_last_error_peer());
        log_warning("deregistering memory has waited 5 s" + (agent.empty() ? "" : " for agent " + quoted(agent)) +
                    ": " + initiator + "; is it stopped?");
        mcax_deregister(local->region, MCAX_FOREVER);
    }
    context.wakeup.record_change();
}

std::string Engine::public_data(RegionId id)
{
    const std::shared_ptr<LocalRegion> local = regions.local(id);
    return info.pack_key(local->key, local->range.address, local->range.size);
}

std::string Engine::connection_info() const
{
    return info.format();
}

/* ---- Peers and their memory ---- */

void Engine::load_peer(const std::string &name, const std::string &blob)
{
    peers.load(name, ConnectionInfo::parse(blob));
    context.wakeup.record_change();
}

void Engine::connect(const std::string &name)
{
    peers.find(name)->dial();
}

void Engine::forget_peer(const std::string &name)
{
    if (name != context.agent)
        peers.forget(name);
    context.wakeup.record_change();
}

RegionId Engine::load_remote_region(const Registration &memory, const std::string &owner)
{
    std::shared_ptr<Peer> peer = peers.find(owner);
    std::string key = peer->info.unpack_key(memory);
    return regions.add_remote(std::move(peer), {memory.address, memory.size}, std::move(key));
}

RegionId Engine::load_local_region(RegionId id)
{
    const std::shared_ptr<LocalRegion> local = regions.local(id);
    return regions.add_remote(peers.find(context.agent), local->range, local->key);
}

void Engine::unload_region(RegionId remote)
{
    regions.remove_remote(remote);
    context.wakeup.record_change();
}

/* ---- Transfers ---- */

Handle *Engine::prepare(Direction direction, const DescriptorList &local, const DescriptorList &remote,
                        const std::string &peer)
{
    return new Handle{std::make_shared<Request>(requests, direction, local, remote, peers.find(peer))};
}

/*
 * On remote_disconnect, NIXL drops the agent that has the peer's name now. If that is a restarted agent, and not the
 * one that this request lost, report another error.
 */
Status Engine::status_for_nixl(const Request &request, Status status)
{
    return status == Status::remote_disconnect && peers.is_replaced(*request.peer) ? Status::backend : status;
}

Status Engine::post(Handle &handle, const TransferOptions *options)
{
    const Status status = handle.request->post(options && options->has_notification ? &options->notification : nullptr);
    if (status == Status::in_progress)
        context.wakeup.wake(handle.request->is_long ? Reason::urgent : Reason::posted);
    else
        context.wakeup.record_call();
    return status_for_nixl(*handle.request, status);
}

Status Engine::check(Handle &handle)
{
    return status_for_nixl(*handle.request, handle.request->check());
}

void Engine::release(Handle *handle)
{
    if (handle)
        handle->request->abort();
    delete handle;
    context.wakeup.record_change();
}

/* ---- Notifications ---- */

void Engine::notify(const std::string &name, const std::string &payload)
{
    const std::shared_ptr<Peer> peer = peers.find(name);
    context.wakeup.record_call();
    try {
        peer->notify(payload);
    } catch (const Error &) {
        /* Only a failed transfer makes NIXL load the peer afresh, so the next notification needs a new connection. */
        if (peer->is_lost())
            peers.renew(*peer);
        throw;
    }
}

void Engine::collect(Notifications &notifications)
{
    receive_queue.collect(notifications);
}

} // namespace mcax_nixl
