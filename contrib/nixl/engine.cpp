/* An engine's operations, which NIXL's calls map onto, and the plugin's progress thread. */
#include "engine.h"

#include <csignal>

namespace mcax_nixl
{

using namespace std::chrono_literals;

/* ---- The progress thread ---- */

/*
 * The plugin has a progress thread of its own, apart from the one inside mcax. It does the work that NIXL's calls must
 * not wait for: it finishes connects, starts the transfers that are long or whose attach ended late, sends the
 * notifications of transfers that nobody checks, and receives those that nobody collects.
 *
 * It sleeps on a timer, not in an mcax wait. Peers ask a target that has a thread waiting inside mcax to copy their
 * large reads for them, in packets, which is slower than their own copy.
 */
constexpr std::chrono::milliseconds busy_tick = 1ms, idle_tick = 20ms, housekeeping_interval = 1s;

void Engine::run_progress_thread()
{
    pthread_setname_np(pthread_self(), "mcax-nixl");
    Clock::time_point next_drain, next_housekeeping;
    for (;;) {
        const Clock::time_point now = Clock::now();
        bool is_needed = false;
        try {
            is_needed = peers.advance();
            is_needed |= requests.advance(busy_tick.count());
            if (now >= next_drain) {
                next_drain = now + idle_tick;
                receive_queue.drain();
            }
            if (now >= next_housekeeping) {
                next_housekeeping = now + housekeeping_interval;
                peers.sweep();
                write_counters(); /* servers often end by a signal or by _exit */
            }
        } catch (const std::exception &error) {
            log_failure("cannot advance unfinished work, and will try again", nullptr, error.what());
        }

        std::unique_lock lock(mutex);
        is_idle = !std::exchange(has_work, false) && !is_needed;
        wakeup.wait_until(lock, now + (is_idle ? idle_tick : busy_tick), [&] { return must_stop || is_wake_pending; });
        is_idle = is_wake_pending = false;
        if (must_stop)
            return;
    }
}

/* Signals the thread only in its idle sleep, unless `at_once`. Otherwise its next busy tick is soon enough. */
void Engine::wake_progress_thread(bool at_once)
{
    std::lock_guard lock(mutex);
    has_work = true;
    if ((at_once || is_idle) && !std::exchange(is_wake_pending, true))
        wakeup.notify_one();
}

/* The program's signals are for its own threads. Faults stay deliverable, so that its handlers still see them. */
template <typename Body> static std::thread start_without_signals(Body body)
{
    struct Mask {
        Mask()
        {
            sigset_t blocked;
            sigfillset(&blocked);
            sigdelset(&blocked, SIGBUS);
            sigdelset(&blocked, SIGSEGV);
            pthread_sigmask(SIG_SETMASK, &blocked, &before);
        }

        ~Mask()
        {
            pthread_sigmask(SIG_SETMASK, &before, nullptr);
        }

        sigset_t before;
    } mask;
    return std::thread(body);
}

/* ---- Start and end ---- */

Engine::Engine(const InitParameters &init)
    : context(init), info(ConnectionInfo::of(context.mcax)), receive_queue(context), peers(context), regions(context),
      requests(context, regions)
{
    peers.load(context.agent, info);
    thread = start_without_signals([this] { run_progress_thread(); });
}

void Engine::flush()
{
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(peer_wait_ms);
    while (!peers.with_unsent_notifications().empty() && Clock::now() < deadline)
        std::this_thread::sleep_for(busy_tick);
    for (const auto &[name, count] : peers.with_unsent_notifications())
        log_warning("giving up on " + std::to_string(count) + " notifications for agent " + quoted(name) +
                    ", which has not taken them in 5 s; is it stopped?");
    write_counters();
}

bool Engine::shut_down()
{
    requests.abort_all();
    flush();
    {
        std::lock_guard lock(mutex);
        must_stop = true;
        wakeup.notify_one();
    }
    thread.join();

    if (mcax_shutdown(context.mcax, peer_wait_ms) == MCAX_OK)
        return true;
    log_failure("cannot shut an engine down, and so leaks it", nullptr,
                "a peer has not confirmed the close in 5 s; is it stopped?");
    return false;
}

void Engine::write_counters()
{
    context.counters.write(context.agent, context.mcax);
}

/* ---- Local memory ---- */

RegionId Engine::register_memory(const Registration &memory, MemoryKind kind)
{
    if (kind == MemoryKind::vram)
        context.require_accelerator();
    else if (kind != MemoryKind::dram)
        throw Error(Status::unsupported, "mcax moves only DRAM and VRAM");
    context.warn_of_second_ucx();
    return regions.add_local({memory.address, memory.size});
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
    if (mcax_deregister(local->region, peer_wait_ms) != MCAX_TIMEOUT)
        return;

    const std::string cause = mcax_last_error(), initiator = cause.substr(0, cause.find(';'));
    const std::string agents = receive_queue.agents_in(cause);
    log_warning("deregistering memory has waited 5 s" + (agents.empty() ? "" : " for agent " + agents) + ": " +
                initiator + "; is it stopped?");
    mcax_deregister(local->region, MCAX_FOREVER);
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
    if (peers.load(name, ConnectionInfo::parse(blob))->is_busy())
        wake_progress_thread();
}

void Engine::connect(const std::string &name)
{
    peers.find(name)->dial();
    wake_progress_thread();
}

void Engine::forget_peer(const std::string &name)
{
    if (name != context.agent)
        peers.forget(name);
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
        wake_progress_thread(handle.request->is_long);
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
}

/* ---- Notifications ---- */

void Engine::notify(const std::string &name, const std::string &payload)
{
    const std::shared_ptr<Peer> peer = peers.find(name);
    try {
        peer->notify(payload);
    } catch (const Error &) {
        /* Only a failed transfer makes NIXL load the peer afresh, so the next notification needs a new connection. */
        if (peer->is_lost())
            peers.renew(*peer);
        wake_progress_thread();
        throw;
    }
    if (peer->is_busy())
        wake_progress_thread();
}

void Engine::collect(Notifications &notifications)
{
    receive_queue.collect(notifications);
}

} // namespace mcax_nixl
