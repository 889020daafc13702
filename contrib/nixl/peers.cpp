/* The state machine of one connection, and the tables of peers by name and by address. */
#include "peers.h"

#include <algorithm>

namespace mcax_nixl
{

/* ---- One peer ---- */

Peer::Peer(Context &context, std::string name, ConnectionInfo info)
    : name(std::move(name)), info(std::move(info)), context(context), connecting(context), send_queue(context)
{
    start_connecting();
}

Peer::~Peer()
{
    connecting.cancel_and_wait();
}

void Peer::start_connecting()
{
    if (state != State::unconnected)
        return;
    if (mcax_connect(context.mcax, info.address.c_str(), &id, connecting) != MCAX_OK)
        connecting.has_finished(); /* throws the refusal, and so clears it from the completion */
    state = State::connecting;
    set_busy(true);
    failure.reset();
}

void Peer::step()
{
    try {
        if (state == State::connecting && connecting.has_finished()) {
            state = State::connected;
            context.record_transport(mcax_peer_transport(context.mcax, id));
        }
        if (state == State::connected)
            send_queue.flush(id);
    } catch (const Error &error) {
        fail(error);
    }
    set_busy(state == State::connecting || (state == State::connected && !send_queue.is_empty()));

    /* If a notification leaves before any transfer, no region's path is known yet, so log the btl instead. */
    if (logged_paths.empty() && send_queue.first_unsent() > hello + 1)
        if (const char *btl = mcax_peer_transport(context.mcax, id))
            log_new_path(btl);
}

void Peer::step_if_connecting()
{
    if (state == State::connecting)
        step();
}

/*
 * The progress thread skips a peer that is not busy, and so may already have passed over the event that ends this
 * connect or send. A connect may also finish at once, with no event.
 */
void Peer::set_busy(bool is_now_busy)
{
    if (!busy.exchange(is_now_busy) && is_now_busy)
        context.wakeup.wake(Reason::work);
}

void Peer::fail(const Error &error)
{
    if (state == State::connected) {
        /* A send that failed only for want of memory leaves a gap in the channel, which ends the connection too. */
        mcax_disconnect(context.mcax, id);
        first_lost = send_queue.first_unsent();
    }
    state = state == State::connected ? State::lost : State::unconnected;
    failure.emplace(Status::remote_disconnect, error.what());
    const size_t unsent = send_queue.unsent_notifications();
    send_queue.reset();
    context.wakeup.record_change();
    if (unsent > 0)
        log_warning("dropping " + std::to_string(unsent) + " unsent notifications for agent " + quoted(name) + ": " +
                    error.what());
}

void Peer::require_no_failure() const
{
    if (failure)
        throw Error(*failure);
}

void Peer::dial()
{
    std::lock_guard lock(mutex);
    step_if_connecting();
    start_connecting();
}

bool Peer::is_lost()
{
    std::lock_guard lock(mutex);
    step_if_connecting();
    return state == State::lost || (state == State::connected && !mcax_peer_transport(context.mcax, id));
}

bool Peer::is_unconnected()
{
    std::lock_guard lock(mutex);
    return state == State::unconnected;
}

Sequence Peer::notify(const std::string &payload)
{
    std::lock_guard lock(mutex);
    start_connecting();
    require_no_failure();
    const Sequence notification = send_queue.add(payload);
    step();
    require_no_failure();
    return notification;
}

bool Peer::has_sent(Sequence notification)
{
    std::lock_guard lock(mutex);
    if (notification >= send_queue.first_unsent())
        step();
    if (notification < first_lost)
        return true;
    require_no_failure();
    return notification < send_queue.first_unsent();
}

size_t Peer::unsent_notifications()
{
    std::lock_guard lock(mutex);
    return send_queue.unsent_notifications();
}

void Peer::advance()
{
    std::lock_guard lock(mutex);
    step();
}

void Peer::log_new_path(const char *path)
{
    if (logged_paths.insert(path).second)
        log_info("agent " + quoted(context.agent) + " reaches " + quoted(name) + " by " + path);
}

/* The step sends the hello, so that the target of a finished transfer can name this agent if it has to wait for it. */
void Peer::record_path(const char *path)
{
    std::lock_guard lock(mutex);
    log_new_path(path);
    step_if_connecting();
}

/* ---- All peers ---- */

std::shared_ptr<Peer> Peers::find_or_connect(const std::string &name, const ConnectionInfo &info)
{
    const auto [first, last] = by_address.equal_range(info.address);
    auto entry = std::find_if(first, last, [](const auto &known) { return !known.second->is_lost(); });
    if (entry == last)
        entry = by_address.emplace(info.address, std::make_shared<Peer>(context, name, info));
    entry->second->dial();
    return entry->second;
}

std::shared_ptr<Peer> Peers::load(const std::string &name, const ConnectionInfo &info)
{
    std::lock_guard lock(mutex);
    return by_name[name] = find_or_connect(name, info); /* the right side comes first, so a refusal leaves no entry */
}

void Peers::renew(const Peer &lost)
{
    std::lock_guard lock(mutex);
    const auto entry = by_name.find(lost.name);
    if (entry != by_name.end() && entry->second.get() == &lost)
        entry->second = find_or_connect(lost.name, lost.info);
}

void Peers::forget(const std::string &name)
{
    std::lock_guard lock(mutex);
    by_name.erase(name);
}

std::shared_ptr<Peer> Peers::find(const std::string &name)
{
    std::lock_guard lock(mutex);
    const auto entry = by_name.find(name);
    if (entry == by_name.end())
        throw Error(Status::not_found, "its connection info has not been loaded; add its metadata first");
    return entry->second;
}

bool Peers::is_replaced(const Peer &peer)
{
    std::lock_guard lock(mutex);
    const auto entry = by_name.find(peer.name);
    return entry != by_name.end() && entry->second->info.address != peer.info.address;
}

std::vector<std::pair<std::string, size_t>> Peers::with_unsent_notifications()
{
    std::vector<std::pair<std::string, size_t>> found;
    std::lock_guard lock(mutex);
    for (const auto &[address, peer] : by_address)
        if (size_t count = peer->unsent_notifications())
            found.emplace_back(peer->name, count);
    return found;
}

bool Peers::advance()
{
    std::vector<std::shared_ptr<Peer>> busy;
    std::unique_lock lock(mutex);
    for (const auto &[address, peer] : by_address)
        if (peer->is_busy())
            busy.push_back(peer);
    lock.unlock();

    for (const auto &peer : busy)
        peer->advance();
    return std::any_of(busy.begin(), busy.end(), [](const auto &peer) { return peer->is_busy(); });
}

void Peers::sweep()
{
    std::lock_guard lock(mutex);
    for (auto entry = by_address.begin(); entry != by_address.end();) {
        const auto &peer = entry->second;
        const bool is_unusable = peer->is_lost() || (peer.use_count() == 1 && peer->is_unconnected());
        entry = is_unusable && !peer->is_busy() ? by_address.erase(entry) : std::next(entry);
    }
}

} // namespace mcax_nixl
