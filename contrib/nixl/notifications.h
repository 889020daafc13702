/*
 * Notifications travel as mcax messages. Those in one direction of one connection form a channel. A channel's first
 * message is a hello, which names the sending agent, since the receiver may never have loaded that agent's metadata.
 *
 * mcax keeps only the messages of one thread in order, and both the program's threads and the progress thread send
 * here. So each message carries its sequence number in the channel, and the receiver restores that order.
 */
#ifndef MCAX_NIXL_NOTIFICATIONS_H
#define MCAX_NIXL_NOTIFICATIONS_H

#include "context.h"

#include <deque>
#include <optional>

namespace mcax_nixl
{

/* A message's number in its channel. */
using Sequence = uint64_t;
constexpr Sequence hello = 0;

constexpr size_t largest_notification = 64 << 20;
constexpr size_t largest_message = sizeof(Sequence) + largest_notification;

/* The notifications that are still to be sent to one peer. No call waits. The Peer's mutex guards it. */
class SendQueue
{
  public:
    explicit SendQueue(Context &context);

    /* Copies the payload. Throws if it is too large, or if the peer has left too much unreceived. */
    Sequence add(const std::string &payload);
    /* Sends what it can. Throws if the connection has failed, and nothing is being sent any more. */
    void flush(mcax_peer_t peer);
    /* After a failure: drops every message, and starts a new channel. */
    void reset();

    /* mcax has completed the sends of the messages before this one. */
    Sequence first_unsent() const
    {
        return front;
    }

    size_t unsent_notifications() const
    {
        return messages.size() - (front == hello);
    }

    bool is_empty() const
    {
        return messages.empty();
    }

  private:
    Context &context;
    Completion sending;
    std::deque<std::string> messages; /* mcax reads the first `in_flight` of them, which a deque never moves */
    size_t in_flight = 0, bytes = 0;
    Sequence front = hello; /* the number of messages.front() */
};

/*
 * The notifications that have arrived from all peers, in a bounded queue. Any thread may use it. While the program
 * keeps collecting, a full queue accepts no more, which holds back the senders. Once the program has not collected for
 * `peer_wait_ms`, the oldest are dropped instead.
 */
class ReceiveQueue
{
  public:
    explicit ReceiveQueue(Context &context);

    /*
     * Moves what mcax has received into the queue, which gives the senders their credit back. It never waits. No event
     * announces the messages that it leaves behind, so it returns when to call it again for those, or `never`.
     */
    Clock::time_point drain();
    /* Drains, and then empties the queue into `notifications`. */
    void collect(Notifications &notifications);
    /* The name of the agent that is this peer, or "" if it has not sent its hello. */
    std::string agent_of(mcax_peer_t peer);

  private:
    struct Channel {
        std::string agent;
        Sequence next = 0;
        std::map<Sequence, std::string> out_of_order; /* payloads that overtook message `next` */
    };

    void receive(mcax_peer_t from, const char *message, size_t size);
    /* If the queue accepts no more, the time at which it may start to drop notifications instead. */
    std::optional<Clock::time_point> full_until();

    /* The caller of these holds the mutex. */
    void deliver(Channel &channel, std::string payload);
    bool is_overfull() const;
    bool is_being_collected() const;

    Context &context;
    std::mutex mutex;
    std::unordered_map<mcax_peer_t, Channel> channels;
    std::deque<Notifications::value_type> queue;
    size_t queued_bytes = 0;
    Clock::time_point collected_until;
};

} // namespace mcax_nixl

#endif
