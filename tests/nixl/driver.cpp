/*
 * driver PLUGIN ROUNDS: four threads use one engine with no lock between them, as under an agent of NIXL's that has
 * none. A second process is the target, and echoes each notification.
 */
#include "nixl/abi.h"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <memory>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

using namespace mcax_nixl;

#define EXPECT(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define OK(call) EXPECT((call) == Status::success)

namespace
{

constexpr size_t thread_count = 4, slice_words = 1 << 15, word_size = sizeof(uint64_t);

[[noreturn]] void fail(const char *condition, int line)
{
    fprintf(stderr, "driver.cpp:%d: %s\n", line, condition);
    _exit(1);
}

std::unique_ptr<Backend> create(const char *file, const char *name)
{
    void *library = dlopen(file, RTLD_NOW);
    EXPECT(library);
    const Plugin *plugin = reinterpret_cast<const Plugin *(*)()>(dlsym(library, "nixl_plugin_init"))();
    EXPECT(plugin);
    const Parameters parameters;
    const InitParameters init = {name, "MCAX", &parameters, false, 0, 0, false};
    std::unique_ptr<Backend> backend(plugin->create(&init));
    EXPECT(backend);
    OK(backend->connect(name));
    reinterpret_cast<void (*)()>(dlsym(library, "nixl_plugin_fini"))(); /* NIXL does both with engines alive */
    dlclose(library);
    return backend;
}

/* Sends `ours` to the other process, and returns what that sent. */
std::string swap_with(int socket, const std::string &ours)
{
    char theirs[4096];
    EXPECT(write(socket, ours.data(), ours.size()) == ssize_t(ours.size()));
    const ssize_t size = read(socket, theirs, sizeof theirs);
    EXPECT(size > 0);
    return {theirs, size_t(size)};
}

Registration whole(const std::vector<uint64_t> &words)
{
    return {reinterpret_cast<uintptr_t>(words.data()), words.size() * word_size, 0, ""};
}

void run_target(Backend &backend, int socket, const std::vector<uint64_t> &pool)
{
    RegionId region;
    std::string info, data;
    OK(backend.register_memory(whole(pool), MemoryKind::dram, region));
    OK(backend.get_connection_info(info));
    OK(backend.get_public_data(region, data));
    OK(backend.load_connection_info("initiator", swap_with(socket, info)));
    swap_with(socket, data);

    for (bool is_over = false; !is_over; usleep(200)) {
        Notifications notifications;
        OK(backend.get_notifications(notifications));
        for (const auto &[sender, payload] : notifications) {
            EXPECT(sender == "initiator");
            is_over = payload == "over";
            if (!is_over)
                OK(backend.notify(sender, payload));
        }
    }
    OK(backend.deregister_memory(region));
}

class Initiator
{
  public:
    Initiator(Backend &backend, int socket, Registration pool) : backend(backend), pool(std::move(pool))
    {
        OK(backend.get_connection_info(info));
        info = swap_with(socket, info);
        this->pool.public_data = swap_with(socket, "nothing");
        OK(backend.load_connection_info("target", info));
        OK(backend.load_remote_region(this->pool, MemoryKind::dram, "target", shared));
    }

    void run(size_t rounds)
    {
        std::vector<std::thread> threads(thread_count);
        for (size_t number = 0; number < thread_count; number++)
            threads[number] = std::thread([=] {
                for (size_t round = 0; round < rounds; round++)
                    run_round(number, round);
            });
        for (std::thread &thread : threads)
            thread.join();
        OK(backend.unload_region(shared));
        OK(backend.notify("target", "over"));
    }

