/* One backend of one NIXL agent: an mcax context, what has been made in it, and a progress thread. */
#ifndef MCAX_NIXL_ENGINE_H
#define MCAX_NIXL_ENGINE_H

#include "progress_thread.h"

namespace mcax_nixl
{

struct Handle {
    std::shared_ptr<Request> request;
};

/*
 * Any thread may call, and failures are thrown. Only `deregister`, `release` and `shut_down` wait for a peer, since
 * the program frees the memory next.
 */
class Engine
{
  public:
    explicit Engine(const InitParameters &init);

    /* Stops all work. If a peer does not confirm, it returns false, and the engine must be leaked, not destroyed. */
    bool shut_down();

    RegionId register_memory(const Registration &memory, MemoryKind kind);
    void deregister(RegionId local);
    std::string public_data(RegionId local);
    std::string connection_info() const;

    void load_peer(const std::string &name, const std::string &info);
    void connect(const std::string &name);
    void forget_peer(const std::string &name);
    RegionId load_remote_region(const Registration &memory, const std::string &owner);
    RegionId load_local_region(RegionId local);
    void unload_region(RegionId remote);

    Handle *prepare(Direction direction, const DescriptorList &local, const DescriptorList &remote,
                    const std::string &peer);
    Status post(Handle &handle, const TransferOptions *options);
    Status check(Handle &handle);
    void release(Handle *handle);

    void notify(const std::string &peer, const std::string &payload);
    void collect(Notifications &notifications);

    /* Before the process or the engine ends: gives accepted notifications time to leave, and writes the counters. */
    void flush();

  private:
    Status status_for_nixl(const Request &request, Status status);

    Context context;
    const ConnectionInfo info;
    ReceiveQueue receive_queue;
    Peers peers;
    Regions regions;
    Requests requests;
    ProgressThread progress_thread;
};

} // namespace mcax_nixl

#endif
