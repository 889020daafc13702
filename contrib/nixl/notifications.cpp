/* The send and receive queues of notifications. notifications.h describes the protocol. */
#include "notifications.h"

#include <algorithm>
#include <cstring>

namespace mcax_nixl
{

/* A message is its Sequence and then the payload. The payload of a hello is the agent's name. */
constexpr uint64_t tag = 1;

/* A send queue counts `message_overhead` bytes of bookkeeping for each message against its limit. */
constexpr size_t max_unsent_bytes = 512 << 20, message_overhead = 64;
constexpr size_t max_queued = 1 << 18, max_queued_bytes = 128 << 20;
/* Each send that has to wait for flow-control credit counts against `max_operations`, which all peers share. */
constexpr size_t max_in_flight = 4096;

/* ---- Sending ---- */

SendQueue::SendQueue(Context &context) : context(context), sending(context)
{
    reset();
}

Sequence SendQueue::add(const std::string &payload)
{
    if (payload.size() > largest_notification)
        throw Error(Status::invalid, "a notification has " + std::to_string(payload.size()) +
                                         " bytes, and the limit is 64 MiB; move that much with a transfer");
    if (bytes + payload.size() > max_unsent_bytes)
        throw Error(Status::backend, "512 MiB of notifications wait for it already; it is stopped, or receives more "
                                     "slowly than this agent sends");

    const Sequence sequence = front + messages.size();
    messages.push_back(std::string(reinterpret_cast<const char *>(&sequence), sizeof sequence) + payload);
    bytes += messages.back().size() + message_overhead;
    return sequence;
}

/* A completion tells only when all of its operations have finished, so the messages go in batches. */
void SendQueue::flush(mcax_peer_t peer)
{
    while (!messages.empty()) {
        if (in_flight == 0) {
            /* A send that is refused fails the completion too. */
            for (size_t count = std::min(messages.size(), max_in_flight); in_flight < count;) {
                const std::string &message = messages[in_flight++];
                if (mcax_send(context.mcax, peer, tag, message.data(), message.size(), sending) != MCAX_OK)
                    break;
            }
        }
        if (!sending.has_finished())
            return;
        context.counters.notifications_sent += in_flight - (front == hello);
        context.wakeup.record_change();
        for (; in_flight > 0; in_flight--, front++) {
            bytes -= messages.front().size() + message_overhead;
            messages.pop_front();
        }
    }
}

void SendQueue::reset()
{
    messages.clear();
    in_flight = bytes = 0;
    front = hello;
    add(context.agent);
}

/* ---- Receiving ---- */

/* mcax calls both callbacks only inside mcax_progress, one at a time, and reports a loss after the last message. */
ReceiveQueue::ReceiveQueue(Context &context) : context(context)
{
    auto on_message = [](void *self, const mcax_message_t *message, const void *data) {
        auto *receive_queue = static_cast<ReceiveQueue *>(self);
        try {
            receive_queue->receive(message->from, static_cast<const char *>(data), message->size);
        } catch (const std::exception &error) { /* the channel has a gap now, so disconnect to make its sender fail */
            log_failure("cannot receive a notification, and so disconnects its sender", nullptr, error.what());
            mcax_disconnect(receive_queue->context.mcax, message->from);
        }
    };
    auto on_peer_lost = [](void *self, mcax_peer_t peer) {
        auto *receive_queue = static_cast<ReceiveQueue *>(self);
        std::lock_guard lock(receive_queue->mutex);
        receive_queue->channels.erase(peer);
    };
    require(mcax_on_message(context.mcax, tag, on_message, this));
    require(mcax_on_peer_lost(context.mcax, on_peer_lost, this));
}

void ReceiveQueue::receive(mcax_peer_t from, const char *message, size_t size)
{
    Sequence sequence;
    if (!message || size < sizeof sequence)
        throw Error(Status::invalid, "the message is not from the plugin");
    memcpy(&sequence, message, sizeof sequence);
    std::string payload(message + sizeof sequence, message + size);
    if (sequence == hello)
        context.record_transport(mcax_peer_transport(context.mcax, from));

    std::lock_guard lock(mutex);
    Channel &channel = channels[from];
    if (sequence != channel.next) {
        channel.out_of_order.emplace(sequence, std::move(payload));
        return;
    }
    deliver(channel, std::move(payload));
    while (auto successor = channel.out_of_order.extract(channel.next))
        deliver(channel, std::move(successor.mapped()));
}

void ReceiveQueue::deliver(Channel &channel, std::string payload)
{
    if (channel.next++ == hello) {
        channel.agent = std::move(payload);
        return;
    }

    auto size_of = [](const Notifications::value_type &entry) { return entry.first.size() + entry.second.size(); };
    queued_bytes += size_of(queue.emplace_back(channel.agent, std::move(payload)));
    context.counters.notifications_received++;
    for (; is_overfull() && !is_being_collected(); queue.pop_front()) {
        queued_bytes -= size_of(queue.front());
        if (context.counters.notifications_dropped++ == 0)
            log_warning("agent " + quoted(context.agent) + " does not collect its notifications, so the oldest are " +
                        "being dropped; the newest " + std::to_string(max_queued) + " are kept, within 128 MiB. " +
                        "That is harmless for a program that does not use them, such as Ray");
    }
    context.wakeup.record_change();
}

bool ReceiveQueue::is_overfull() const
{
    return queue.size() > max_queued || queued_bytes > max_queued_bytes;
}

bool ReceiveQueue::is_being_collected() const
{
    return Clock::now() < collected_until;
}

std::optional<Clock::time_point> ReceiveQueue::full_until()
{
    std::lock_guard lock(mutex);
    return is_overfull() && is_being_collected() ? std::optional(collected_until) : std::nullopt;
}

/* mcax_progress also finds nothing while another thread runs the callbacks. That thread then goes another round. */
Clock::time_point ReceiveQueue::drain()
{
    /* Each round receives what one poll finds. The bound lets the caller return even if senders never pause. */
    constexpr int max_rounds = 1024;
    for (int round = 0; round < max_rounds; round++) {
        if (const auto until = full_until())
            return *until;
        if (mcax_progress(context.mcax, 0) != MCAX_OK)
            return never;
    }
    return Clock::now();
}

void ReceiveQueue::collect(Notifications &notifications)
{
    std::unique_lock lock(mutex);
    collected_until = Clock::now() + std::chrono::milliseconds(peer_wait_ms);
    lock.unlock();
    const bool has_left_some = drain() != never;
    lock.lock();
    const bool was_full = is_overfull();
    notifications.insert(notifications.end(), make_move_iterator(queue.begin()), make_move_iterator(queue.end()));
    queue.clear();
    queued_bytes = 0;
    lock.unlock();
    if (has_left_some || was_full) /* the progress thread receives the rest, now that there is room */
        context.wakeup.wake(Reason::work);
}

std::string ReceiveQueue::agent_of(mcax_peer_t peer)
{
    std::lock_guard lock(mutex);
    const auto channel = channels.find(peer);
    return channel == channels.end() ? "" : channel->second.agent;
}

} // namespace mcax_nixl
