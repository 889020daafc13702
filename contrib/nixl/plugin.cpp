/* What NIXL calls: the two entry points, and a backend that forwards to an Engine and lets no exception out. */
#include "builds.h"
#include "engine.h"

#include <cstdlib>
#include <pthread.h>

namespace mcax_nixl
{
namespace
{

/* ---- The process ---- */

/* The engines that are alive. It is never destroyed, since programs exit with engines running. */
struct Process {
    std::mutex mutex;
    std::set<Engine *> engines;
};

/* A forked child gets a new one. Its parent's engines have no threads there, and their mutexes may be held. */
std::atomic<Process *> this_process;

void start_process() noexcept
{
    this_process = new (std::nothrow) Process;
}

/* ---- The boundary ---- */

/* `call` returns a Status or nothing. A failure is logged as "ACTION agent 'PEER': CAUSE", since NIXL drops causes. */
template <typename Call> Status guarded(const char *action, const std::string *peer, Call call) noexcept
{
    try {
        if constexpr (std::is_void_v<decltype(call())>)
            return call(), Status::success;
        else
            return call();
    } catch (const Error &error) {
        log_failure(action, peer, error.what());
        return error.status;
    } catch (const std::exception &error) {
        log_failure(action, peer, error.what());
        return Status::backend;
    }
}

std::vector<MemoryKind> supported_memory()
{
    return {MemoryKind::dram, MemoryKind::vram};
}

class McaxBackend final : public Backend
{
  public:
    explicit McaxBackend(const InitParameters &init) : Backend(init), process(this_process)
    {
        if (!process)
            throw std::bad_alloc();
        std::lock_guard lock(process->mutex);
        own_engine = new Engine(init);
        process->engines.insert(own_engine);
    }

    ~McaxBackend() override
    {
        if (is_inherited())
            return;
        guarded("cannot close the backend", nullptr, [&] {
            std::unique_lock lock(process->mutex);
            process->engines.erase(own_engine);
            lock.unlock();
            if (own_engine->shut_down())
                delete own_engine;
        });
    }

    bool supports_remote() const override
    {
        return true;
    }

    bool supports_local() const override
    {
        return true;
    }

    bool supports_notifications() const override
    {
        return true;
    }

    std::vector<MemoryKind> memory_kinds() const override
    {
        return supported_memory();
    }

    Status register_memory(const Registration &memory, const MemoryKind &kind, RegionId &local) override
    {
        return guarded("cannot register memory", nullptr, [&] { local = engine().register_memory(memory, kind); });
    }

    Status deregister_memory(RegionId local) override
    {
        return clean_up("cannot deregister memory", [&] { engine().deregister(local); });
    }

    Status connect(const std::string &peer) override
    {
        return guarded("cannot connect to", &peer, [&] { engine().connect(peer); });
    }

    Status disconnect(const std::string &peer) override
    {
        return clean_up("cannot remove an agent", [&] { engine().forget_peer(peer); });
    }

    Status unload_region(RegionId remote) override
    {
        return clean_up("cannot remove metadata", [&] { engine().unload_region(remote); });
    }

    Status prepare(const Direction &direction, const DescriptorList &local, const DescriptorList &remote,
                   const std::string &peer, Handle *&handle, const TransferOptions *) override
    {
        return guarded("cannot prepare a transfer with", &peer,
                       [&] { handle = engine().prepare(direction, local, remote, peer); });
    }

    Status post(const Direction &, const DescriptorList &, const DescriptorList &, const std::string &peer,
                Handle *&handle, const TransferOptions *options) override
    {
        return guarded("cannot post a transfer with", &peer, [&] { return engine().post(*handle, options); });
    }

    Status check(Handle *handle) override
    {
        return guarded("cannot check a transfer", nullptr, [&] { return engine().check(*handle); });
    }

    Status release(Handle *handle) override
    {
        return clean_up("cannot release a transfer", [&] { engine().release(handle); });
    }

    Status prepare_remote_view() override
    {
        return Status::unsupported;
    }

    Status prepare_local_view() override
    {
        return Status::unsupported;
    }

