/*
 * NIXL's binary interface for backends, from release 1.0 to 1.6. NIXL's wheels carry no headers, so it is declared
 * here. Only the offsets of the members and the order of the virtual functions matter; the names are ours.
 *
 * Strings, vectors and maps cross the boundary, so both sides must use GCC's libstdc++ with the C++11 string ABI.
 * NIXL's own version check does not tell all layouts apart, so builds.h decides whether a libnixl may load the plugin.
 */
#ifndef MCAX_NIXL_ABI_H
#define MCAX_NIXL_ABI_H

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#if !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "NIXL's interface needs GCC's libstdc++, with the C++11 string ABI and without debug containers"
#endif

namespace mcax_nixl
{

enum class Status : int {
    in_progress = 1,
    success = 0,
    invalid = -2,
    backend = -3,
    not_found = -4,
    mismatch = -5,
    not_allowed = -6,
    unsupported = -9,
    remote_disconnect = -10, /* from a transfer, it makes NIXL drop all that it knows of the peer */
    cancelled = -11,
};

enum class MemoryKind : int { dram = 0, vram = 1 };
enum class Direction : int { read = 0, write = 1 };

/* What a backend gives NIXL for a local or remote registration. NIXL stores it in a pointer that it never follows. */
enum class RegionId : uintptr_t { none = 0 };

/* Likewise for a transfer request. */
struct Handle;

using Parameters = std::unordered_map<std::string, std::string>;
/* Each is the sending agent's name and a payload. */
using Notifications = std::vector<std::pair<std::string, std::string>>;

struct InitParameters {
    std::string agent;
    std::string type; /* the backend's name as the program asked for it */
    const Parameters *parameters;
    bool wants_progress_thread;
    uint64_t progress_delay;
    int locking_mode;
    bool has_telemetry;
};

struct Registration {
    uintptr_t address;
    size_t size;
    uint64_t device;
    std::string public_data; /* of a remote registration: what its owner's get_public_data gave */
};

/* Addresses are absolute, in the process that registered the memory. */
struct Descriptor {
    uintptr_t address;
    size_t size;
    uint64_t device;
    RegionId region;
};

struct DescriptorList {
    const void *vtable;
    MemoryKind kind;
    std::vector<Descriptor> descriptors;
};

struct TransferOptions {
    std::string notification;
    bool has_notification;
    std::string custom;
};

/* NIXL reads the data members directly. Depending on the agent's locking mode, any thread may make any call. */
class Backend
{
  public:
    explicit Backend(const InitParameters &init)
        : type(init.type), parameters(init.parameters ? *init.parameters : Parameters()), agent(init.agent),
          has_telemetry(init.has_telemetry)
    {
    }

    virtual ~Backend() = default;
    virtual bool supports_remote() const = 0;
    virtual bool supports_local() const = 0;
    virtual bool supports_notifications() const = 0;
    virtual std::vector<MemoryKind> memory_kinds() const = 0;
    virtual Status register_memory(const Registration &memory, const MemoryKind &kind, RegionId &local) = 0;
    virtual Status deregister_memory(RegionId local) = 0;
    virtual Status connect(const std::string &peer) = 0;
    virtual Status disconnect(const std::string &peer) = 0;
    virtual Status unload_region(RegionId remote) = 0;
    virtual Status prepare(const Direction &direction, const DescriptorList &local, const DescriptorList &remote,
                           const std::string &peer, Handle *&handle, const TransferOptions *options) = 0;
    virtual Status post(const Direction &direction, const DescriptorList &local, const DescriptorList &remote,
                        const std::string &peer, Handle *&handle, const TransferOptions *options) = 0;
    virtual Status check(Handle *handle) = 0;
    virtual Status release(Handle *handle) = 0;
    /* Memory views serve transfers that GPU kernels start. The arguments of unsupported calls are left out. */
    virtual Status prepare_remote_view() = 0;
    virtual Status prepare_local_view() = 0;
    virtual void release_view() = 0;
    virtual Status get_public_data(RegionId local, std::string &data) = 0;
    virtual Status get_connection_info(std::string &info) = 0;
    virtual Status load_connection_info(const std::string &peer, const std::string &info) = 0;
    virtual Status load_remote_region(const Registration &memory, const MemoryKind &kind, const std::string &peer,
                                      RegionId &remote) = 0;
    /* Makes a local registration the target of transfers within one agent. */
    virtual Status load_local_region(RegionId local, RegionId &remote) = 0;
    virtual Status get_notifications(Notifications &notifications) = 0;
    virtual Status notify(const std::string &peer, const std::string &payload) = 0;
    virtual Status query_memory() = 0;
    virtual Status estimate_cost() = 0;
    /* Whether notifications carry a trace's identity to the peer. It is the last, and releases before 1.6 lack it. */
    virtual bool supports_trace_context() const = 0;

    std::string type;
    Parameters parameters;
    std::vector<char> telemetry_events; /* of a type that is NIXL's own, so it must stay empty */
    std::mutex telemetry_mutex;
    bool has_failed = false;
    std::string agent;
    bool has_telemetry;
};

/* What nixl_plugin_init returns. */
struct Plugin {
    int api_version;
    Backend *(*create)(const InitParameters *init);
    void (*destroy)(Backend *backend);
    const char *(*name)();
    const char *(*version)();
    Parameters (*default_parameters)();
    std::vector<MemoryKind> (*memory_kinds)();
};

#ifdef __x86_64__
static_assert(sizeof(InitParameters) == 96 && sizeof(Registration) == 56 && sizeof(Descriptor) == 32 &&
              sizeof(DescriptorList) == 40 && sizeof(TransferOptions) == 72 && sizeof(Backend) == 208 &&
              sizeof(Plugin) == 56);
#endif

} // namespace mcax_nixl

#endif
