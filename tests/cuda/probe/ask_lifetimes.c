/* Questions about what happens to exported memory when it is freed, or when the exporter or the importer dies. */
#include "probe.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

/*
 * LARGE must show clearly in the device's free memory, next to what a context itself allocates. PROBE_SMALL shrinks the
 * sizes for the mock driver, which copies with the CPU.
 */
#define LARGE (4 * PART)
#define PART (getenv("PROBE_SMALL") ? 4 * MIB : GIB)

enum { SETTLE_US = 300000 };

static size_t free_memory(void)
{
    size_t available;
    MUST(cu.MemGetInfo(&available, &(size_t){0}));
    return available;
}

/* Answers "held" if a LARGE allocation still counts against the free memory of the device, and "released" if not. */
static void answer_held(const char *name, size_t free_at_first)
{
    answer(name, "%s", free_memory() + LARGE / 2 < free_at_first ? "held" : "released");
}

static void ask_free_while_imported(void)
{
    struct peer peer = start_with_peer();
    size_t free_at_first = free_memory();
    struct rpc_args old = peer_export(peer, LARGE, OLD);
    CUdeviceptr imported = open_handle(old.handle), again;

    answer_result("free", peer_call(peer, rpc_free, old).result);
    answer_held("memory", free_at_first);
    answer("importer_reads", "%s", byte_name_at(imported));
    if (answer_result("open_again", try_open(&again, old.handle)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(again));

    struct rpc_args new = peer_export(peer, LARGE, NEW);
    answer_whether("address_reused", new.pointer == old.pointer);
    answer("importer_then_reads", "%s", byte_name_at(imported));
    fill(imported, LARGE, OTHER);
    answer_whether("write_reaches_new_allocation", peer_call(peer, rpc_read, new).value != NEW);
    MUST(peer_call(peer, rpc_free, new).result);
    answer_result("close", cu.IpcCloseMemHandle(imported));
    answer_held("memory_after_close", free_at_first);
}

static void ask_exporter_death(void)
{
    struct peer peer = start_with_peer();
    CUdeviceptr local = new_device_memory(PART, BLANK);
    size_t free_at_first = free_memory();
    struct rpc_args exported = peer_export(peer, LARGE, OLD), unopened = peer_export(peer, BLOCK, OLD);
    CUdeviceptr imported = open_handle(exported.handle);

    for (int i = 0; i < 500; i++)
        MUST(cu.MemcpyAsync(local, imported, PART, stream));
    answer_result("copies_at_kill", cu.StreamQuery(stream));
    peer_kill(peer);
    answer_result("copies_end", cu.StreamSynchronize(stream));
    answer("copied", "%s", byte_name_at(local + PART - 1));
    answer("later_read", "%s", byte_name_at(imported + LARGE - 1));
    answer_result("later_write", copy_and_wait(imported, local, MIB));
    answer_held("memory", free_at_first);
    answer_result("open_unopened_handle", try_open(&(CUdeviceptr){0}, unopened.handle));
    answer_result("close", cu.IpcCloseMemHandle(imported));
    answer_held("memory_after_close", free_at_first);
    answer_result("open_after_close", try_open(&imported, exported.handle));
    answer("context_still_reads", "%s", byte_name_at(local));
}

static void rpc_fork_sleeper(struct rpc_args *args)
{
    args->value = fork();
    MUST_BE_TRUE(args->value >= 0);
    while (args->value == 0)
        pause();
}

static void ask_orphan(void)
{
    struct peer peer = start_with_peer();
    size_t free_at_first = free_memory();
    struct rpc_args exported = peer_export(peer, LARGE, OLD);
    pid_t sleeper = peer_call(peer, rpc_fork_sleeper, exported).value;

    peer_kill(peer);
    usleep(SETTLE_US);
    answer_held("memory_while_child_lives", free_at_first);
    if (answer_result("open", try_open(&exported.pointer, exported.handle)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(exported.pointer));
    kill(sleeper, SIGKILL);
    usleep(3 * SETTLE_US);
    answer_held("memory_after_child", free_at_first);
}

/* Queues over half a second of writes to the start of the exporter's memory, and then one write to its last byte. */
static void rpc_queue_writes(struct rpc_args *args)
{
    bool from_host = args->value;
    size_t size = from_host ? PART / 16 : args->size - BLOCK;
    CUdeviceptr target = open_handle(args->handle);
    CUdeviceptr source = from_host ? address(new_pinned_memory(size, NEW)) : new_device_memory(size, NEW);
    for (int i = 0; i < 500; i++)
        MUST(cu.MemcpyAsync(target, source, size, stream));
    MUST(cu.MemcpyAsync(target + args->size - 1, source, 1, stream));
}

/*
 * Kills an importer that has writes queued. The exporter writes a marker byte before the kill, another when the
 * importer's socket closes, and a third when it has exited. An overwritten marker shows a write after that moment.
 */
static void importer_death(bool from_host)
{
    enum { BEFORE_KILL = 0, AT_HANG_UP = 4096, AT_EXIT = 8192 };
    struct peer peer = start_with_peer();
    struct rpc_args mine = {.size = LARGE, .value = BLANK};
    rpc_export(&mine);
    mine.value = from_host;
    peer_call(peer, rpc_queue_writes, mine);

    fill(mine.pointer + BEFORE_KILL, 1, OLD);
    usleep(20000);
    answer_whether("writes_land_before_kill", byte_at(mine.pointer + BEFORE_KILL) != OLD);
    double killed = now_us();
    MUST_BE_TRUE(kill(peer.pid, SIGKILL) == 0);
    MUST_BE_TRUE(recv(peer.socket, &(char){0}, 1, 0) <= 0);
    double hung_up = now_us();
    fill(mine.pointer + AT_HANG_UP, 1, OLD);
    double marked = now_us();
    MUST_BE_TRUE(waitpid(peer.pid, NULL, 0) == peer.pid);
    double exited = now_us();
    fill(mine.pointer + AT_EXIT, 1, OLD);
    usleep(SETTLE_US);

    answer_whether("writes_land_after_hang_up", byte_at(mine.pointer + AT_HANG_UP) != OLD);
    answer_whether("writes_land_after_exit", byte_at(mine.pointer + AT_EXIT) != OLD);
    answer_whether("queue_ran_to_its_end", byte_at(mine.pointer + LARGE - 1) == NEW);
    answer("time.since_kill", "hang-up %.0f ms, marked %.0f ms, exit %.0f ms", (hung_up - killed) / 1e3,
           (marked - killed) / 1e3, (exited - killed) / 1e3);
    size_t free_before = free_memory();
    answer_result("owner_frees", cu.MemFree(mine.pointer));
    answer_held("memory", free_before + LARGE);
}

static void ask_importer_death_from_device(void)
{
    importer_death(false);
}

static void ask_importer_death_from_host(void)
{
    importer_death(true);
}

const struct question lifetime_questions[] = {
    {"lifetime.free_while_imported", .ask = ask_free_while_imported},
    {"lifetime.exporter_death", .ask = ask_exporter_death},
    {"lifetime.exporter_leaves_child", .ask = ask_orphan},
    {"lifetime.importer_death.dtod", .ask = ask_importer_death_from_device},
    {"lifetime.importer_death.htod", .ask = ask_importer_death_from_host},
    {0},
};