    void release_view() override
    {
    }

    Status get_public_data(RegionId local, std::string &data) override
    {
        return guarded("cannot describe memory", nullptr, [&] { data = engine().public_data(local); });
    }

    Status get_connection_info(std::string &info) override
    {
        return guarded("cannot describe the agent", nullptr, [&] { info = engine().connection_info(); });
    }

    Status load_connection_info(const std::string &peer, const std::string &info) override
    {
        return guarded("cannot add", &peer, [&] { engine().load_peer(peer, info); });
    }

    Status load_remote_region(const Registration &memory, const MemoryKind &, const std::string &peer,
                              RegionId &remote) override
    {
        return guarded("cannot add the memory of", &peer, [&] { remote = engine().load_remote_region(memory, peer); });
    }

    Status load_local_region(RegionId local, RegionId &remote) override
    {
        return guarded("cannot register memory", nullptr, [&] { remote = engine().load_local_region(local); });
    }

    Status get_notifications(Notifications &notifications) override
    {
        return guarded("cannot collect notifications", nullptr, [&] { engine().collect(notifications); });
    }

    Status notify(const std::string &peer, const std::string &payload) override
    {
        return guarded("cannot notify", &peer, [&] { engine().notify(peer, payload); });
    }

    Status query_memory() override
    {
        return Status::unsupported;
    }

    Status estimate_cost() override
    {
        return Status::unsupported;
    }

    bool supports_trace_context() const override
    {
        return false;
    }

  private:
    bool is_inherited() const
    {
        return process != this_process.load(std::memory_order_relaxed);
    }

    Engine &engine() const
    {
        if (is_inherited())
            throw Error(Status::not_allowed,
                        "the agent belongs to the parent of this process; make one after the fork");
        return *own_engine;
    }

    /* A forked child that exits tears its copy of the agent down, which must leave the parent's engine alone. */
    template <typename Call> Status clean_up(const char *action, Call call) const
    {
        return is_inherited() ? Status::success : guarded(action, nullptr, call);
    }

    Process *const process;
    Engine *own_engine; /* leaked where a peer or a forked child could still touch it */
};

/* ---- The plugin ---- */

Backend *create(const InitParameters *init)
{
    Backend *backend = nullptr;
    guarded("cannot create the backend", nullptr, [&] {
        if (init->type != "MCAX")
            log_info("mcax is standing in for the backend " + init->type + " of agent " + quoted(init->agent) +
                     ", and ignores that backend's parameters");
        backend = new McaxBackend(*init);
    });
    return backend;
}

/* For the engines that the program has not destroyed. */
void at_exit()
{
    Process *process = this_process;
    if (!process)
        return;
    guarded("cannot finish at exit", nullptr, [&] {
        std::lock_guard lock(process->mutex);
        for (Engine *engine : process->engines)
            engine->flush();
    });
}

/* It is linked so that it is never unloaded, so these run once, and their functions stay. */
__attribute__((constructor)) void on_load()
{
    start_process();
    pthread_atfork(nullptr, nullptr, start_process);
    atexit(at_exit);
}

/* Versions 1 and 3 agree on every offset that abi.h declares. */
const Plugin *plugin_for(int api_version)
{
    static const Plugin plugin = {
        api_version,           create,       [](Backend *backend) { delete backend; },
        [] { return "MCAX"; }, mcax_version, [] { return Parameters(); },
        supported_memory,
    };
    return &plugin;
}

} // namespace
} // namespace mcax_nixl

#define EXPORTED extern "C" __attribute__((visibility("default")))

/* Null refuses the plugin before NIXL has touched anything whose layout could differ. */
EXPORTED const mcax_nixl::Plugin *nixl_plugin_init()
{
    using namespace mcax_nixl;
    const void *caller = __builtin_return_address(0);
    const Plugin *plugin = nullptr;
    guarded("refusing to load the plugin", nullptr, [&] { plugin = plugin_for(require_known_build(caller)); });
    return plugin;
}

/* NIXL may call this while engines are alive, so there is nothing to undo. */
EXPORTED void nixl_plugin_fini()
{
}
