/* The agents whose metadata has been loaded, and the connection to each. Any thread may call, and no call waits. */
#ifndef MCAX_NIXL_PEERS_H
#define MCAX_NIXL_PEERS_H

#include "metadata.h"
#include "notifications.h"

#include <memory>
#include <optional>
#include <set>

namespace mcax_nixl
{

/*
 * One connection to another agent's engine. A connect that fails is tried again at the next use. Once an established
 * connection is lost, every use throws, and it takes a new Peer to reach that agent again.
 */
class Peer
{
  public:
    /* Starts to connect. Throws if mcax refuses the address. */
    Peer(Context &context, std::string name, ConnectionInfo info);
    /* It must not be busy, unless mcax has shut down: an unfinished send reads the send queue. */
    ~Peer();

    /* Starts to connect again if the latest attempt failed. */
    void dial();

    bool is_lost();
    /* Whether its latest connect failed. */
    bool is_unconnected();

    /* Queues a notification, and sends it if the connection is ready. */
    Sequence notify(const std::string &payload);
    /* Throws if the notification will never be sent. */
    bool has_sent(Sequence notification);
    size_t unsent_notifications();

    /* Whether a connect or a send is unfinished, so that the progress thread has to call `advance`. */
    bool is_busy() const
    {
        return busy;
    }

    void advance();

    /* To be called when bytes have gone by this path. Logs it the first time. */
    void record_path(const char *path);

    const std::string name;
    const ConnectionInfo info;

  private:
    enum class State { unconnected, connecting, connected, lost };

    /* The caller of these holds the mutex. */
    void start_connecting();
    void step();
    void step_if_connecting();
    void set_busy(bool is_now_busy);
    void fail(const Error &error);
    void require_no_failure() const;
    void log_new_path(const char *path);

    Context &context;
    std::mutex mutex;
    State state = State::unconnected;
    std::atomic<bool> busy{false};
    std::optional<Error> failure; /* why it is unconnected or lost */
    Completion connecting;
    mcax_peer_t id = MCAX_ANY_PEER;
    SendQueue send_queue;
    Sequence first_lost = hello; /* the notifications before this one left before the loss */
    std::set<std::string> logged_paths;
};

/*
 * NIXL's "disconnect" only forgets a name, and Ray calls it all the time. The other agent may still be using the
 * connection, so the connection and its Peer are kept. If the name is loaded again, its channel of notifications
 * continues.
 */
class Peers
{
  public:
    explicit Peers(Context &context) : context(context)
    {
    }

    std::shared_ptr<Peer> load(const std::string &name, const ConnectionInfo &info);
    /* Replaces a lost peer with a new connection, unless its name refers to another Peer by now. */
    void renew(const Peer &lost);
    void forget(const std::string &name);
    /* Throws if the name is not loaded. */
    std::shared_ptr<Peer> find(const std::string &name);
    /* Whether the peer's name now stands for another engine, as after the agent has restarted. */
    bool is_replaced(const Peer &peer);

    /* The name of each peer that has unsent notifications, and their number. */
    std::vector<std::pair<std::string, size_t>> with_unsent_notifications();

    /* For the progress thread. Returns whether any peer is still busy. */
    bool advance();
    /* For the progress thread. Lets go of the peers that can never be used again. */
    void sweep();

  private:
    /* The caller holds the mutex. */
    std::shared_ptr<Peer> find_or_connect(const std::string &name, const ConnectionInfo &info);

    Context &context;
    std::mutex mutex; /* taken before any Peer's */
    std::unordered_map<std::string, std::shared_ptr<Peer>> by_name;
    /* Holds every peer that is busy or connected, and at most one for each address that is not lost. */
    std::unordered_multimap<std::string, std::shared_ptr<Peer>> by_address;
};

} // namespace mcax_nixl

#endif
