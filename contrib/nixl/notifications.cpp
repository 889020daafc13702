#include "notifications.h"

#include <algorithm>
#include <cstring>
#include <unistd.h>

namespace mcax_nixl
{

/* A message is its Sequence and then the payload. The payload of a hello is the pid, a space and the agent's name. */
constexpr uint64_t tag = 1;

/* An outbox also charges each message for its bookkeeping. */
constexpr size_t most_unsent_bytes = 512 << 20, message_overhead = 64;
constexpr size_t most_queued = 1 << 18, most_queued_bytes = 128 << 20;
/* Each send that finds no credit is one of the context's `max_operations`, which all peers share. */
constexpr size_t most_in_flight = 4096;

/* ---- Sending ---- */

Outbox::Outbox(Context &context) : context(context), sending(context)
{
    reset();
}

Sequence Outbox::add(const std::string &payload)
{
    if (payload.size() > largest_notification)
        throw Error(Status::invalid, "a notification has " + std::to_string(payload.size()) +
                                         " bytes, and the limit is 64 MiB; move that much with a transfer");
    if (bytes + payload.size() > most_unsent_bytes)
        throw Error(Status::backend, "512 MiB of notifications wait for it already; it is stopped, or receives more "
                                     "slowly than this agent sends");

    const Sequence sequence = front + messages.size();
    messages.push_back(std::string(reinterpret_cast<const char *>(&sequence), sizeof sequence) + payload);
    bytes += messages.back().size() + message_overhead;
    return sequence;
}

/* A completion tells only when all of its operations have finished, so the messages go in batches. */
void Outbox::flush(mcax_peer_t peer)
{
    while (!messages.empty()) {
        if (in_flight == 0) {
            /* A send that is refused fails the completion too. */
            for (size_t count = std::min(messages.size(), most_in_flight); in_flight < count;) {
                const std::string &message = messages[in_flight++];
                if (mcax_send(context.mcax, peer, tag, message.data(), message.size(), sending) != MCAX_OK)
                    break;
            }
        }
        if (!sending.has_finished())
            return;
        context.counters.notifications_sent += in_flight - (front == hello);
        for (; in_flight > 0; in_flight--, front++) {
            bytes -= messages.front().size() + message_overhead;
            messages.pop_front();
        }
    }
}

void Outbox::reset()
{
    messages.clear();
    in_flight = bytes = 0;
    front = hello;
    add(std::to_string(getpid()) + " " + context.agent);
}

/* ---- Receiving ---- */

/* mcax calls both callbacks only inside mcax_progress, one at a time, and reports a loss after the last message. */
Inbox::Inbox(Context &context) : context(context)
{
    auto on_message = [](void *self, const mcax_message_t *message, const void *data) {
        auto *inbox = static_cast<Inbox *>(self);
        try {
            inbox->receive(message->from, static_cast<const char *>(data), message->size);
        } catch (const std::exception &error) { /* the stream has a gap now, so its sender has to learn of that */
            log_failure("cannot receive a notification, and so disconnects its sender", nullptr, error.what());
            mcax_disconnect(inbox->context.mcax, message->from);
        }
    };
    auto on_peer_lost = [](void *self, mcax_peer_t peer) {
        auto *inbox = static_cast<Inbox *>(self);
        std::lock_guard lock(inbox->mutex);
        inbox->streams.erase(peer);
    };
    require(mcax_on_message(context.mcax, tag, on_message, this));
    require(mcax_on_peer_lost(context.mcax, on_peer_lost, this));
}

void Inbox::receive(mcax_peer_t from, const char *message, size_t size)
{
    Sequence sequence;
    if (!message || size < sizeof sequence)
        throw Error(Status::invalid, "the message is not from the plugin");
    memcpy(&sequence, message, sizeof sequence);
    std::string payload(message + sizeof sequence, message + size);
    if (sequence == hello)
        context.note_transport(mcax_peer_transport(context.mcax, from));

    std::lock_guard lock(mutex);
    Stream &stream = streams[from];
    if (sequence != stream.next) {
        stream.early.emplace(sequence, std::move(payload));
        return;
    }
    deliver(stream, std::move(payload));
    while (auto overtaker = stream.early.extract(stream.next))
        deliver(stream, std::move(overtaker.mapped()));
}

void Inbox::deliver(Stream &stream, std::string payload)
{
    if (stream.next++ == hello) {
        const size_t space = payload.find(' ');
        stream.pid = payload.substr(0, space);
        stream.agent = payload.substr(space + 1);
        return;
    }

    auto size_of = [](const Notifications::value_type &entry) { return entry.first.size() + entry.second.size(); };
    queued_bytes += size_of(queue.emplace_back(stream.agent, std::move(payload)));
    context.counters.notifications_received++;
    for (; is_overfull() && !is_being_collected(); queue.pop_front()) {
        queued_bytes -= size_of(queue.front());
        if (context.counters.notifications_dropped++ == 0)
            log_warning("agent " + quoted(context.agent) + " does not collect its notifications, so the oldest are " +
                        "being dropped; the newest " + std::to_string(most_queued) + " are kept, within 128 MiB. " +
                        "That is harmless for a program that does not use them, such as Ray");
    }
}

bool Inbox::is_overfull() const
{
    return queue.size() > most_queued || queued_bytes > most_queued_bytes;
}

bool Inbox::is_being_collected() const
{
    return Clock::now() < collected_until;
}

bool Inbox::has_room()
{
    std::lock_guard lock(mutex);
    return !is_overfull() || !is_being_collected();
}

void Inbox::drain()
{
    /* Each round takes what one poll brings. The bound lets the caller go even while senders keep up. */
    constexpr int most_rounds = 1024;
    for (int round = 0; round < most_rounds && has_room() && mcax_progress(context.mcax, 0) == MCAX_OK; round++)
        continue;
}

void Inbox::collect(Notifications &notifications)
{
    std::unique_lock lock(mutex);
    collected_until = Clock::now() + std::chrono::milliseconds(patience_ms);
    lock.unlock();
    drain();
    lock.lock();
    notifications.insert(notifications.end(), make_move_iterator(queue.begin()), make_move_iterator(queue.end()));
    queue.clear();
    queued_bytes = 0;
}

/* mcax calls a peer "(pid 12)" where it can see the process, and "(peer 3 at HOST)" where it cannot. */
std::string Inbox::agents_in(const std::string &error)
{
    std::string agents;
    std::lock_guard lock(mutex);
    for (const auto &[peer, stream] : streams)
        if (error.find("(pid " + stream.pid + ")") != std::string::npos ||
            error.find("(peer " + std::to_string(peer) + " at ") != std::string::npos)
            agents.append(agents.empty() ? "" : " or ").append(quoted(stream.agent));
    return agents;
}

} // namespace mcax_nixl