  private:
    /* Posts a transfer between `words` and this thread's slice of the pool, with the pieces in reverse order. */
    Handle *start(Direction direction, size_t number, const std::vector<uint64_t> &words, RegionId local,
                  RegionId remote, size_t pieces, const char *notification)
    {
        DescriptorList near = {}, far = {};
        const size_t bytes = slice_words * word_size, size = bytes / pieces;
        for (size_t at = 0; at < bytes; at += size) {
            near.descriptors.push_back({whole(words).address + at, size, 0, local});
            far.descriptors.push_back({pool.address + (number + 1) * bytes - size - at, size, 0, remote});
        }
        Handle *handle;
        const TransferOptions options = {notification ? notification : "", notification != nullptr, ""};
        OK(backend.prepare(direction, near, far, "target", handle, &options));
        EXPECT(backend.post(direction, near, far, "target", handle, &options) >= Status::success);
        return handle;
    }

    Status finish(Handle *handle)
    {
        Status status;
        while ((status = backend.check(handle)) == Status::in_progress)
            std::this_thread::yield();
        OK(backend.release(handle));
        return status;
    }

    /* Any thread may collect any other's echo, whose one byte is that thread's number. */
    void await_echoes(size_t number, size_t count)
    {
        while (echoes[number] < count) {
            Notifications notifications;
            OK(backend.get_notifications(notifications));
            for (const auto &[sender, payload] : notifications)
                echoes[payload.at(0) - '0']++;
            usleep(100);
        }
        EXPECT(echoes[number] == count);
    }

    void run_round(size_t number, size_t round)
    {
        constexpr size_t cuts[] = {1, 32, 8192}; /* the last is long enough for the progress thread to start it */
        const size_t pieces = cuts[round % 3];
        const std::string name = std::to_string(number);
        std::vector<uint64_t> sent(slice_words), back(slice_words);
        for (size_t i = 0; i < slice_words; i++)
            sent[i] = number << 56 | round << 24 | i;
        RegionId source, sink, remote = shared;
        OK(backend.register_memory(whole(sent), MemoryKind::dram, source));
        OK(backend.register_memory(whole(back), MemoryKind::dram, sink));
        if (round % 2) {
            OK(backend.load_connection_info("target", info));
            OK(backend.load_remote_region(pool, MemoryKind::dram, "target", remote));
        }

        /* In every fourth round, only the progress thread can send the notification. */
        Handle *write = start(Direction::write, number, sent, source, remote, pieces, name.c_str());
        if (round % 4 == 0)
            await_echoes(number, 2 * round + 1);
        OK(finish(write));
        OK(finish(start(Direction::read, number, back, sink, remote, pieces, nullptr)));
        EXPECT(back == sent);
        OK(backend.notify("target", name));
        await_echoes(number, 2 * round + 2);

        /* However a read is ended, its buffer may be reused afterwards. A sanitizer would report a late write. */
        OK(backend.release(start(Direction::read, number, back, sink, remote, pieces, nullptr)));
        back.assign(slice_words, 0);
        Handle *doomed = start(Direction::read, number, back, sink, remote, pieces, nullptr);
        if (remote != shared)
            OK(backend.unload_region(remote));
        OK(backend.deregister_memory(sink));
        back = std::vector<uint64_t>();
        const Status status = finish(doomed);
        EXPECT(status == Status::success || status == Status::cancelled || status == Status::not_found);
        OK(backend.deregister_memory(source));
    }

    Backend &backend;
    Registration pool;
    std::string info;
    RegionId shared = RegionId::none;
    std::atomic<size_t> echoes[thread_count] = {};
};

} // namespace

int main(int argc, char **argv)
{
    EXPECT(argc == 3);
    int sockets[2], status;
    std::vector<uint64_t> pool(thread_count * slice_words); /* at the same address in both processes */
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    const pid_t target = fork();
    close(sockets[target == 0]);
    if (target == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_target(*create(argv[1], "target"), sockets[0], pool);
        return 0;
    }
    Initiator(*create(argv[1], "initiator"), sockets[1], whole(pool)).run(strtoul(argv[2], nullptr, 10));
    EXPECT(waitpid(target, &status, 0) == target && status == 0);
    return 0;
}
